"""Scaled dot-product attention (section 3.2.1 of the paper)."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax.ops import backends
from attn_jax.ops.backends import reference
from attn_jax.ops.backends.fitting import broadcasts_to, fit_mask, with_positions, without_padding
from attn_jax.ops.backends.problem import Problem, Score
from attn_jax.ops.masks import Mask, as_mask

Positions = tuple[Int[ArrayLike, "*batch query"], Int[ArrayLike, "*batch key"]]


def attention(
    q: Float[Array, "*batch query heads d_k"],
    k: Float[Array, "*batch key key_heads d_k"],
    v: Float[Array, "*batch key key_heads d_v"],
    mask: Mask | ArrayLike | None = None,
    *,
    bias: Float[Array, "... query key"] | None = None,
    scale: float | None = None,
    score: Score | None = None,
    positions: Positions | None = None,
    backend: str = "auto",
    dropout_rate: float = 0.0,
    key: PRNGKeyArray | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention(Q, K, V) = softmax(Q Kᵀ / √d_k) V. A query with no key to see gets zeros.

    K and V may have fewer heads than Q: query head h then uses key head `h // (heads / key_heads)`.
    Padding has no effect on the output or its gradients, even if it holds NaN.
    Inputs that are sharded by length stay so. On a mesh with Explicit axes, an array that `score` or a
    predicate indexes must be replicated.

    Args:
        mask: A `Mask`, or booleans of shape `[query, key]` or `[..., heads, query, key]` in which
            True means attend.
        bias: Added to the scaled scores; broadcasts against `[..., heads, query, key]`.
        scale: Replaces 1 / √d_k.
        score: `score(scores, at)` changes the scaled and biased scores, in float32, element by
            element. `at` is an `At`. Gradients reach the arrays that it closes over.
        positions: Of the queries and of the keys, for the score function and the mask. Without
            them a position is the index, plus the mask's offset for a query.
        backend: "auto", "reference", "blockwise", "splash" (TPU), "cudnn" (GPU) or "pallas" (both).
        dropout_rate: Dropout on the weights, applied when a random `key` is given.
        return_lse: Also return the log of each softmax's sum, which is -inf without any key.

    Returns:
        The output `[..., query, heads, d_v]`; with `return_lse`, that and `[..., heads, query]`.

    >>> q, k, v = jnp.ones((5, 8, 64)), jnp.ones((9, 2, 64)), jnp.ones((9, 2, 32))
    >>> attention(q, k, v, score=lambda s, at: s - abs(at.query - at.key)).shape
    (5, 8, 32)
    """
    problem = _problem(q, k, v, mask, bias, scale, score, positions)
    dropping = (
        {} if key is None or dropout_rate == 0 else {"dropout_rate": dropout_rate, "key": key}
    )
    out, lse = backends.attend(problem.replace(wants_lse=return_lse, **dropping), backend)
    return (out, lse) if return_lse else out


def attention_weights(
    q: Float[Array, "*batch query heads d_k"],
    k: Float[Array, "*batch key key_heads d_k"],
    mask: Mask | ArrayLike | None = None,
    *,
    bias: Float[Array, "... query key"] | None = None,
    scale: float | None = None,
    score: Score | None = None,
    positions: Positions | None = None,
) -> Float[Array, "*batch heads query key"]:
    """softmax(Q Kᵀ / √d_k), in float32. A masked key has weight exactly 0.

    The arguments are those of `attention`. Returns the weights `[..., heads, query, key]`.

    >>> x = jnp.ones((2, 1, 4))
    >>> attention_weights(x, x, jnp.array([[True, False], [True, True]])).tolist()
    [[[1.0, 0.0], [0.5, 0.5]]]
    """
    return reference.softmax(
        reference.scores(_problem(q, k, k, mask, bias, scale, score, positions))
    )


def _problem(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | ArrayLike | None,
    bias: Array | None,
    scale: float | None,
    score: Score | None,
    positions: Positions | None,
) -> Problem:
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    ranked = min(q.ndim, k.ndim, v.ndim) >= 3
    fits = ranked and q.shape[-1] == k.shape[-1] and k.shape[-3:-1] == v.shape[-3:-1]
    if not fits or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            "Attention takes q [..., query, heads, d_k], k [..., key, key_heads, d_k] and "
            f"v [..., key, key_heads, d_v], where key_heads divides heads, not {q.shape}, {k.shape} "
            f"and {v.shape}. For a single head, add its axis with x[..., None, :]."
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
    mask = as_mask(mask) if positions is None else with_positions(as_mask(mask), positions)
    mask = fit_mask(mask, weights_shape)
    return Problem(*without_padding(mask, q, k, v), mask, bias, scale, score)
