"""What a decoder remembers from one step to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attn_jax.models.attention import KeysAndValues


class Cache(NamedTuple):
    """The keys and values of a batch of sentences, each with the same number of beams.

    A sentence's beams share one run of slots: at step t, beam b writes slot t · beams + b.
    `history` says which slots each beam descends from, so reordering beams copies no keys.
    """

    memory: tuple[KeysAndValues, ...]
    """Of the source, for each layer: computed once, and shared by the beams. A `Decoder` has none."""
    memory_valid: Bool[Array, "batch source"]
    """Where the source is no padding. For a `Decoder`, where the prompt is none: it has the first steps."""
    past: tuple[KeysAndValues, ...]
    """Of the tokens written so far, for each layer."""
    history: Bool[Array, "batch beams slots"]
    steps: Int[Array, "*batch"]
    """The number of steps taken: by all sentences, or by each."""

    @property
    def beams(self) -> int:
        return self.history.shape[1]

    @property
    def length(self) -> int:
        """The number of steps that there is room for."""
        return self.history.shape[2] // self.beams

    def reorder(self, parents: Int[Array, "batch beams"]) -> "Cache":
        """The cache in which beam b goes on from what was beam `parents[:, b]`."""
        return self._replace(history=jnp.take_along_axis(self.history, parents[..., None], axis=1))

    def grow(self, length: int) -> "Cache":
        """The same cache, with room for `length` steps."""

        def padded(array: Array) -> Array:
            more = [(0, 0), (0, 0), (0, (length - self.length) * self.beams)]
            return jnp.pad(array, more + [(0, 0)] * (array.ndim - 3))

        return self._replace(past=jax.tree.map(padded, self.past), history=padded(self.history))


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


def first_steps(cache: Cache) -> Int[Array, "#batch 1"] | int:
    """The step of each text's first token. Prompts end together, so a short one starts late."""
    return 0 if cache.memory else (~cache.memory_valid).sum(axis=1, keepdims=True)
