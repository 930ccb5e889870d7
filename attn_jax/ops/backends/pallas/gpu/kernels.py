"""The passes of the GPU kernel, as one differentiable function of a device's arrays.

Each result has one block of threads that writes it, so nothing is added atomically, and the same
inputs give the same bits. For that, each backward pass computes a tile's weights again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from attn_jax.ops.backends.pallas.gpu import walks
from attn_jax.ops.backends.pallas.gpu.arranging import BLOCK, Plan
from attn_jax.ops.backends.pallas.gpu.instructions import Hopper, instructions_for, plgpu
from attn_jax.ops.backends.pallas.gpu.tiles import SHAPE, Place, Tile, span, spread
from attn_jax.ops.backends.pallas.gpu.walking import launch, walk
from attn_jax.ops.backends.pallas.shapes import Kind

_LOG2_E = math.log2(math.e)


class Inputs(NamedTuple):
    q: Float[Array, "rows query heads d_k"]
    k: Float[Array, "rows key key_heads d_k"]
    v: Float[Array, "rows key key_heads d_v"]
    operands: Sequence[Array]


class Slopes(NamedTuple):
    """What the backward passes know of each query. Its softmax's sum is divided out of the last two."""

    largest: Float[Array, "rows heads query"]
    d_out: Float[Array, "rows query heads d_v"]
    common: Float[Array, "rows heads query"]
    """The part of a score's gradient that is the same for all keys."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_laid_out(plan: Plan, live: Array | None, *arrays: Array) -> tuple[Array, Array]:
    """The output and the log-sum-exp, from Q, K, V and the operands."""
    q, k, v, *operands = arrays
    out, largest, total = _forward(plan, live, Inputs(q, k, v, tuple(operands)))
    return out, largest + jnp.log(total)


def _saving(plan: Plan, live: Any, *primals: Any) -> tuple[tuple[Array, Array], Any]:
    q, k, v, *operands = (primal.value for primal in primals)
    live, x = live and live.value, Inputs(q, k, v, tuple(operands))
    out, largest, total = results = _forward(plan, live, x)
    # A dictionary's keys stay known while the backward pass is traced.
    wanted = {
        number: ()
        for number, primal in enumerate(primals[3:])
        if primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)
    }
    return (out, largest + jnp.log(total)), (live, x, wanted, results)


def _gradients(plan: Plan, saved: Any, cotangents: tuple[Any, Any]) -> tuple[Array | None, ...]:
    live, x, wanted, (out, largest, total) = saved
    d_out, d_lse = (
        jnp.zeros(each.shape, jnp.float32) if isinstance(each, SymbolicZero) else jnp.float32(each)
        for each in cotangents
    )
    share = 1 / jnp.maximum(total, 1)
    scaled = (d_out * share.mT[..., None]).astype(out.dtype)
    # From the rounded numbers that the kernel gets, so that a query's gradients still add up to 0.
    common = (jnp.float32(out) * scaled).sum(axis=-1).mT - jnp.where(total > 0, d_lse, 0) * share
    given = x, Slopes(largest, scaled, common)

    def of(kind: Kind) -> tuple[int, ...]:
        return tuple(number for number in wanted if plan.recipe.operands[number].kind is kind)

    d_q, found = _of_queries(plan, of(Kind.QUERIES), live, *given)
    d_k, d_v, of_keys = _of_keys(plan, of(Kind.COLUMN), live, *given)
    found |= of_keys
    for kind in (Kind.PAIRS, Kind.DISTANCES):
        found |= _of_pairs(plan, of(kind), *given) if of(kind) else {}
    found = {number: _summed_to(each, x.operands[number]) for number, each in found.items()}
    d_k, d_v = (
        each.reshape(*like.shape[:3], -1, like.shape[3])
        .sum(axis=3, dtype=jnp.float32)
        .astype(like.dtype)
        for each, like in ((d_k, x.k), (d_v, x.v))
    )
    return None, d_q, d_k, d_v, *map(found.get, range(len(x.operands)))


attend_laid_out.defvjp(_saving, _gradients, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=0)
def _forward(plan: Plan, live: Array | None, x: Inputs) -> tuple[Array, Array, Array]:
    """The output; each query's largest score; and its sum of exp(score - largest), 0 if empty."""
    card, width = instructions_for(plan), plan.sizes.d_v

    def kernel(row: Any, head: Any, queries: Any, given: Any, results: Any) -> None:
        x, (steps, count) = given[0], _own_walk(given[1], row, queries)

        def step(number: Any, state: Any, q: Any, k: Any, v: Any) -> Any:
            weighted, before, total = state
            place = Place(row, head, queries, steps(number))
            tile = Tile(card, place, card.times_transposed(q, k), x.operands)
            largest = jnp.maximum(before, tile.scores.max(axis=1))
            weights, shrink = _exp(tile.scores - spread(largest, 0)), _exp(before - largest)
            weighted *= spread(shrink, 0, weighted.shape)
            total = total * shrink + weights.sum(axis=1)
            return card.plus_product(weighted, tile.dropped(weights), v), largest, total

        def passing(number: Any) -> list[Any]:
            return _key_tiles(plan, x, row, head, steps(number))

        # Finite, so that a score of -inf has weight 0 even if it is the largest.
        start = (
            _full(card, 0, width),
            _full(card, float(jnp.finfo(jnp.float32).min)),
            _full(card, 0),
        )
        held = [x.q.at[row, span(queries), head]]
        weighted, largest, total = walk(card, count, held, passing, step, start)
        out = weighted * spread(1 / jnp.maximum(total, 1), 0, weighted.shape)
        card.store(results[0].at[row, span(queries), head], out)
        for ref, line in zip(results[1:], (largest, total), strict=True):
            plgpu.store(ref.at[row, head, span(queries)], line, optimized=False)

    out, line = jax.ShapeDtypeStruct((*x.q.shape[:3], width), x.q.dtype), _line_for(x.q)
    given = x, walks.across(plan, live, keys=True)
    return launch(card, "forward", kernel, _grid(plan, 0), given, (out, line, line))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_queries(
    plan: Plan, numbers: tuple[int, ...], live: Array | None, x: Inputs, slopes: Slopes
) -> tuple[Array, dict[int, Array]]:
    """The gradient of Q, and those of the operands with these numbers, for each query."""
    card = instructions_for(plan)

    def kernel(row: Any, head: Any, queries: Any, given: Any, results: Any) -> None:
        (x, slopes), (steps, count) = given[:2], _own_walk(given[2], row, queries)

        def step(number: Any, state: Any, q: Any, d_out: Any, k: Any, v: Any) -> Any:
            place = Place(row, head, queries, steps(number))
            tile = Tile(card, place, card.times_transposed(q, k), x.operands)
            d_scores = _d_scores(
                tile, _weights(tile, slopes), card.times_transposed(d_out, v), slopes
            )
            d_products, *others = tile.gradients(d_scores, [0, *(n + 1 for n in numbers)])
            sums = [total + each.sum(axis=1) for total, each in zip(state[1], others, strict=True)]
            return card.plus_product(state[0], d_products, k), sums

        def passing(number: Any) -> list[Any]:
            return _key_tiles(plan, x, row, head, steps(number))

        held = _query_tiles(x, slopes, row, head, queries)
        start = _full(card, 0, plan.sizes.d_k), [_full(card, 0) for _ in numbers]
        d_q, sums = walk(card, count, held, passing, step, start)
        card.store(results[0].at[row, span(queries), head], d_q)
        for number, line in zip(numbers, sums, strict=True):
            plgpu.store(results[1][number].at[row, head, span(queries)], line, optimized=False)

    results = jax.ShapeDtypeStruct(x.q.shape, x.q.dtype), dict.fromkeys(numbers, _line_for(x.q))
    given = x, slopes, walks.across(plan, live, keys=True)
    return launch(card, "d_queries", kernel, _grid(plan, 0), given, results)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_keys(
    plan: Plan, numbers: tuple[int, ...], live: Array | None, x: Inputs, slopes: Slopes
) -> tuple[Array, Array, dict[int, Array]]:
    """Those of K, V and these operands, for each key and each query head. Its tiles have keys first."""
    card, sizes = instructions_for(plan), plan.sizes

    def kernel(row: Any, head: Any, keys: Any, given: Any, results: Any) -> None:
        (x, slopes), (steps, count) = given[:2], _own_walk(given[2], row, keys)

        def step(number: Any, state: Any, k: Any, v: Any, q: Any, d_out: Any) -> Any:
            place = Place(row, head, steps(number), keys)
            tile = Tile(card, place, card.times_transposed(k, q), x.operands, query_axis=1)
            weights = _weights(tile, slopes)
            d_v = card.plus_product(state[1], tile.dropped(weights), d_out)
            d_scores = _d_scores(tile, weights, card.times_transposed(v, d_out), slopes)
            d_products, *others = tile.gradients(d_scores, [0, *(n + 1 for n in numbers)])
            sums = [total + each.sum(axis=1) for total, each in zip(state[2], others, strict=True)]
            return card.plus_product(state[0], d_products, q), d_v, sums

        def passing(number: Any) -> list[Any]:
            return _query_tiles(x, slopes, row, head, steps(number))

        start = (
            _full(card, 0, sizes.d_k),
            _full(card, 0, sizes.d_v),
            [_full(card, 0) for _ in numbers],
        )
        *tiles, sums = walk(card, count, _key_tiles(plan, x, row, head, keys), passing, step, start)
        for ref, total in zip(results[:2], tiles, strict=True):
            card.store(ref.at[row, span(keys), head], total)
        for number, line in zip(numbers, sums, strict=True):
            plgpu.store(results[2][number].at[row, head, span(keys)], line, optimized=False)

    d_k, d_v = (
        jax.ShapeDtypeStruct((*x.k.shape[:2], sizes.heads, width), x.k.dtype)
        for width in (sizes.d_k, sizes.d_v)
    )
    turned = x._replace(operands=[each.mT if each.ndim > 3 else each for each in x.operands])
    given, lines = (
        (turned, slopes, walks.across(plan, live, keys=False)),
        dict.fromkeys(numbers, _line_for(d_k)),
    )
    return launch(card, "d_keys", kernel, _grid(plan, 1), given, (d_k, d_v, lines))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_pairs(plan: Plan, numbers: tuple[int, ...], x: Inputs, slopes: Slopes) -> dict[int, Array]:
    """Those of a bias, or of tables by distance. What all rows share is summed over them here."""
    card, sizes, (query_blocks, key_blocks) = (
        instructions_for(plan),
        plan.sizes,
        plan.occupied.shape,
    )
    by_distance = plan.recipe.operands[numbers[0]].kind is Kind.DISTANCES
    rows = max(len(x.operands[number]) for number in numbers)
    together = sizes.rows // rows

    def kernel(first: Any, head: Any, own: Any, given: Any, results: Any) -> None:
        (x, slopes), (steps, count) = given[:2], _own_walk(given[2], first, own)

        def place_of(number: Any) -> Place:
            queries, row = (
                steps(jax.lax.div(number, together)),
                first + jax.lax.rem(number, together),
            )
            keys = queries - own + key_blocks - 1 if by_distance else jax.lax.rem(own, key_blocks)
            return Place(row, head, queries, keys)

        def step(number: Any, state: Any, q: Any, d_out: Any, k: Any, v: Any) -> Any:
            tile = Tile(card, place_of(number), card.times_transposed(q, k), x.operands)
            d_scores = _d_scores(
                tile, _weights(tile, slopes), card.times_transposed(d_out, v), slopes
            )
            return list(map(jnp.add, state, tile.gradients(d_scores, [n + 1 for n in numbers])))

        def passing(number: Any) -> list[Any]:
            row, _, queries, keys = place_of(number)
            return _query_tiles(x, slopes, row, head, queries) + _key_tiles(
                plan, x, row, head, keys
            )

        sums = walk(
            card, count * together, [], passing, step, [_full(card, 0, BLOCK) for _ in numbers]
        )
        at = (
            [own]
            if by_distance
            else [span(jax.lax.div(own, key_blocks)), span(jax.lax.rem(own, key_blocks))]
        )
        for number, total in zip(numbers, sums, strict=True):
            plgpu.store(results[number].at[first, head, *at], total, optimized=False)

    ways = walks.along_diagonals(plan) if by_distance else walks.one_block_each(plan)
    tail = (query_blocks + key_blocks - 1, *SHAPE) if by_distance else (x.q.shape[1], x.k.shape[1])
    results = dict.fromkeys(numbers, jax.ShapeDtypeStruct((rows, sizes.heads, *tail), jnp.float32))
    return launch(
        card,
        "d_pairs",
        kernel,
        (rows, sizes.heads, ways.counts.shape[1]),
        (x, slopes, ways),
        results,
    )


