"""`top_k` and `logsumexp` over a whole vocabulary.

XLA reduces a row one number at a time on a CPU. So the row is cut into strips, which are first laid
on top of each other with vector instructions.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_STRIPS, _LANES = 16, 16


def top_k(
    x: Float[Array, "*batch n"], k: int
) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """The k largest lie in the k columns with the largest maxima. Equals come in any order."""
    *batch, size = x.shape
    if size <= k * _STRIPS * _LANES:
        return _sorted_top(x, k)
    strips, starts, fresh_from = _strips(x)
    _, columns = _sorted_top(functools.reduce(jnp.maximum, strips), k)
    indices = columns[..., None, :] + starts[:, None]
    indices, fresh = (a.reshape(*batch, -1) for a in (indices, indices >= fresh_from[:, None]))
    finalists = jnp.where(fresh, jnp.take_along_axis(x, indices, axis=-1), -jnp.inf)
    values, places = _sorted_top(finalists, k)
    return values, jnp.take_along_axis(indices, places, axis=-1)


def logsumexp(x: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
    if x.shape[-1] <= _STRIPS * _LANES:
        return jax.nn.logsumexp(x, axis=-1)
    strips, *_ = _strips(x)
    lowest = jnp.finfo(x.dtype).min
    largest = functools.reduce(jnp.maximum, strips).max(axis=-1, initial=lowest)
    total = functools.reduce(jnp.add, [jnp.exp(strip - largest[..., None]) for strip in strips])
    return largest + jnp.log(total.sum(axis=-1))


def _strips(x: Array) -> tuple[list[Array], np.ndarray, np.ndarray]:
    """With where each starts, and where the one before ends.

    Padding is slow, so the last strip starts early, and has -inf where it overlaps.
    """
    size = x.shape[-1]
    width = -(-size // (_STRIPS * _LANES)) * _LANES
    fresh_from = np.arange(0, size, width, dtype=np.int32)
    starts = np.minimum(fresh_from, size - width)
    *whole, last = (x[..., start : start + width] for start in starts)
    last = jnp.where(np.arange(size - width, size) >= fresh_from[-1], last, -jnp.inf)
    return [*whole, last], starts, fresh_from


def _sorted_top(x: Array, k: int) -> tuple[Array, Array]:
    # XLA's partial sort on the CPU takes matrices only; other ranks get a full sort.
    values, indices = jax.lax.top_k(x.reshape(-1, x.shape[-1]), k)
    return values.reshape(*x.shape[:-1], k), indices.reshape(*x.shape[:-1], k)
