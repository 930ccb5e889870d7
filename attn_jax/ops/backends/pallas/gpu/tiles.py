"""Inside the GPU kernel: spreads operands over a tile of scores, and runs the recipe on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from attn_jax.ops.backends.pallas.elementwise import on_tile, widened
from attn_jax.ops.backends.pallas.gpu.arranging import BLOCK
from attn_jax.ops.backends.pallas.gpu.instructions import Hopper, plgpu
from attn_jax.ops.backends.pallas.recipe import Operand
from attn_jax.ops.backends.pallas.shapes import Kind

SHAPE = BLOCK, BLOCK


class Place(NamedTuple):
    """Of a tile: its row and head, and its blocks of queries and of keys."""

    row: Any
    head: Any
    queries: Any
    keys: Any


def span(block: Any) -> Any:
    return pl.ds(block * BLOCK, BLOCK)


def spread(x: Float[Array, " 64"], axis: int, shape: tuple[int, ...] = SHAPE) -> Array:
    """So that it varies along this axis."""
    return jax.lax.broadcast_in_dim(x, shape, [axis])


class Tile:
    """The scores `[query, key]` of one place; or with `query_axis=1`, `[key, query]`."""

    def __init__(
        self,
        card: Hopper,
        place: Place,
        products: Array,
        operands: Sequence[Any],
        query_axis: int = 0,
    ) -> None:
        self._card, self._place, self._query_axis = card, place, query_axis
        recipe = card.plan.recipe
        self._arguments = [products, *map(self._spread, recipe.operands, operands)]
        results = recipe.forward.giving(*range(len(recipe.forward.outputs)))
        scores, allowed, *self._kept = on_tile(results, self._arguments, SHAPE)
        self._allowed = self._without_padding(allowed)
        self.scores = plgpu.layout_cast(jnp.where(self._allowed, scores, -jnp.inf), card.layout)

    def of_queries(self, ref: Any) -> Array:
        """From `[#rows, #heads, query]`."""
        return self._along(ref, self._place.queries, self._query_axis)

    def dropped(self, x: Array) -> Array:
        if not self._kept:
            return x
        return jnp.where(self._kept[0], x * (1 / (1 - self._card.plan.dropout_rate)), 0)

    def gradients(self, of_scores: Array, numbers: Sequence[int]) -> list[Array]:
        """At each pair, of the product (number 0) and of operands (from 1)."""
        program = self._card.plan.recipe.backward.giving(*numbers)
        found = on_tile(program, [*self._arguments, of_scores], SHAPE)
        # The score function may be anything, even NaN, where the mask hides it.
        hidden = (jnp.where(self._allowed, each, 0) for each in found)
        return [plgpu.layout_cast(each, self._card.layout) for each in hidden]

    def _spread(self, operand: Operand, ref: Any) -> Array:
        """An operand of both the query and the key has been turned as the tile is."""
        place, dtype = self._place, widened(operand.variable.aval.dtype)
        if ref.ndim == 2:
            found = jnp.broadcast_to(ref[self._own(ref)], SHAPE)
        elif operand.kind is Kind.QUERIES:
            found = self.of_queries(ref)
        elif operand.kind is Kind.COLUMN:
            found = self._along(ref, place.keys, 1 - self._query_axis)
        else:
            at: Any = (span(place.queries), span(place.keys))[:: -1 if self._query_axis else 1]
            if operand.kind is Kind.DISTANCES:
                at = [place.queries - place.keys + self._card.plan.occupied.shape[1] - 1]
            found = plgpu.load(
                ref.at[*self._own(ref), *at], layout=self._card.layout, optimized=False
            )
        return found != 0 if dtype == jnp.bool_ else found.astype(dtype)

    def _own(self, ref: Any) -> tuple[Any, Any]:
        return self._place.row if ref.shape[0] > 1 else 0, self._place.head if ref.shape[
            1
        ] > 1 else 0

    def _along(self, ref: Any, block: Any, axis: int) -> Array:
        line, layout = ref.at[*self._own(ref), span(block)], self._card.layout.reduce(1 - axis)
        return spread(plgpu.load(line, layout=layout, optimized=False), axis)

    def _without_padding(self, allowed: Array) -> Array:
        sizes, place = self._card.plan.sizes, self._place
        sides = (
            (sizes.queries, place.queries, self._query_axis),
            (sizes.keys, place.keys, 1 - self._query_axis),
        )
        for length, block, axis in sides:
            if length % BLOCK:
                indices = plgpu.broadcasted_iota(jnp.int32, SHAPE, axis, layout=self._card.layout)
                allowed &= indices < length - block * BLOCK
        return allowed