def _weights(tile: Tile, slopes: Slopes) -> Array:
    """Not yet divided by their sum: in a log-sum-exp, a huge largest score would swallow that."""
    return _exp(tile.scores - tile.of_queries(slopes.largest))


def _d_scores(tile: Tile, weights: Array, d_weights: Array, slopes: Slopes) -> Array:
    return weights * (tile.dropped(d_weights) - tile.of_queries(slopes.common))


def _exp(x: Array) -> Array:
    return jnp.exp2(x * _LOG2_E)  # which the card has an instruction for


def _own_walk(ways: Any, row: Any, number: Any) -> tuple[Any, Array]:
    """Its block at each step, and how many steps it has."""
    row = row if ways.counts.shape[0] > 1 else 0
    return (lambda step: ways.steps[row, number, step]), ways.counts[row, number]


def _query_tiles(x: Any, slopes: Any, row: Any, head: Any, queries: Any) -> list[Any]:
    return [each.at[row, span(queries), head] for each in (x.q, slopes.d_out)]


def _key_tiles(plan: Plan, x: Any, row: Any, head: Any, keys: Any) -> list[Any]:
    own = jax.lax.div(head, plan.sizes.heads // plan.sizes.key_heads)
    return [each.at[row, span(keys), own] for each in (x.k, x.v)]


def _full(card: Hopper, value: float, *width: int) -> Array:
    layout = card.layout if width else card.layout.reduce(1)
    return plgpu.layout_cast(jnp.full((BLOCK, *width), value, jnp.float32), layout)


def _grid(plan: Plan, axis: int) -> tuple[int, int, int]:
    return plan.sizes.rows, plan.sizes.heads, plan.occupied.shape[axis]


def _line_for(like: Any) -> jax.ShapeDtypeStruct:
    rows, length, heads, _ = like.shape
    return jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)


def _summed_to(parts: Array, like: Array) -> Array:
    parts = parts.sum(axis=2) if like.ndim == 2 else parts
    shared = tuple(axis for axis in (0, 1) if like.shape[axis] == 1)
    return parts.sum(axis=shared, keepdims=True).astype(like.dtype)
