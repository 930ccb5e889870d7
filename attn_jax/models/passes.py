"""The three ways through a stack: whole texts, prompts that leave a trail, and one step of decoding.

Each gives a sub-layer its mask, and whatever it remembers. So there is one loop over blocks.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from attn_jax import ops
from attn_jax.models.attention import KeysAndValues
from attn_jax.models.block import CROSS, Sublayer
from attn_jax.models.cache import (
    Cache,
    Inputs,
    OwnState,
    ring_positions,
    slot_positions,
    steps_by_row,
    written,
)
from attn_jax.models.context import Context

Bias = Callable[[Int[Array, "*batch query"], Int[Array, "*batch key"]], Array | None]
States = dict[str, Any]
"""One block's, by the names of its sub-layers. A pass reads them, and puts the new ones there."""
Keeps = Mapping[tuple[str, type], type | None]
"""For a sub-layer's name and its part's class: `KeysAndValues`, `OwnState` or `Inputs`, if any."""


class Whole:
    """Every token at once, as in training."""

    def __init__(
        self,
        segments: Int[Array, "*batch length"],
        positions: Int[Array, "*batch length"],
        memory_segments: Int[Array, "*batch source"] | None,
        *,
        causal: bool,
        bias: Bias,
    ) -> None:
        self.mask = _placed(positions, positions) & ops.segment_mask(segments)
        if causal:
            self.mask &= ops.causal_mask()
        sources = positions if memory_segments is None else positions_in(memory_segments)
        self.memory_mask = _placed(positions, sources) & ops.segment_mask(segments, memory_segments)
        # A text lies in one piece, so distances in the row are distances in the text.
        self.bias = bias(*[jnp.arange(segments.shape[-1])] * 2)

    def run(self, states: States, sublayer: Sublayer, x: Array, context: Context) -> Array:
        return sublayer(x, self.masked(sublayer, context))

    def masked(self, sublayer: Sublayer, context: Context) -> Context:
        if sublayer.name == CROSS:
            return context.replace(mask=self.memory_mask, rotary=None)
        mask = self.mask if sublayer.window is None else self.mask & self.within(sublayer.window)
        return context.replace(mask=mask, bias=self.bias)

    def within(self, radius: int) -> Any:
        return ops.window_mask(radius)


class Prompt(Whole):
    """Leaves each token's keys and values, or else its inputs, with one slot a token."""

    def __init__(self, keeps: Keeps, *rows: Any, bias: Bias) -> None:
        super().__init__(*rows, causal=True, bias=bias)
        self.keeps = keeps

    def run(self, states: States, sublayer: Sublayer, x: Array, context: Context) -> Array:
        kind = self.keeps.get((sublayer.name, type(sublayer.part)))
        if kind is KeysAndValues:
            context = context.replace(remember=functools.partial(states.setdefault, sublayer.name))
        elif kind is not None:
            states[sublayer.name] = _inputs(x, context)
        return super().run(states, sublayer, x, context)


class Step(Whole):
    """One more token for each beam. The beams take the place of the length axis."""

    def __init__(self, cache: Cache, bias: Bias) -> None:
        self.cache, self.bias_of = cache, bias
        steps, before = steps_by_row(cache), slot_positions(cache)
        now = jnp.broadcast_to(steps, cache.history.shape[:2])
        self.mask = _placed(now, before) & cache.history[:, None]
        self.memory_mask = _placed(now, positions_in(cache.memory_valid))
        self.memory_mask &= ops.padding_mask(cache.memory_valid)
        self.bias, self.ages = bias(steps, before), (steps - before)[:, None, None]

    def within(self, radius: int) -> Any:
        return self.ages <= radius

    def run(self, states: States, sublayer: Sublayer, x: Array, context: Context) -> Array:
        cache = self.cache

        def remember(new: Any, step: Array = cache.steps) -> Any:
            states[sublayer.name] = written(state, new, step * cache.beams)
            return states[sublayer.name]

        match state := states.get(sublayer.name):
            case KeysAndValues() if (ring := state.keys.shape[2] // cache.beams) < cache.length:
                in_ring = functools.partial(remember, step=cache.steps % ring)
                return sublayer(x, context.replace(remember=in_ring, **self._ring(ring)))
            case KeysAndValues():
                context = context.replace(remember=remember)
            case Inputs():
                return self._from_the_start(sublayer, remember(_inputs(x, context)), context)
            case OwnState():
                y, states[sublayer.name] = self._own_step(sublayer, x, state, context)
                return y
        return super().run(states, sublayer, x, context)

    def _ring(self, steps: int) -> dict[str, Any]:
        """The mask and the bias for slots that hold only the last so many steps: a whole window."""
        history, now, beams = self.cache.history, steps_by_row(self.cache), self.cache.beams
        before = jnp.repeat(ring_positions(now, steps), beams, axis=1)
        slots = before * beams + jnp.arange(steps * beams) % beams
        seen = jnp.take_along_axis(history, jnp.maximum(slots, 0)[:, None], axis=2)
        mask = _placed(jnp.broadcast_to(now, history.shape[:2]), jnp.maximum(before, 0))
        mask &= (seen & (before >= 0)[:, None])[:, None]
        return {"mask": mask, "bias": self.bias_of(now, before)}

    def _own_step(
        self, sublayer: Sublayer, x: Array, own: OwnState, context: Context
    ) -> tuple[Array, OwnState]:
        """Each beam is a row of its own."""
        shape, state = x.shape[:2], jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), own.state)
        x, positions, shared = _each_token(
            lambda a: a.reshape(-1, 1, *a.shape[2:]), shape, (x, context.positions, context.shared)
        )
        step = step_context(sublayer.window, positions, self.cache.length, self.bias_of, context)
        y, state = stepped(sublayer.part, x, state, step.replace(shared=shared))
        y, shared = _each_token(lambda a: a.reshape(*shape, *a.shape[2:]), x.shape[:2], (y, shared))
        context.shared.update(shared)
        return y, OwnState(jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), state))

    def _from_the_start(self, sublayer: Sublayer, inputs: Inputs, context: Context) -> Array:
        """Runs the part on each beam's whole text again, laid out as training would."""
        cache, (rows, beams), length = self.cache, context.positions.shape, self.cache.length
        writers = cache.history.reshape(rows, beams, length, beams).argmax(axis=-1)
        slots, last = jnp.arange(length) * beams + writers, context.positions.reshape(-1, 1)
        segments = (jnp.arange(length) <= last).astype(jnp.int32)
        positions = jnp.arange(length) * segments

        def texts(array: Array) -> Array:
            found = jax.lax.collapse(array[jnp.arange(rows)[:, None, None], 0, slots], 0, 2)
            return jnp.where(segments.reshape(-1, length, *[1] * (found.ndim - 2)), found, 0)

        def newest(array: Array) -> Array:
            return array[jnp.arange(rows * beams), last[:, 0]].reshape(
                rows, beams, *array.shape[2:]
            )

        x, shared = jax.tree.map(texts, inputs)
        memory, valid = jax.tree.map(
            lambda array: jnp.repeat(array, beams, axis=0), (sublayer.memory, cache.memory_valid)
        )
        whole = Whole(segments, positions, valid.astype(jnp.int32), causal=True, bias=self.bias_of)
        rotary = None if context.rotary is None else positions
        own = Context(positions=positions, segments=segments, rotary=rotary, shared=shared)
        own = own.replace(watcher=context.watcher, block=context.block, part=context.part)
        y = whole.run({}, sublayer._replace(memory=memory), x, own)
        context.shared.update(_each_token(newest, x.shape[:2], shared))
        return newest(y)


