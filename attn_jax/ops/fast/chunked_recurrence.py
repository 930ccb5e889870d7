"""`ops.linear_attention.recurrence` as matrix products, a chunk of tokens at a time.

Within a chunk, a token reads the earlier ones as in attention, and all before the chunk through the
state (Yang et al., 2024). Every exponent is a sum of decays, and so at most 0: nothing overflows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from attn_jax.ops.device import current_device

_FORGOTTEN = -1000.0  # its exponential is 0, as that of -inf is, and it can be subtracted
_INVERSE = "inverse"
_exact = functools.partial(jnp.matmul, precision="highest")

Sums = tuple[Float[Array, "... size #d_k"], Float[Array, "... size #d_k"]]


def chunked_recurrence(
    q: Float[Array, "*batch length heads d_k"],
    k: Float[Array, "*batch length heads d_k"],
    v: Float[Array, "*batch length heads d_v"],
    decay: Float[Array, "*batch length heads #d_k"],
    beta: Float[Array, "*batch length heads 1"] | None,
    state: Float[Array, "*batch heads d_k d_v"],
    *,
    precision: Any,
) -> tuple[Float[Array, "*batch length heads d_v"], Float[Array, "*batch heads d_k d_v"]]:
    length = q.shape[-3]
    size = min(current_device().recurrence_chunk, 1 << (length - 1).bit_length())

    def chunks(x: Array) -> Float[Array, "chunks *batch heads size width"]:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + [(0, -length % size), (0, 0), (0, 0)])
        x = x.reshape(*x.shape[:-3], -1, size, *x.shape[-2:])
        return jnp.moveaxis(x, -4, 0).swapaxes(-3, -2)

    # The gradient keeps a state and an inverse for each chunk. The rest is cheaper to redo than to store.
    step = jax.checkpoint(
        functools.partial(_chunk, times=functools.partial(jnp.matmul, precision=precision)),
        prevent_cse=False,
        policy=jax.checkpoint_policies.save_only_these_names(_INVERSE),
    )
    state, out = jax.lax.scan(step, state, jax.tree.map(chunks, (q, k, v, decay, beta)))
    out = jnp.moveaxis(out.swapaxes(-3, -2), 0, -4)
    return out.reshape(*out.shape[:-4], -1, *out.shape[-2:])[..., :length, :, :], state


def _chunk(
    state: Array, tokens: tuple[Array, ...], *, times: Callable[..., Array]
) -> tuple[Array, Array]:
    q, k, v, decay, beta = tokens
    sums = _running_sums(decay)
    kept = jnp.exp(sums[0] + sums[1])  # of the state before the chunk
    if beta is not None:
        # What a token writes depends on what the earlier ones wrote: a triangular system.
        overlap = beta * jnp.tril(_decayed_products(k, k, sums, times), -1)
        v = times(_inverse(overlap), beta * (v - times(k * kept, state)))
    out = times(q * kept, state) + times(_decayed_products(q, k, sums, times), v)
    until_end = jnp.exp(sum(each[..., -1:, :] - each for each in sums))
    return kept[..., -1, :, None] * state + times((k * until_end).mT, v), out


def _running_sums(decay: Array) -> Sums:
    """Of whole numbers, which add up exactly, and of the rest.

    In one sum, a large decay would round away the small ones after it.
    """
    decay = jnp.maximum(decay, _FORGOTTEN)
    whole = jax.lax.stop_gradient(jnp.round(decay))
    ones = np.tri(decay.shape[-2], dtype=decay.dtype)
    return _exact(ones, whole), _exact(ones, decay - whole)


def _decayed_products(
    a: Array, b: Array, sums: Sums, times: Callable[..., Array]
) -> Float[Array, "... size size"]:
    """Σ a[i] · b[j] · exp(the decays after j, up to i) over the channels, and 0 for j > i."""
    size = a.shape[-2]
    if sums[0].shape[-1] == 1:
        between = sum(each - each.mT for each in sums)
        return times(a, b.mT) * jnp.exp(jnp.where(np.tri(size, dtype=bool), between, -jnp.inf))
    # A decay for each channel must be in the factors. Between the two halves of a block it is the
    # decay up to the middle times that from the middle, and neither of those is over 1.
    found, places = (
        (a * b).sum(axis=-1, keepdims=True) * np.eye(size, dtype=a.dtype),
        np.arange(size),
    )
    for half, across in _halves(size):
        middle, is_later = places // (2 * half) * 2 * half + half - 1, (places & half > 0)[:, None]
        from_middle = sum(each - each[..., middle, :] for each in sums)
        factor = jnp.exp(jnp.where(is_later, from_middle, -from_middle))
        found += jnp.where(across, times(a * factor, (b * factor).mT), 0)
    return found


def _halves(size: int) -> list[tuple[int, Bool[np.ndarray, "size size"]]]:
    """For blocks of 2, 4, 8 and so on: half their size, and the pairs that lie across a block's middle."""
    later, earlier = np.indices((size, size))
    halves = (1 << level for level in range(size.bit_length() - 1))
    return [(half, (later // half ^ earlier // half == 1) & (later > earlier)) for half in halves]


@jax.custom_jvp
def _inverse(lower: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """Of I + `lower`, by ever larger blocks. A TPU is slow at `solve_triangular`, and a CPU can hang."""
    (_, pairs), *larger = _halves(lower.shape[-1])
    inverse = np.eye(lower.shape[-1], dtype=lower.dtype) - jnp.where(pairs, lower, 0)
    for _, across in larger:
        inverse -= _exact(_exact(inverse, jnp.where(across, lower, 0)), inverse)
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = checkpoint_name(_inverse(*primals), _INVERSE)
    return inverse, -_exact(_exact(inverse, tangents[0]), inverse)
