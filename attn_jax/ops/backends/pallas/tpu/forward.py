"""The forward kernel: a softmax that is corrected as each block of keys comes in."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from attn_jax.ops.backends.pallas.tpu.grid import Step, over_grid
from attn_jax.ops.backends.pallas.tpu.planning import Plan
from attn_jax.ops.backends.pallas.tpu.tiles import Place, Tile, product


def forward(plan: Plan, inputs: Sequence[Array]) -> list[Array]:
    """The output; each query's largest score; and its sum of exp(score - largest), 0 if empty."""
    return over_grid(
        _kernel,
        plan,
        list(zip(plan.inputs, inputs, strict=True)),
        [plan.output, plan.statistic, plan.statistic],
        [plan.output],
        by_key=False,
        name="attention_forward",
    )


def _kernel(step: Step, inputs: Sequence[Any], outputs: Sequence[Any], sums: Sequence[Any]) -> None:
    (out, largest, total), (weighted,) = outputs, sums
    first, last = step.visits(step.plan.output)

    @pl.when(first)
    def start() -> None:
        # Finite, so that a score of -inf has weight 0 even if it is the largest.
        largest[...] = jnp.full(largest.shape, jnp.finfo(jnp.float32).min, jnp.float32)
        total[...] = jnp.zeros(total.shape, jnp.float32)
        weighted[...] = jnp.zeros(weighted.shape, jnp.float32)

    @step.for_each_head
    def add_block(place: Place) -> None:
        tile, at = Tile(step, place, inputs), place(out)
        before = largest[at]
        after = jnp.maximum(before, tile.scores.max(axis=0, keepdims=True))
        weights, correction = jnp.exp(tile.scores - after), jnp.exp(before - after)
        largest[at] = after
        total[at] = total[at] * correction + weights.sum(axis=0, keepdims=True)
        weighted[at] = weighted[at] * correction + product(tile.v, tile.dropped(weights))

    def normalise(place: Place) -> None:
        at = place(out)
        out[at] = (weighted[at] * (1 / jnp.maximum(total[at], 1))).astype(out.dtype)

    pl.when(last)(lambda: step.for_each_head(normalise))
