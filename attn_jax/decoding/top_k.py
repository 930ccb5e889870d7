"""`jax.lax.top_k` for a few winners among a whole vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK = 64


def top_k(
    x: Float[Array, "*batch n"], k: int
) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """The k largest lie in the k blocks with the largest maxima, so only those are sorted."""
    *batch, size = x.shape
    if size <= 4 * k * _BLOCK:
        return _sorted_top(x, k)
    rows = jnp.pad(x.reshape(-1, size), [(0, 0), (0, -size % _BLOCK)], constant_values=-jnp.inf)
    blocks = rows.reshape(rows.shape[0], -1, _BLOCK)
    _, chosen = _sorted_top(blocks.max(axis=-1), k)
    finalists = jnp.take_along_axis(blocks, chosen[..., None], axis=1)
    values, places = _sorted_top(finalists.reshape(rows.shape[0], -1), k)
    indices = jnp.take_along_axis(chosen, places // _BLOCK, axis=1) * _BLOCK + places % _BLOCK
    return values.reshape(*batch, k), jnp.minimum(indices, size - 1).reshape(*batch, k)


def _sorted_top(x: Array, k: int) -> tuple[Array, Array]:
    # XLA's partial sort on the CPU takes matrices only; other ranks get a full sort.
    values, indices = jax.lax.top_k(x.reshape(-1, x.shape[-1]), k)
    return values.reshape(*x.shape[:-1], k), indices.reshape(*x.shape[:-1], k)
