"""Which blocks of scores each block of threads visits, in order."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from attn_jax.ops.backends.pallas.gpu.arranging import BLOCK, Plan


class Walks(NamedTuple):
    steps: Int[Array, "#rows walks longest"]
    """Each step's block, along the axis that its walk crosses."""
    counts: Int[Array, "#rows walks"]


def live_blocks(
    plan: Plan, *segments: Int[Array, "rows 1 #query #key"]
) -> Bool[Array, "rows query_blocks key_blocks"] | None:
    """In packed rows, those whose queries and keys may share a text. Only the running program knows."""
    if not segments or plan.occupied.size == 1:
        return None

    def span(ids: Array) -> tuple[Array, Array]:
        ids, limits = ids.reshape(len(ids), -1).astype(jnp.int32), jnp.iinfo(jnp.int32)
        blocks = jnp.pad(ids, [(0, 0), (0, -ids.shape[1] % BLOCK)]).reshape(len(ids), -1, BLOCK)
        real = blocks != 0
        return blocks.min(-1, where=real, initial=limits.max), blocks.max(
            -1, where=real, initial=limits.min
        )

    (least, most), (first, last) = map(span, segments)
    return plan.occupied & (least[..., None] <= last[:, None]) & (most[..., None] >= first[:, None])


def across(plan: Plan, live: Array | None, *, keys: bool) -> Walks:
    """One for each block of queries, over its keys; or else the other way round."""
    possible = plan.occupied if keys else plan.occupied.T
    if live is None:
        return _of(possible[None], possible, np)
    return _of(live if keys else live.mT, possible, jnp)


def along_diagonals(plan: Plan) -> Walks:
    """Over the blocks of queries. Diagonal t has those that lie t + 1 - `key_blocks` after their keys."""
    queries, keys = plan.occupied.shape
    query, key = np.nonzero(plan.occupied)
    possible = np.zeros((queries + keys - 1, queries), bool)
    possible[query - key + keys - 1, query] = True
    return _of(possible[None], possible, np)


def one_block_each(plan: Plan) -> Walks:
    """Row by row of the blocks. A walk's only step is its block of queries, unless that block is empty."""
    steps = np.indices(plan.occupied.shape)[0].reshape(1, -1, 1)
    return Walks(
        jnp.asarray(steps, jnp.int32), jnp.asarray(plan.occupied.reshape(1, -1), jnp.int32)
    )


def _of(live: Any, possible: np.ndarray, library: Any) -> Walks:
    longest = max(1, possible.sum(axis=1).max())
    steps = library.argsort(~live, axis=-1, stable=True)[..., :longest]
    return Walks(jnp.asarray(steps, jnp.int32), jnp.asarray(live.sum(axis=-1), jnp.int32))
