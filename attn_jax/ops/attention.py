"""Scaled dot-product attention (section 3.2.1 of the paper)."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from attn_jax.ops import backends
from attn_jax.ops.backends import reference
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.masks import Mask, broadcasts_to, fit_mask, without_padding


def attention(
    q: Float[Array, "*batch query heads d_k"],
    k: Float[Array, "*batch key heads d_k"],
    v: Float[Array, "*batch key heads d_v"],
    mask: Mask | ArrayLike | None = None,
    *,
    bias: Float[Array, "... query key"] | None = None,
    scale: float | None = None,
    backend: str = "auto",
    dropout_rate: float = 0.0,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "*batch query heads d_v"]:
    """Attention(Q, K, V) = softmax(Q Kᵀ / √d_k) V. A query with no key to see gets zeros.

    Padding has no effect on the output or its gradients, even if it holds NaN.

    Args:
        mask: A `Mask`, or booleans of shape `[query, key]` or `[..., heads, query, key]` in which
            True means attend.
        bias: Added to the scaled scores; broadcasts against `[..., heads, query, key]`.
        scale: Replaces 1 / √d_k.
        backend: "auto", "reference", "blockwise", "splash" (TPU) or "cudnn" (GPU).
        dropout_rate: Dropout on the weights, applied when a random `key` is given.

    >>> q, k, v = jnp.ones((5, 8, 64)), jnp.ones((9, 8, 64)), jnp.ones((9, 8, 32))
    >>> attention(q, k, v).shape
    (5, 8, 32)
    """
    return backends.attend(_problem(q, k, v, mask, bias, scale, dropout_rate, key), backend)


def attention_weights(
    q: Float[Array, "*batch query heads d_k"],
    k: Float[Array, "*batch key heads d_k"],
    mask: Mask | ArrayLike | None = None,
    *,
    bias: Float[Array, "... query key"] | None = None,
    scale: float | None = None,
) -> Float[Array, "*batch heads query key"]:
    """softmax(Q Kᵀ / √d_k), in float32. A masked key has weight exactly 0.

    >>> x = jnp.ones((2, 1, 4))
    >>> attention_weights(x, x, jnp.array([[True, False], [True, True]])).tolist()
    [[[1.0, 0.0], [0.5, 0.5]]]
    """
    problem = _problem(q, k, k, mask, bias, scale, 0.0, None)
    allowed = problem.mask.dense(problem.queries, problem.keys)
    return reference.weights(problem.q, problem.k, allowed, problem.bias, problem.scale)


def _problem(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | ArrayLike | None,
    bias: Array | None,
    scale: float | None,
    dropout_rate: float,
    key: PRNGKeyArray | None,
) -> Problem:
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    ranked = min(q.ndim, k.ndim, v.ndim) >= 3
    if not ranked or q.shape[-2:] != k.shape[-2:] or k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValueError(
            "Attention takes q [..., query, heads, d_k], k [..., key, heads, d_k] and "
            f"v [..., key, heads, d_v], not {q.shape}, {k.shape} and {v.shape}. For a single head, "
            "add its axis with x[..., None, :]."
        )
    batch = jnp.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    dtype = jnp.result_type(q, k, v, float)
    q, k, v = (jnp.broadcast_to(x.astype(dtype), batch + x.shape[-3:]) for x in (q, k, v))
    weights_shape = (*batch, q.shape[-2], q.shape[-3], k.shape[-3])
    if bias is not None:
        bias = jnp.asarray(bias)
        if bias.dtype == bool:
            raise TypeError("`bias` is added to the scores. Booleans go in `mask`.")
        if not broadcasts_to(bias.shape, weights_shape):
            raise ValueError(f"A bias of shape {bias.shape} does not fit weights {weights_shape}.")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if key is None or dropout_rate == 0:
        dropout_rate, key = 0.0, None
    mask = fit_mask(mask, weights_shape)
    return Problem(*without_padding(mask, q, k, v), mask, bias, scale, dropout_rate, key)
