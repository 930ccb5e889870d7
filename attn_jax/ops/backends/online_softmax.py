"""softmax(scores) V and its derivatives, a tile of scores at a time, as in FlashAttention.

No tile is kept: the derivatives recompute each from its rows' largest score and sum.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from attn_jax.ops.backends.loops import fold
from attn_jax.ops.fast.products import einsum
from attn_jax.ops.linear_map import linear_map
from attn_jax.ops.views import block_of


class Inputs(NamedTuple):
    q: Float[Array, "*batch heads query d_k"]
    k: Float[Array, "*batch key_heads key d_k"]
    v: Float[Array, "*batch key_heads key d_v"]
    bias: Float[Array, "... #query #key"] | None
    others: list[Array]
    """Whatever else the scores depend on."""
    corners: Int[Array, "tiles 2"]
    live: Bool[Array, " tiles"] | None
    """If given, the other tiles are skipped."""


class Rows(NamedTuple):
    out: Float[Array, "*batch heads query d_v"]
    log_sum: Float[Array, "*batch heads query 1"]
    """Of exp(score - largest). Added to a large score, it would be rounded away."""
    largest: Float[Array, "*batch heads query 1"]
    """-inf without any key. It counts as a constant, so that `log_sum` has the whole derivative."""


@dataclasses.dataclass(frozen=True, eq=False)
class Tile:
    """A tile that would overhang an edge is moved back, as `dynamic_slice` does."""

    shape: tuple[int, int]
    scores: Callable[[Array, Array | None, list[Array], Array], tuple[Array, Array | None]]
    """From (Q Kᵀ, bias, others, corner) to the masked scores, and dropout's factors if any."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend(tile: Tile, x: Inputs) -> Rows:
    precise, rows = jnp.promote_types(x.q.dtype, jnp.float32), tile.shape[0]

    def step(state: tuple[Array, ...], corner: Array) -> tuple[Array, ...]:
        q, k, v, bias = _blocks(tile, x, corner)
        out, total, before = (_cut(each, corner[0], rows) for each in state)
        scores, kept = tile.scores(_pairs(q, k), bias, x.others, corner)
        largest = lax.stop_gradient(jnp.maximum(before, scores.max(axis=-1, keepdims=True)))
        weights, shrink = jnp.exp(scores - largest), jnp.exp(before - largest)
        total = total * shrink + weights.sum(axis=-1, keepdims=True)
        out = out * shrink + _over_keys(_dropped(weights, kept), v)
        return tuple(map(_put, state, (out, total, largest), [corner[0]] * 3))

    out, total = (
        jnp.zeros_like(x.q, precise, shape=(*x.q.shape[:-1], n)) for n in (x.v.shape[-1], 1)
    )
    out, total, largest = fold(
        step, (out, total, total + jnp.finfo(precise).min), x.corners, x.live
    )
    empty = total == 0
    total = jnp.where(empty, 1, total)
    return Rows(out / total, jnp.log(total), jnp.where(empty, -jnp.inf, largest))


@functools.partial(attend.defjvp, symbolic_zeros=True)
def _attend_jvp(tile: Tile, primals: tuple[Inputs], tangents: tuple[Inputs]) -> tuple[Rows, Rows]:
    (x,), (dx,) = primals, tangents
    result = attend(tile, x)
    fixed, structure = jax.tree.flatten((result, x))
    # Only a bias and other arrays that are differentiated get a gradient, which may be large.
    moving = [i for i, each in enumerate(dx.others) if not isinstance(each, SymbolicZero)]
    q, k, v = (
        jnp.zeros_like(primal) if isinstance(each, SymbolicZero) else each
        for primal, each in zip(x[:3], dx[:3], strict=True)
    )
    bias = None if isinstance(dx.bias, SymbolicZero) else dx.bias
    changes, changed = jax.tree.flatten((q, k, v, bias, {i: dx.others[i] for i in moving}))
    biased = bias is not None

    def forward(fixed: Sequence[Array], changes: Sequence[Array]) -> Sequence[Array]:
        result, x = jax.tree.unflatten(structure, fixed)
        return _forward(tile, result, x, jax.tree.unflatten(changed, changes))

    def backward(fixed: Sequence[Array], cotangents: Sequence[Array]) -> Sequence[Array]:
        result, x = jax.tree.unflatten(structure, fixed)
        return jax.tree.leaves(_backward(tile, result, x, biased, moving, *cotangents))

    out, log_sum = linear_map(forward, backward, fixed, changes, results=2)
    return result, Rows(out, log_sum, jnp.zeros_like(result.largest))


def _forward(tile: Tile, result: Rows, x: Inputs, dx: tuple) -> tuple[Array, Array]:
    """How the output and the log of the sum change with (q, k, v, bias, others by their numbers)."""

    def step(state: tuple[Array, ...], corner: Array) -> tuple[Array, ...]:
        q, k, v, bias = _blocks(tile, x, corner)
        dq, dk, dv, dbias = _blocks(tile, dx, corner)
        rule, at = _rule(tile, x, corner, bias, dbias is not None, list(dx[4]))
        change = _pairs(dq, k) + _pairs(q, dk), dbias, dx[4]
        scores, dscores, kept = jax.jvp(rule, (_pairs(q, k), *at), change, has_aux=True)
        weights = _weights(scores, result, corner)
        moved = weights * dscores
        out = _over_keys(_dropped(moved, kept), v) + _over_keys(_dropped(weights, kept), dv)
        return tuple(map(_add, state, (out, moved.sum(axis=-1, keepdims=True)), [corner[0]] * 2))

    out, log_sum = fold(step, tuple(map(jnp.zeros_like, result[:2])), x.corners, x.live)
    return out - log_sum * result.out, log_sum


