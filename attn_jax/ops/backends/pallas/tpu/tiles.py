"""Inside the kernel: spreads operands over a tile of scores, and sums gradients back into them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from attn_jax.ops.backends.pallas.elementwise import on_tile, widened
from attn_jax.ops.backends.pallas.recipe import Operand
from attn_jax.ops.backends.pallas.shapes import Kind
from attn_jax.ops.backends.pallas.tpu.grid import Step
from attn_jax.ops.backends.pallas.tpu.layouts import LANES, SUBLANES

Place = Callable[[Any], tuple[Any, Any]]


class Tile:
    """The scores `[key, query]` of one head in one step."""

    def __init__(self, step: Step, place: Place, inputs: Sequence[Any]) -> None:
        self._step, self._place, self._shape = step, place, step.plan.tiling.tile
        self._entries: dict[int, Array] = {}
        self.q, self.k, self.v = (ref[place(ref)] for ref in inputs[:3])
        self._arguments = [product(transposed(self.k), self.q)]
        recipe = step.plan.recipe
        for operand, ref in zip(recipe.operands, inputs[3:], strict=True):
            self._arguments.append(self._spread(operand, ref))
        results = recipe.forward.giving(*range(len(recipe.forward.outputs)))
        scores, allowed, *self._kept = on_tile(results, self._arguments, self._shape)
        self._allowed = self._without_padding(allowed)
        self.scores = jnp.where(self._allowed, scores, -jnp.inf)

    def dropped(self, x: Array) -> Array:
        if not self._kept:
            return x
        return jnp.where(self._kept[0], x * (1 / (1 - self._step.plan.dropout_rate)), 0)

    def gradients(self, of_scores: Array, numbers: Sequence[int]) -> list[Array]:
        """At each pair, of the product (number 0) and of operands (from 1)."""
        program = self._step.plan.recipe.backward.giving(*numbers)
        found = on_tile(program, [*self._arguments, of_scores], self._shape)
        # The score function may be anything, even NaN, where the mask hides it.
        return [jnp.where(self._allowed, each, 0) for each in found]

    def add_to_operand(self, number: int, ref: Any, gradient: Array) -> None:
        """The transpose of spreading that operand."""
        kind, at = self._step.plan.recipe.operands[number - 1].kind, self._place(ref)
        if kind is Kind.QUERIES:
            self.add_at_queries(ref, gradient.sum(axis=0, keepdims=True))
        elif kind is Kind.COLUMN:
            ref[at] += gradient.sum(axis=1, keepdims=True)
        elif kind is Kind.PAIRS:
            ref[at] += gradient
        elif kind is Kind.DISTANCES:
            ref[*at, :, self._distances()] += _summed_along_diagonals(gradient)
        else:
            entries = self._entries[number]

            def add(entry: Array, _: None) -> None:
                row = jnp.where(entries == entry, gradient, 0).sum(axis=0, keepdims=True)
                parts = (row[:, lane : lane + LANES] for lane in range(0, row.shape[1], LANES))
                ref[*at, pl.ds(entry, 1), :] += sum(parts)

            jax.lax.fori_loop(*_span(entries), add, None)

    def add_at_queries(self, ref: Any, x: Array) -> None:
        """`ref` holds this step's queries, or all."""
        if ref.shape[-1] == x.shape[-1]:
            ref[self._place(ref)] += x
        else:
            first = pl.multiple_of(self._step.first_query, LANES)
            ref[*self._place(ref), :, pl.ds(first, x.shape[-1])] += x

    def _spread(self, operand: Operand, ref: Any) -> Array:
        at, dtype = self._place(ref), widened(operand.variable.aval.dtype)
        if operand.kind is Kind.DISTANCES:
            found = _spread_along_diagonals(ref[*at, :, self._distances()], self._shape[0])
        elif operand.kind is Kind.TABLE:
            found = self._looked_up(operand, ref)
        else:
            found = jnp.broadcast_to(ref[at], self._shape)
        return found != 0 if dtype == jnp.bool_ else found.astype(dtype)

    def _looked_up(self, operand: Operand, ref: Any) -> Array:
        """One pass over the tile for each entry from the lowest to the highest that it uses."""
        forward = self._step.plan.recipe.forward
        program = forward.part(forward.inputs, [index for index, _ in operand.indices])
        indices = on_tile(program, self._arguments, self._shape)
        entries = jnp.zeros(self._shape, jnp.int32)
        for index, extent in zip(indices, operand.extents, strict=True):
            entries = entries * extent + jnp.clip(index.astype(jnp.int32), -1, extent - 2) + 1
        self._entries[len(self._arguments)] = entries

        def fill(entry: Array, found: Array) -> Array:
            row = jnp.tile(ref[*self._place(ref), pl.ds(entry, 1), :], (1, self._shape[1] // LANES))
            return jnp.where(entries == entry, row, found)

        return jax.lax.fori_loop(*_span(entries), fill, jnp.zeros(self._shape, ref.dtype))

    def _distances(self) -> Any:
        step, tiling = self._step, self._step.plan.tiling
        first = step.first_query - step.first_key + tiling.padded_keys - tiling.block_keys
        return pl.ds(pl.multiple_of(first, LANES), sum(self._shape))

    def _without_padding(self, allowed: Array) -> Array:
        step, tiling = self._step, self._step.plan.tiling
        sides = (tiling.keys, step.first_key), (tiling.queries, step.first_query)
        for axis, (length, first) in enumerate(sides):
            if length % self._shape[axis]:
                allowed &= jax.lax.broadcasted_iota(jnp.int32, self._shape, axis) < length - first
        return allowed


def product(left: Array, right: Array, *, right_axis: int = 0) -> Array:
    """In float32. The right factor is rounded to the type of the left."""
    full = left.dtype == jnp.float32
    return jax.lax.dot_general(
        left,
        right.astype(left.dtype),
        (((1,), (right_axis,)), ((), ())),
        precision=jax.lax.Precision.HIGHEST if full else jax.lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def transposed(x: Array) -> Array:
    return x.astype(jnp.float32).T.astype(x.dtype)  # every generation transposes 32 bits


def _span(entries: Array) -> tuple[Array, Array]:
    exact = entries.astype(jnp.float32)  # not every generation reduces integers
    return exact.min().astype(jnp.int32), exact.max().astype(jnp.int32) + 1


def _doublings(height: int) -> list[int]:
    return [SUBLANES << power for power in range(((height - 1) // SUBLANES).bit_length())]


def _spread_along_diagonals(strip: Array, height: int) -> Array:
    """Continues rows of which each is the last moved right by one. What wraps around is cut off."""
    for rows in _doublings(height):
        strip = jnp.concatenate([strip, pltpu.roll(strip[: min(rows, height - rows)], rows, 1)])
    return strip[:, height:]


def _summed_along_diagonals(tile: Array) -> Array:
    """The transpose of `_spread_along_diagonals`."""
    height = len(tile)
    strip = jnp.concatenate([jnp.zeros((height, height), tile.dtype), tile], axis=1)
    for rows in reversed(_doublings(height)):
        extra = len(strip) - rows
        folded = strip[:extra] + pltpu.roll(strip[rows:], strip.shape[1] - rows, 1)
        strip = folded if extra == rows else jnp.concatenate([folded, strip[extra:rows]])
    return strip
