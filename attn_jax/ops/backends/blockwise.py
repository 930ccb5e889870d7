"""Attention a tile of queries by keys at a time, on any platform.

Memory is linear in the length, and a tile that the mask empties costs nothing. `tiling` chooses the
tiles, this module says what their scores are, and `online_softmax` does the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attn_jax.ops.backends import online_softmax, reference
from attn_jax.ops.backends.closures import without_closure
from attn_jax.ops.backends.problem import Problem, Result, Shard
from attn_jax.ops.backends.tiling import Tiling, allows_any, tiles_for
from attn_jax.ops.dropout import dropout_at
from attn_jax.ops.views import block_of, block_view, render

UNDERSTANDS = reference.UNDERSTANDS


def obstacle(problem: Problem) -> str | None:
    return None


def attend(problem: Problem) -> Result:
    if not (problem.q.size and problem.k.size):
        return reference.attend(problem)
    return attend_shard(problem, Shard.whole(problem), tiles_for(problem))


def attend_shard(problem: Problem, shard: Shard, tiling: Tiling) -> Result:
    """For a problem that is this shard of a larger one, and the larger one's tiles."""
    shape, corners = (tiling.rows, tiling.columns), jnp.asarray(tiling.corners)[shard.number]
    problem = problem.replace(mask=shard.moved(problem.mask))
    q, k, v = (x.swapaxes(-2, -3) for x in (problem.q, problem.k, problem.v))
    bias = None if problem.bias is None else jnp.atleast_2d(problem.bias)
    last = problem.queries - tiling.rows, problem.keys - tiling.columns
    overlaps = problem.queries % tiling.rows or problem.keys % tiling.columns or not tiling.exact
    live = None
    if not tiling.exact:
        starts = jnp.minimum(corners, jnp.array(last, corners.dtype))
        live = allows_any(problem.mask, starts, shape, problem.leading, shard.placed)
        live &= corners[:, 1] < problem.keys
        corners += jnp.zeros_like(live, corners.dtype, shape=())  # to vary alike; see below

    def scores(pairs: Array, bias: Array | None, corner: Array) -> tuple[Array, Array | None]:
        start = jnp.minimum(corner, jnp.array(last, corner.dtype))
        rows, columns = start[0] + jnp.arange(shape[0])[:, None], start[1] + jnp.arange(shape[1])
        view = shard.placed(block_view(problem.mask, start, shape, problem.leading))
        allowed = render(problem.mask, view)
        if overlaps:  # A tile that was moved back from an edge covers pairs of its neighbours'.
            allowed &= (rows >= corner[0]) & (columns >= corner[1])
        found = reference.from_products(pairs, problem, view.at, allowed, bias)
        if problem.key is None:
            return found, None
        indices = shard.indices(rows, columns)
        ones = jnp.ones(found.shape, found.dtype)
        return found, dropout_at(ones, problem.dropout_rate, problem.key, shard.of, indices)

    def traced(q: Array, bias: Array | None) -> tuple[Callable[..., Any], list[Array]]:
        precise = jnp.promote_types(q.dtype, jnp.float32)
        pairs = jnp.zeros_like(q, precise, shape=(*problem.leading, *shape))
        of_bias = None if bias is None else block_of(bias, corners[0], shape)
        return without_closure(scores, pairs, of_bias, corners[0])

    rule, others = traced(q, bias)
    # Inside a user's `shard_map`, a loop's state must vary over every axis that any input does.
    before = jax.tree.map(jax.typeof, (q, bias))
    inputs = jax.tree.leaves((q, k, v, bias, others, corners))
    zero: Any = sum(jnp.zeros_like(x, q.dtype, shape=()) for x in inputs)
    q, k, v, bias = jax.tree.map(lambda x: x + zero.astype(x.dtype), (q, k, v, bias))
    if jax.tree.map(jax.typeof, (q, bias)) != before:
        rule, others = traced(q, bias)

    tile = online_softmax.Tile(
        shape, lambda pairs, bias, others, corner: rule(others, pairs, bias, corner)
    )
    found = online_softmax.attend(tile, online_softmax.Inputs(q, k, v, bias, others, corners, live))
    lse = jnp.where(found.largest == -jnp.inf, -jnp.inf, found.largest + found.log_sum)[..., 0]
    return found.out.astype(q.dtype).swapaxes(-2, -3), lse if problem.wants_lse else None