def state_after(
    sublayer: Sublayer, trail: Inputs, lengths: Int[Array, " batch"], length: int, bias: Bias
) -> Any:
    """A mixer's own state, with room for `length`, once it has stepped through each row's prompt."""
    part, rows = sublayer.part, len(lengths)

    def read(position: Array, state: Any) -> Any:
        x, shared = jax.tree.map(lambda array: array[:, :, position], trail)
        positions = jnp.full((rows, 1), position)
        rotary = positions if part.config.positions == "rotary" else None
        context = Context(positions=positions, segments=positions, rotary=rotary, shared=shared)
        _, new = stepped(
            part, x, state, step_context(sublayer.window, positions, length, bias, context)
        )
        return jax.tree.map(
            lambda *both: jax.vmap(jnp.where)(position < lengths, *both), new, state
        )

    state = jax.tree.map(jnp.asarray, part.empty_state(rows, length))
    if any(array.shape[:1] != (rows,) for array in jax.tree.leaves(state)):
        raise ValueError(f"Each array of {type(part).__name__}.empty_state must have rows first.")
    return jax.lax.fori_loop(0, lengths.max(), read, state) if trail.x.shape[2] else state


def stepped(part: Any, x: Array, state: Any, context: Context) -> tuple[Array, Any]:
    """The state keeps its precision, as a loop needs."""
    y, new = part.step(x, state, context)
    return y, jax.tree.map(lambda old, array: array.astype(old.dtype), state, new)


def step_context(
    window: int | None, positions: Int[Array, "rows 1"], length: int, bias: Bias, like: Context
) -> Context:
    """For a mixer's own `step`, whose state may hold a key at each of `length` positions."""

    def sight(slots: int) -> dict[str, Any]:
        before = ring_positions(positions, slots)
        seen = (before >= 0) & (positions - before <= (slots if window is None else window))
        mask = _placed(positions, jnp.maximum(before, 0)) & ops.padding_mask(seen)
        return {"mask": mask, "bias": bias(positions, before)}

    return like.replace(
        positions=positions,
        segments=jnp.ones_like(positions),
        rotary=None if like.rotary is None else positions,
        sight=sight,
        **sight(length),
    )


def positions_in(segments: Array) -> Int[Array, "*batch length"]:
    """How far each token is from the start of its run of equal ids."""
    places = jnp.arange(segments.shape[-1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=-1), places, 0)
    return places - jax.lax.cummax(starts, axis=starts.ndim - 1)


def _placed(queries: Array, keys: Array) -> ops.Mask:
    """A stack keeps its own padding finite. Clearing its cache would cost a copy a step."""
    return ops.Mask(finite=True, positions=(queries, keys))


def _inputs(x: Array, context: Context) -> Inputs:
    def spread(array: Any) -> Array:
        if jnp.shape(array)[:2] != x.shape[:2]:
            raise ValueError(
                "To be decoded, an array in context.shared must be [rows, length, ...]."
            )
        return array[:, None]

    return jax.tree.map(spread, Inputs(x, dict(context.shared)))


def _each_token(function: Callable[[Array], Array], shape: tuple[int, ...], arrays: Any) -> Any:
    """Applies it to those arrays whose first axes are these rows and this length."""
    return jax.tree.map(lambda a: function(a) if jnp.shape(a)[:2] == shape else a, arrays)
