"""Equation 1 of the paper, written out. It does everything, and the others are tested against it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.dropout import dropout
from attn_jax.ops.precision import precision


def attend(problem: Problem) -> Float[Array, "*batch query heads d_v"]:
    """softmax(Q Kᵀ / √d_k) V."""
    allowed = problem.mask.dense(problem.queries, problem.keys)
    probabilities = weights(problem.q, problem.k, allowed, problem.bias, problem.scale)
    probabilities = dropout(probabilities, problem.dropout_rate, problem.key)
    return weighted_sum(probabilities, problem.v)


def weighted_sum(
    weights: Float[Array, "*batch heads query key"], v: Float[Array, "*batch key heads d_v"]
) -> Float[Array, "*batch query heads d_v"]:
    return jnp.einsum("...hqk,...khd->...qhd", weights.astype(v.dtype), v, precision=precision(v))


def weights(
    q: Float[Array, "*batch query heads d_k"],
    k: Float[Array, "*batch key heads d_k"],
    allowed: Bool[Array, "... query key"],
    bias: Float[Array, "... query key"] | None,
    scale: float,
) -> Float[Array, "*batch heads query key"]:
    """softmax(Q Kᵀ · scale + bias) over the allowed keys, in float32 or better."""
    precise = jnp.promote_types(q.dtype, jnp.float32)
    scores = (
        jnp.einsum(
            "...qhd,...khd->...hqk", q, k, precision=precision(q), preferred_element_type=precise
        )
        * scale
    )
    return softmax(scores + jnp.where(allowed, precise.type(0) if bias is None else bias, -jnp.inf))


@jax.custom_jvp
def softmax(scores: Float[Array, "... key"]) -> Float[Array, "... key"]:
    """A softmax that gives a score of -inf weight 0, even where the whole row is -inf."""
    largest = jnp.max(scores, axis=-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    exponentials = jnp.exp(scores - largest)
    # The largest score adds exactly 1 to the sum, so only an empty row falls below it.
    return exponentials * (1 / jnp.maximum(exponentials.sum(axis=-1, keepdims=True), 1))


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    p, (tangent,) = softmax(*primals), tangents
    return p, p * (tangent - (p * tangent).sum(axis=-1, keepdims=True))
