"""What a decoder remembers from one step to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attn_jax.models.attention import KeysAndValues
from attn_jax.ops.device import current_device


class Inputs(NamedTuple):
    """All that a part was given, from which it is computed again. Laid out as keys of one head."""

    x: Float[Array, "batch 1 slots d_model"]
    shared: dict[str, Any]


class OwnState(NamedTuple):
    """That of a mixer's own `step`. Each of its arrays is `[batch, beams, ...]`."""

    state: Any


Past = tuple[dict[str, KeysAndValues | Inputs | OwnState], ...]
"""For each layer, by the names of those of its sub-layers that look back."""


class Cache(NamedTuple):
    """The state of a batch of sentences, each with the same number of beams. Arrays have rows first.

    What is kept for each token lies in slots, along axis 2. A sentence's beams share one run of them:
    at step t, beam b writes slot t · beams + b. `history` says which slots each beam descends from,
    so reordering beams copies no keys. A layer with a window has slots for only so many steps, and
    then starts again at the first.
    """

    memory: tuple[KeysAndValues, ...]
    """Of the source, for each layer: computed once, and shared by the beams. A `Decoder` has none."""
    memory_valid: Bool[Array, "batch source"]
    """Where the source is no padding."""
    past: Past
    """Of the prompt, and of the tokens written so far."""
    history: Bool[Array, "batch beams slots"]
    steps: Int[Array, "*batch"]
    """The number of tokens in `past`: of all sentences, or of each."""

    @property
    def beams(self) -> int:
        return self.history.shape[1]

    @property
    def length(self) -> int:
        """The number of steps that there is room for."""
        return self.history.shape[2] // self.beams

    def reorder(self, parents: Int[Array, "batch beams"]) -> "Cache":
        """The cache in which beam b goes on from what was beam `parents[:, b]`."""
        rows = jnp.arange(parents.shape[0])[:, None]
        return self._replace(
            past=map_past(lambda slots: slots, lambda own: own[rows, parents], self.past),
            history=jnp.take_along_axis(self.history, parents[..., None], axis=1),
        )


def map_past(in_slots: Callable[..., Array], own: Callable[..., Array], *pasts: Past) -> Past:
    """One function for the arrays that lie in slots, and another for those of mixers' own states."""

    def each(*states: Any) -> Any:
        return jax.tree.map(own if isinstance(states[0], OwnState) else in_slots, *states)

    return jax.tree.map(each, *pasts, is_leaf=lambda state: isinstance(state, OwnState))


def with_slots(state: Any, slots: int) -> Any:
    """With empty slots after those that it has, up to this many."""

    def padded(array: Array) -> Array:
        more = [(0, 0), (0, 0), (0, slots - array.shape[2])]
        return jnp.pad(array, more + [(0, 0)] * (array.ndim - 3))

    return state if isinstance(state, OwnState) else jax.tree.map(padded, state)


def ring_positions(last: Int[Array, "#batch 1"], slots: int) -> Int[Array, "#batch slots"]:
    """The latest position up to `last` that each slot is for. It is negative in one that is empty."""
    return last - (last - jnp.arange(slots)) % slots


def written(slots: Any, new: Any, start: Int[Array, "*batch"]) -> Any:
    """A copy with `new` in the slots from `start` on, which is one number or one for each row."""

    def write(old: Array, part: Array) -> Array:
        if not jnp.ndim(start):
            return jax.lax.dynamic_update_slice_in_dim(old, part, start, 2)
        if current_device().updates_by_select:
            places = jnp.arange(old.shape[2]) - start[:, None]
            for beam in range(part.shape[2]):
                here = (places == beam).reshape(len(old), 1, -1, *[1] * (old.ndim - 3))
                old = jnp.where(here, part[:, :, beam, None], old)
            return old
        return jax.vmap(jax.lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(old, part, start, 1)

    return jax.tree.map(write, slots, new)


def prompt_history(
    lengths: Int[Array, " batch"], length: int, beams: int
) -> Bool[Array, "batch beams slots"]:
    """Each token of a prompt has a slot for every beam. All beams descend from the first of those."""
    step, beam = jnp.divmod(jnp.arange(length * beams), beams)
    return jnp.repeat(((step < lengths[:, None]) & (beam == 0))[:, None], beams, axis=1)


def slot_positions(cache: Cache) -> Int[Array, " slots"]:
    return jnp.arange(cache.history.shape[2]) // cache.beams


def steps_by_row(cache: Cache) -> Int[Array, "#batch 1"]:
    return jnp.reshape(cache.steps, (-1, 1))


def claim_slots(cache: Cache) -> Cache:
    """Adds the slot of the current step to each beam's history."""
    if not isinstance(cache.steps, jax.core.Tracer) and np.max(cache.steps) >= cache.length:
        raise IndexError(f"The cache is full after {cache.length} steps. Start a longer one.")
    own = (steps_by_row(cache) * cache.beams + jnp.arange(cache.beams))[..., None]
    return cache._replace(history=cache.history | (jnp.arange(cache.history.shape[2]) == own))


def nan_if_overrun(x: Float[Array, "batch beams d_model"], cache: Cache) -> Array:
    return jnp.where(steps_by_row(cache)[..., None] <= cache.length, x, jnp.nan)
