"""Equation 1 of the paper, written out. It does everything, and the others are tested against it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attn_jax.ops.backends.finite_gradients import with_finite_gradients
from attn_jax.ops.backends.problem import Problem, Result, Shard
from attn_jax.ops.device import current_device
from attn_jax.ops.dropout import dropout, dropout_at
from attn_jax.ops.fast.products import einsum, swapped
from attn_jax.ops.linear_map import linear_map
from attn_jax.ops.views import At, View, render, whole_view

MASK_FIELDS = {"causal", "window", "offset", "valid", "segments", "arrays"}
MASK_FIELDS |= {"predicates", "either", "excluded"}
UNDERSTANDS = MASK_FIELDS | {"bias", "score", "dropout", "lse", "grouped heads"}


def obstacle(problem: Problem) -> str | None:
    return None


def attend(problem: Problem) -> Result:
    """softmax(Q Kᵀ / √d_k) V."""
    masked = scores(problem)
    weights = dropout(softmax(masked), problem.dropout_rate, problem.key)
    return weighted_sum(weights, problem.v), log_sum_exp(masked) if problem.wants_lse else None


def attend_shard(problem: Problem, shard: Shard) -> Result:
    """The same, for a problem that is this shard of a larger one."""
    view = whole_view(shard.moved(problem.mask), problem.queries, problem.keys, problem.leading)
    masked = scores_in(shard.placed(view), problem, problem.q, problem.k, problem.bias)
    indices = shard.indices(jnp.arange(problem.queries)[:, None], jnp.arange(problem.keys))
    weights = dropout_at(softmax(masked), problem.dropout_rate, problem.key, shard.of, indices)
    return weighted_sum(weights, problem.v), log_sum_exp(masked) if problem.wants_lse else None


def scores(problem: Problem) -> Float[Array, "*batch heads query key"]:
    view = whole_view(problem.mask, problem.queries, problem.keys, problem.leading)
    return scores_in(view, problem, problem.q, problem.k, problem.bias)


def scores_in(
    view: View, problem: Problem, q: Array, k: Array, bias: Array | None
) -> Float[Array, "*batch heads rows columns"]:
    """score(Q Kᵀ · scale + bias) of the pairs in view, in float32 or better; -inf where masked."""
    products = _products(q, k, jnp.promote_types(q.dtype, jnp.float32))
    return from_products(products, problem, view.at, render(problem.mask, view), bias)


def from_products(
    products: Array, problem: Problem, at: At, allowed: Array, bias: Array | None
) -> Float[Array, "*batch heads rows columns"]:
    precise = products.dtype
    found, bias = products * problem.scale, None if bias is None else bias.astype(precise)
    if problem.score is None:
        return found + jnp.where(allowed, precise.type(0) if bias is None else bias, -jnp.inf)
    # The function may be NaN at a masked pair, and no gradient may come back from there.
    found = jnp.where(allowed, found if bias is None else found + bias, 0)
    changed = jnp.asarray(with_finite_gradients(problem.score, found, at), precise)
    if jnp.broadcast_shapes(changed.shape, found.shape) != found.shape:
        raise ValueError(f"A score function turned scores {found.shape} into {changed.shape}.")
    return jnp.where(allowed, jnp.broadcast_to(changed, found.shape), -jnp.inf)


def _products(q: Array, k: Array, dtype: Any) -> Float[Array, "*batch heads query key"]:
    if q.shape[-2] == k.shape[-2]:
        if _are_few(q.shape[-3], k.shape[-3]):
            return swapped(einsum("...khd,...qhd->...hkq", k, q, dtype), -2, -1)
        return einsum("...qhd,...khd->...hqk", q, k, dtype)
    grouped = q.reshape(*q.shape[:-2], k.shape[-2], -1, q.shape[-1])
    found = einsum("...qhgd,...khd->...hgqk", grouped, k, dtype)
    return found.reshape(*found.shape[:-4], q.shape[-2], *found.shape[-2:])


def weighted_sum(
    weights: Float[Array, "*batch heads query key"], v: Float[Array, "*batch key key_heads d_v"]
) -> Float[Array, "*batch query heads d_v"]:
    *batch, heads, queries, keys = weights.shape
    if heads == v.shape[-2]:
        if _are_few(queries, keys):
            return swapped(einsum("...hqk,...khd->...hqd", weights.astype(v.dtype), v), -3, -2)
        return einsum("...hqk,...khd->...qhd", weights.astype(v.dtype), v)
    grouped = weights.reshape(*batch, v.shape[-2], -1, queries, keys).astype(v.dtype)
    return einsum("...hgqk,...khd->...qhgd", grouped, v).reshape(*batch, queries, heads, -1)


def _are_few(queries: int, keys: int) -> bool:
    """As a step's beams are. The factors' order then decides whether keys and values are repacked."""
    return 1 < queries <= current_device().few_queries < keys


def log_sum_exp(scores: Float[Array, "... key"]) -> Float[Array, "..."]:
    """-inf for a row that is all -inf, with a gradient of 0."""
    empty = jnp.all(scores == -jnp.inf, axis=-1)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(empty[..., None], 0, scores), -1))


@jax.custom_jvp
def softmax(scores: Float[Array, "... key"]) -> Float[Array, "... key"]:
    """A softmax that gives a score of -inf weight 0, even where the whole row is -inf."""
    largest = jnp.max(scores, axis=-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    exponentials = jnp.exp(scores - largest)
    # The largest score adds exactly 1 to the sum, so only an empty row falls below it.
    return exponentials * (1 / jnp.maximum(exponentials.sum(axis=-1, keepdims=True), 1))


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The Jacobian is symmetric, so one function serves both modes. Left to JAX, one of them becomes
    # p * (x - sum(p * x)), which the CPU compiler of jax 0.10.2 gets wrong where only x is mapped.
    p = softmax(*primals)
    return p, linear_map(_times_jacobian, _times_jacobian, [p], tangents, results=1)[0]


def _times_jacobian(fixed: Sequence[Array], changes: Sequence[Array]) -> list[Array]:
    (p,), (x,) = fixed, changes
    moved = p * x
    return [moved - p * moved.sum(axis=-1, keepdims=True)]