def _backward(
    tile: Tile, result: Rows, x: Inputs, biased: bool, moving: list[int], dout: Array, dlog: Array
) -> tuple:
    """The transpose of `_forward`."""
    shared = (dout * result.out).sum(axis=-1, keepdims=True) - dlog
    dout, rows = dout.astype(x.q.dtype), tile.shape[0]

    def step(state: tuple, corner: Array) -> tuple:
        dq, dk, dv, dbias, dothers = state
        q, k, v, bias = _blocks(tile, x, corner)
        rule, at = _rule(tile, x, corner, bias, biased, moving)
        scores, back, kept = jax.vjp(rule, _pairs(q, k), *at, has_aux=True)
        weights, g = _weights(scores, result, corner), _cut(dout, corner[0], rows)
        dscores = weights * (_dropped(_pairs(g, v), kept) - _cut(shared, corner[0], rows))
        dpairs, of_bias, of_others = back(dscores)
        if biased:
            starts = [jnp.zeros((), corner.dtype)] * (dbias.ndim - 2) + list(corner)
            of_bias += block_of(dbias, corner, tile.shape)
            dbias = lax.dynamic_update_slice(dbias, of_bias, starts)
        return (
            _add(dq, _over_keys(dpairs, k), corner[0]),
            _add(dk, _over_queries(dpairs, q, k), corner[1], axis=-1),
            _add(dv, _over_queries(_dropped(weights, kept), g, v), corner[1], axis=-1),
            dbias,
            jax.tree.map(jnp.add, dothers, of_others),
        )

    inputs = x.q, x.k.mT, x.v.mT, x.bias if biased else None, {i: x.others[i] for i in moving}
    zeros = jax.tree.map(lambda y: jnp.zeros_like(y, jnp.promote_types(y.dtype, "float32")), inputs)
    sums = fold(step, zeros, x.corners, x.live)
    dq, dk, dv, *rest = jax.tree.map(lambda total, y: total.astype(y.dtype), sums, inputs)
    return dq, dk.mT, dv.mT, *rest


def _rule(
    tile: Tile, x: Inputs, corner: Array, bias: Array | None, biased: bool, moving: list[int]
) -> tuple[Callable[..., Any], tuple]:
    """The scores as a function of Q Kᵀ and of what else is differentiated, and the latter's values."""

    def rule(pairs: Array, own_bias: Array | None, changed: dict[int, Array]) -> Any:
        others = [changed.get(i, each) for i, each in enumerate(x.others)]
        return tile.scores(pairs, own_bias if biased else bias, others, corner)

    return rule, (bias if biased else None, {i: x.others[i] for i in moving})


def _weights(scores: Array, result: Rows, corner: Array) -> Array:
    log_sum, largest = (_cut(each, corner[0], scores.shape[-2]) for each in result[1:])
    return jnp.exp(scores - jnp.maximum(largest, jnp.finfo(scores.dtype).min) - log_sum)


def _dropped(x: Array, kept: Array | None) -> Array:
    return x if kept is None else x * kept


def _blocks(tile: Tile, x: tuple, corner: Array) -> tuple[Array, Array, Array, Array | None]:
    (q, k, v, bias), (rows, columns) = x[:4], tile.shape
    k, v = (_cut(each, corner[1], columns) for each in (k, v))
    bias = None if bias is None else block_of(bias, corner, tile.shape)
    return _cut(q, corner[0], rows), k, v, bias


def _cut(x: Array, start: Array, size: int, axis: int = -2) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, x.ndim + axis, allow_negative_indices=False)


def _put(x: Array, block: Array, start: Array, axis: int = -2) -> Array:
    return lax.dynamic_update_slice_in_dim(
        x, block, start, x.ndim + axis, allow_negative_indices=False
    )


def _add(x: Array, block: Array, start: Array, axis: int = -2) -> Array:
    return _put(x, _cut(x, start, block.shape[axis], axis) + block, start, axis)


def _by_key_head(x: Array, k: Array) -> Array:
    """The query heads that share a key head, as more rows of one head."""
    return x.reshape(*k.shape[:-2], x.shape[-3] // k.shape[-3] * x.shape[-2], x.shape[-1])


def _product(subscripts: str, x: Array, y: Array, like: Array) -> Array:
    x, y = x.astype(like.dtype), y.astype(like.dtype)
    return einsum(subscripts, x, y, jnp.promote_types(like.dtype, jnp.float32))


def _pairs(q: Array, k: Array) -> Float[Array, "*batch heads rows columns"]:
    found = _product("...qd,...kd->...qk", _by_key_head(q, k), k, k)
    return found.reshape(*q.shape[:-1], k.shape[-2])


def _over_keys(pairs: Array, k: Array) -> Float[Array, "*batch heads rows width"]:
    found = _product("...qk,...kd->...qd", _by_key_head(pairs, k), k, k)
    return found.reshape(*pairs.shape[:-1], k.shape[-1])


def _over_queries(
    pairs: Array, q: Array, k: Array
) -> Float[Array, "*batch key_heads width columns"]:
    """Transposed, so that it is the small factor that is turned round, and not the tile."""
    turned = lax.optimization_barrier(_by_key_head(q, k).mT)
    return _product("...dq,...qk->...dk", turned, _by_key_head(pairs, k), k)
