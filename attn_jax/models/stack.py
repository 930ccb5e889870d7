"""N blocks, with what comes before the first and after the last."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models import keeping, passes, scanning
from attn_jax.models.attention import PROJECTION, KeysAndValues
from attn_jax.models.block import Block
from attn_jax.models.cache import (
    Cache,
    OwnState,
    Past,
    claim_slots,
    map_past,
    ring_positions,
    steps_by_row,
    with_slots,
)
from attn_jax.models.context import Context, Watcher
from attn_jax.models.embeddings import InputLayer, Tokens, with_finite_padding
from attn_jax.models.layers import make_norm, random_weights
from attn_jax.models.parts import Role, activation_dtype, check_names, slots_for
from attn_jax.ops.dropout import split_key

_REMAT_POLICIES = {
    "nothing": None,
    "projections": jax.checkpoint_policies.save_only_these_names(PROJECTION),
    "products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}


class Stack(nnx.Module):
    """The paper's encoder or, with `decoder=True`, its decoder: from embeddings to outputs."""

    def __init__(
        self, config: ModelConfig, *, decoder: bool = False, cross: bool = True, rngs: nnx.Rngs
    ) -> None:
        check_names(config)
        depth = config.decoder_layers if decoder else config.encoder_layers
        self.config, self.cross = config, decoder and cross
        self.role: Role = "decoder" if decoder else "encoder"
        self.watcher: Watcher | None = None
        self.patches: Any = nnx.data({})
        """Those that every pass applies, each a pytree that can be called: heads that are off."""
        self.keeps: tuple[Any, ...] | None = None
        """What to keep in decoding, while that is on trial."""
        self.input = InputLayer(config, self.role, rngs=rngs)
        self.layers = nnx.List(
            [Block(config, decoder=decoder, cross=cross, layer=n, rngs=rngs) for n in range(depth)]
        )
        self.final_norm = make_norm(config, rngs, self.role, depth) if config.pre_norm else None
        if config.has_relative_bias:
            self.relative_table = random_weights(
                (config.relative_buckets, config.heads), 1.0, (None, None), rngs
            )

    def __call__(
        self,
        x: Float[Array, "*batch length d_model"],
        tokens: Tokens,
        *,
        memory: Float[Array, "*batch source d_model"] | None = None,
        memory_segments: Int[Array, "*batch source"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*batch length d_model"]:
        """Whole texts. A decoder's attend to those of the `memory` that have their segment id."""
        rows = tokens.segments, tokens.positions, memory_segments
        whole = passes.Whole(*rows, causal=self.role == "decoder", bias=self._bias)
        source = None if memory is None else self._source(memory, memory_segments)
        return self._through(whole, x, tokens, key, source=source)[0]

    def memories(
        self, memory: Float[Array, "batch source d_model"], segments: Int[Array, "batch source"]
    ) -> tuple[KeysAndValues, ...]:
        """What each layer's cross-attention keeps of the encoder's output."""
        source = self._source(memory, segments)
        return tuple(block.cross_attention.memory_of(*source) for block in self.layers)

    def read(
        self,
        x: Float[Array, "batch length d_model"],
        tokens: Tokens,
        *,
        memories: Sequence[KeysAndValues] = (),
        memory_segments: Int[Array, "batch source"] | None = None,
    ) -> Past:
        """The trail of these prompts, which may be packed: each token's, along axis 2."""
        rows = tokens.segments, tokens.positions, memory_segments
        prompt = passes.Prompt(keeping.kept_by(self), *rows, bias=self._bias)
        return self._through(prompt, x, tokens, None, memories=memories)[1]

    def past_after(self, trail: Past, lengths: Int[Array, " batch"], beams: int, room: int) -> Past:
        """From the trail of one prompt a row: the prompts' own slots, and states for `room` tokens."""
        keeps, past = keeping.kept_by(self), []
        for block, states in zip(self.layers, trail, strict=True):
            own: dict[str, Any] = dict(states)
            for mixer in block.mixers():
                kind, name = keeps.get((mixer.name, type(mixer.part))), mixer.name
                if kind is OwnState:
                    state = passes.state_after(mixer, own[name], lengths, room, self._bias)
                    own[name] = OwnState(jax.tree.map(lambda a: jnp.stack([a] * beams, 1), state))
                elif kind is KeysAndValues:
                    own[name] = _latest(own[name], lengths, slots_for(room, mixer.window))
            past.append(own)
        return map_past(lambda a: jnp.repeat(a, beams, axis=2), lambda a: a, tuple(past))

    def with_room(self, past: Past, beams: int, room: int) -> Past:
        """With slots for so many tokens of each beam, or for all that a layer's window holds."""

        def slots(block: Block, state: Any) -> int:
            return beams * slots_for(
                room, block.window if isinstance(state, KeysAndValues) else None
            )

        return tuple(
            {name: with_slots(state, slots(block, state)) for name, state in states.items()}
            for block, states in zip(self.layers, past, strict=True)
        )

    def empty_past(self, rows: int, beams: int, room: int) -> Past:
        """With room for so many tokens of each beam."""
        shapes = keeping.trail_shapes(self, activation_dtype(self.config))

        def zeros(slots: int) -> Past:
            return jax.tree.map(
                lambda a: jnp.zeros((rows, a.shape[1], slots, *a.shape[3:]), a.dtype), shapes
            )

        past = self.past_after(zeros(0), jnp.zeros(rows, int), beams, room)
        return self.with_room(past, beams, room)

    def step(
        self, x: Float[Array, "batch beams d_model"], cache: Cache
    ) -> tuple[Float[Array, "batch beams d_model"], Cache]:
        """One more token for each beam."""
        cache, ones = claim_slots(cache), jnp.ones(x.shape[:2], jnp.int32)
        tokens, step = (
            Tokens(ones, ones, steps_by_row(cache) * ones),
            passes.Step(cache, self._bias),
        )
        x, past = self._through(step, x, tokens, None, memories=cache.memory, past=cache.past)
        return x, cache._replace(past=past, steps=cache.steps + 1)

    def _through(
        self,
        way: passes.Whole,
        x: Array,
        tokens: Tokens,
        key: PRNGKeyArray | None,
        *,
        source: tuple[Array, Context] | None = None,
        memories: Sequence[Any] = (),
        past: Past = (),
    ) -> tuple[Array, Past]:
        """The one loop over blocks. Cross-attention has its `memories`, or makes them of the `source`."""
        config, watcher, depth = self.config, self.watcher, len(self.layers)
        if self.patches:  # the copy shares what the caller will look at
            watcher = dataclasses.replace(watcher or Watcher(), standing=self.patches)
        context = self._context(tokens.segments, tokens.positions).replace(
            rotary=tokens.positions if config.positions == "rotary" else None, watcher=watcher
        )

        def apply(name: str, carry: Any, block: Block, key: Any, memory: Any, states: Any) -> Any:
            x, shared, of_source, states = carry[0], *map(dict, (*carry[1:], states))
            own = context.replace(key=key, shared=shared, found={}, block=name)
            if source is not None:
                with jax.named_scope("cross_attention"):
                    memory = block.cross_attention.memory_of(
                        source[0], source[1].replace(shared=of_source)
                    )
            x = block(x, own, memory=memory, run=functools.partial(way.run, states))
            return (x, shared, of_source), (states, own.found)

        is_whole = type(way) is passes.Whole
        if config.remat and is_whole:
            apply = jax.checkpoint(
                apply, policy=_REMAT_POLICIES[config.remat_keeps], static_argnums=0
            )
        input_key, *keys = split_key(key, 1 + depth)
        layers = list(
            zip(self.layers, keys, memories or [None] * depth, past or [{}] * depth, strict=True)
        )
        carry: Any = (self.input(x, tokens, key=input_key), {}, {})
        names, results = [f"{self.role}.layers.{n}" for n in range(depth)], list[Any]()
        # A tap is asked for by its layer's number, which a scan does not have.
        by_number = watcher is not None and (watcher.read or watcher.patch or watcher.standing)
        if (
            is_whole
            and not by_number
            and scanning.is_wanted(config, depth, training=key is not None)
        ):
            with jax.named_scope(f"{self.role}_layers"):
                carry, results = scanning.scan_blocks(
                    functools.partial(apply, f"{self.role}.layers"), carry, layers
                )
        else:
            for name, layer in zip(names, layers, strict=True):
                with jax.named_scope(f"{self.role}_{len(results)}"):
                    carry, result = apply(name, carry, *layer)
                results.append(result)

        for name, (_, found) in zip(names, results, strict=True):
            if watcher is not None:
                watcher.take(name, found, tokens.segments)
        x = (
            carry[0]
            if self.final_norm is None
            else self.final_norm(carry[0]).astype(carry[0].dtype)
        )
        return x, tuple(states for states, _ in results)

    def _source(self, memory: Array, segments: Array | None) -> tuple[Array, Context]:
        segments = jnp.ones(memory.shape[:-1], jnp.int32) if segments is None else segments
        context = self._context(segments, passes.positions_in(segments))
        return with_finite_padding(memory, segments), context

    def _context(self, segments: Array, positions: Array) -> Context:
        # A device's share of a batch may be all padding, where a part's mean over tokens would be NaN.
        return Context(positions=positions, segments=jnp.where(segments.any(), segments, 1))

    def _bias(self, queries: Array, keys: Array) -> Array | None:
        if not self.config.has_relative_bias:
            return None
        return ops.relative_bias(
            queries,
            keys,
            self.relative_table[...],
            bidirectional=self.role == "encoder",
            max_distance=self.config.relative_distance,
        )


def _latest(trail: KeysAndValues, lengths: Int[Array, " batch"], slots: int) -> KeysAndValues:
    """The last so many tokens of each prompt, each in the slot that a step would have put it in."""
    if trail.keys.shape[2] <= slots:
        return trail
    places = jnp.maximum(ring_positions(lengths[:, None] - 1, slots), 0)[:, None, :, None]
    return jax.tree.map(lambda array: jnp.take_along_axis(array, places, axis=2), trail)
