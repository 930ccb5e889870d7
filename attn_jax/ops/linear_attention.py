"""Attention without a softmax, which is a recurrence whose state is a matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from attn_jax.ops.fast.chunked_recurrence import chunked_recurrence
from attn_jax.ops.fast.products import einsum, precision


def linear_attention(
    q: Float[Array, "*batch length heads d_k"],
    k: Float[Array, "*batch length key_heads d_k"],
    v: Float[Array, "*batch length key_heads d_v"],
    decay: Float[ArrayLike, "..."] | None = None,
    beta: Float[ArrayLike, "*batch length heads"] | None = None,
    segments: Int[ArrayLike, "*batch length"] | None = None,
    scale: float | None = None,
    state: Float[Array, "*batch heads d_k d_v"] | None = None,
    return_state: bool = False,
) -> Any:
    """Causal attention in time and memory that are linear in the length. For each token in turn:

        S = exp(decay) · S,  or 0 where a new segment starts
        S = S + kᵀ v,        or with `beta` the delta rule: S = S + beta · kᵀ (v - k S)
        output = scale · q S

    Padding gives zeros and leaves S as it is, even if it holds NaN.

    Args:
        decay: The log of the share of S that is kept, so 0 or less. It is `[..., length, heads]`, or
            has a last axis of d_k for a decay of each channel.
        beta: How much of a key's old value is replaced. The rule is stable if beta · |k|² is at most 2.
        segments: Which of its row's texts each token belongs to; 0 is padding.
        scale: Replaces 1 / √d_k.
        state: S before the first token, which belongs to the row's first text. It is 0 if unset.
        return_state: Also return S after the last token, in float32.

    Returns:
        The output `[..., length, heads, d_v]`; with `return_state`, that and `[..., heads, d_k, d_v]`.

    >>> ones = jnp.ones((4, 1, 1))
    >>> linear_attention(ones, ones, ones, segments=jnp.array([1, 1, 2, 0])).ravel().tolist()
    [1.0, 2.0, 1.0, 0.0]
    """
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    *_, heads, d_k = shape = _shape(q, k, v)
    dtype = jnp.result_type(q, k, v, float)
    wide, exact = jnp.promote_types(dtype, jnp.float32), precision(jnp.zeros((), dtype))
    q, k, v = (
        jnp.broadcast_to(_for_each_head(x, heads), (*shape[:-1], x.shape[-1])).astype(wide)
        for x in (q, k, v)
    )
    by_channel = jnp.ndim(0 if decay is None else decay) == len(shape)
    decay = _fitted(
        "decay", 0 if decay is None else decay, shape[: None if by_channel else -1], wide
    )
    decay = decay if by_channel else decay[..., None]
    beta = None if beta is None else _fitted("beta", beta, shape[:-1], wide)[..., None]
    if segments is not None:
        if not jnp.issubdtype((segments := jnp.asarray(segments)).dtype, jnp.integer):
            raise TypeError("Segment ids are integers of shape [..., length], with 0 for padding.")
        segments = _fitted("segments", segments, shape[:-2], segments.dtype)
        real = (segments != 0)[..., None, None]
        q, k, v, decay, beta = jax.tree.map(lambda x: jnp.where(real, x, 0), (q, k, v, decay, beta))
        decay = jnp.where(_restarts(segments)[..., None, None], -jnp.inf, decay)

    # Made from the inputs, so that on a mesh it is split as they are.
    first = jnp.zeros_like((k[..., :1, :, :, None] * v[..., :1, :, None, :]).sum(axis=-4))
    if state is not None:
        first += _fitted("state", state, first.shape, wide)
    q *= d_k**-0.5 if scale is None else scale
    if shape[-3] <= 1:
        out, last = recurrence(q, k, v, decay, beta, first)
    else:
        out, last = chunked_recurrence(q, k, v, decay, beta, first, precision=exact)
    return (out.astype(dtype), last) if return_state else out.astype(dtype)


def recurrence(
    q: Float[Array, "*batch length heads d_k"],
    k: Float[Array, "*batch length heads d_k"],
    v: Float[Array, "*batch length heads d_v"],
    decay: Float[Array, "*batch length heads #d_k"],
    beta: Float[Array, "*batch length heads 1"] | None,
    state: Float[Array, "*batch heads d_k d_v"],
) -> tuple[Float[Array, "*batch length heads d_v"], Float[Array, "*batch heads d_k d_v"]]:
    """The three equations, a token at a time. A text starts with a decay of -inf."""

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, decay, beta = token
        state = jnp.exp(decay)[..., None] * state
        if beta is not None:
            v = beta * (v - einsum("...k,...kv->...v", k, state))
        state = state + k[..., :, None] * v[..., None, :]
        return state, einsum("...k,...kv->...v", q, state)

    tokens = jax.tree.map(lambda x: jnp.moveaxis(x, -3, 0), (q, k, v, decay, beta))
    state, out = jax.lax.scan(step, state, tokens)
    return jnp.moveaxis(out, 0, -3), state


def _restarts(segments: Array) -> Array:
    """Where a real token has another id than the real token before it."""
    places = jnp.where(segments != 0, jnp.arange(1, segments.shape[-1] + 1), 0)
    latest = jax.lax.cummax(places, axis=places.ndim - 1)
    ahead = [(0, 0)] * (segments.ndim - 1) + [(1, 0)]
    before = jnp.take_along_axis(
        jnp.pad(segments, ahead), jnp.pad(latest, ahead)[..., :-1], axis=-1
    )
    return (segments != 0) & (before != 0) & (segments != before)


def _shape(q: Array, k: Array, v: Array) -> tuple[int, ...]:
    """That of the queries, with all batch axes."""
    fits = min(q.ndim, k.ndim, v.ndim) >= 3 and k.shape[-3:-1] == v.shape[-3:-1]
    if not fits or q.shape[-3::2] != k.shape[-3::2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            "Linear attention takes q [..., length, heads, d_k], k [..., length, key_heads, d_k] and "
            f"v [..., length, key_heads, d_v], where key_heads divides heads, not {q.shape}, "
            f"{k.shape} and {v.shape}. For a single head, add its axis with x[..., None, :]."
        )
    return (*jnp.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3]), *q.shape[-3:])


def _for_each_head(x: Array, heads: int) -> Array:
    return x if x.shape[-2] == heads else jnp.repeat(x, heads // x.shape[-2], axis=-2)


def _fitted(name: str, array: ArrayLike, shape: tuple[int, ...], dtype: Any) -> Array:
    """It may be one number, or have axes of size 1. With too few axes it could be misread."""
    array = jnp.asarray(array, dtype)
    fits = array.ndim == len(shape) or array.ndim <= {"segments": 1}.get(name, 0)
    if not fits or any(
        n not in (1, m) for n, m in zip(array.shape[::-1], shape[::-1], strict=False)
    ):
        also = ", or a last axis of d_k beside those of beta" * (name == "decay")
        raise ValueError(
            f"Linear attention needs `{name}` of shape {shape}{also}, not {array.shape}. An axis may "
            "have size 1."
        )
    return jnp.broadcast_to(array, shape)
