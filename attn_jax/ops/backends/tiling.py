"""Which tiles of queries by keys are worth computing, as far as that is known when compiling."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from attn_jax.ops.backends.closures import closed_over
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.device import current_device
from attn_jax.ops.masks import Mask
from attn_jax.ops.views import View, block_view, render, whole_view

BLOCK = 128
"""The side of the smallest tile."""
# A larger tile is faster by the score, which repays this much more area.
_WASTE = 1.2


class Tiling(NamedTuple):
    rows: int
    columns: int
    corners: Int[Array | np.ndarray, "shards tiles 2"]
    """Each tile's first query within its shard, and its first key, which is past the end in a filler."""
    exact: bool
    """No tile can turn out to be empty."""


def band_width(problem: Problem) -> int:
    """How many keys one block of queries can reach."""
    mask = problem.mask
    if mask.window is None:
        return problem.keys
    return min(problem.keys, BLOCK + mask.window * (1 if mask.causal else 2))


def tiles_for(problem: Problem, shards: int = 1, devices: int = 1) -> Tiling:
    """For queries in so many equal shards, and all the work spread over so many devices."""
    queries, keys = problem.queries // shards, problem.keys
    known, exact = _known_part(problem.mask, problem)
    if _is_traced(problem.mask.offset) and band_width(problem) < keys:
        return _moving_band(problem, shards)
    live = best = _live_blocks(known, problem, shards)
    side, heads = BLOCK, max(1, math.prod(problem.leading) * shards // devices)
    area = live.sum() * BLOCK**2
    # What only the running program can skip is skipped best in small tiles.
    largest = max(queries, keys) // (1 if exact else 8)
    while 2 * side <= largest and heads * (2 * side) ** 2 <= current_device().attention_tile:
        live = _halved(live)
        if live.sum() * min(2 * side, queries) * min(2 * side, keys) > _WASTE * area:
            break
        side, best = 2 * side, live
    found = [np.argwhere(each) * side for each in best]
    corners = np.full((shards, max(1, *map(len, found)), 2), (0, keys), np.int32)
    for row, each in zip(corners, found, strict=True):
        row[: len(each)] = each
    exact &= bool((corners[..., 1] < keys).all())
    return Tiling(min(side, queries), min(side, keys), corners, exact)


def _moving_band(problem: Problem, shards: int) -> Tiling:
    """For a window whose offset is traced."""
    mask: Any = problem.mask
    queries = problem.queries // shards
    rows, steps = np.mgrid[:queries:BLOCK, : band_width(problem) : BLOCK].reshape(2, -1)
    first = np.arange(shards)[:, None] * queries + rows + mask.offset - mask.window
    corners = jnp.stack(jnp.broadcast_arrays(rows, jnp.maximum(first, 0) + steps), axis=-1)
    return Tiling(min(BLOCK, queries), BLOCK, corners.astype(jnp.int32), False)


def _halved(live: np.ndarray) -> Any:
    even = np.pad(live, [(0, 0), (0, live.shape[1] % 2), (0, live.shape[2] % 2)])
    return even.reshape(len(live), even.shape[1] // 2, 2, -1, 2).any(axis=(2, 4))


def _live_blocks(
    mask: Mask, problem: Problem, shards: int
) -> Bool[np.ndarray, "shards rows columns"]:
    """The smallest tiles in which a mask without tracers allows anything."""
    queries, keys = problem.queries // shards, problem.keys
    rows, first_key = np.arange(0, queries, BLOCK), np.arange(0, keys, BLOCK)
    shard = np.arange(shards)[:, None] * queries
    first, last = shard + rows, shard + np.minimum(rows + BLOCK, queries) - 1
    last_key = np.minimum(first_key + BLOCK, keys) - 1
    offset = 0 if mask.offset is None else int(mask.offset)
    live = np.ones((*first.shape, len(first_key)), bool)
    if mask.causal or mask.window is not None:
        ahead: Any = 0 if mask.causal else mask.window
        live &= first_key <= last[..., None] + offset + ahead
    if mask.window is not None:
        live &= last_key >= first[..., None] + offset - mask.window
    if live.size > 1 and live.any() and (mask.predicates or mask.either or mask.excluded):
        shape = min(BLOCK, queries), min(BLOCK, keys)
        where = np.nonzero(live)
        corners = np.stack([last[where[:2]] + 1, last_key[where[2]] + 1], axis=-1) - shape
        # Now, and on this host, whatever is being traced and for whichever devices.
        nowhere = jax.sharding.AbstractMesh((), ())
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(nowhere):
            live[where] = allows_any(mask, corners.astype(np.int32), shape, problem.leading)
    return live


def allows_any(
    mask: Mask,
    corners: Any,
    shape: tuple[int, int],
    leading: tuple[int, ...],
    placed: Callable[[View], View] = lambda view: view,
) -> Bool[Array, " tiles"]:
    """For each tile of this shape. `placed` moves a view to its shard."""

    def in_tile(corner: Array) -> Array:
        return render(mask, placed(block_view(mask, corner, shape, leading))).any()

    return jax.lax.map(in_tile, corners)


def _known_part(mask: Mask, problem: Problem) -> tuple[Mask, bool]:
    """A mask without tracers that allows at least as much, and whether it is the same mask.

    Padding, segments and arrays are data, and are left to the running program.
    """
    whole = problem.mask
    moving = _is_traced(whole.offset)
    placed = not moving and not any(map(_is_traced, whole.positions or ()))
    predicates = tuple(p for p in mask.predicates if placed and not _holds_tracers(p, problem))
    either = [[_known_part(part, problem) for part in group] for group in mask.either]
    excluded = [_known_part(part, problem) for part in mask.excluded]
    known = Mask(
        causal=mask.causal and not moving,
        window=None if moving else mask.window,
        offset=None if moving else mask.offset,
        positions=mask.positions if placed else None,
        predicates=predicates,
        either=tuple(tuple(part for part, _ in group) for group in either),
        excluded=tuple(part for part, same in excluded if same),
    )
    same = all(same for group in (*either, excluded) for _, same in group)
    same &= not (moving or mask.valid is not None or mask.segments or mask.arrays)
    return known, same and len(predicates) == len(mask.predicates)


def _holds_tracers(predicate: Any, problem: Problem) -> bool:
    at = whole_view(Mask(), 1, 1, problem.leading).at
    return any(map(_is_traced, closed_over(predicate, at)))


def _is_traced(x: Any) -> bool:
    """An array on several devices counts too: one host may not be able to read it."""
    if isinstance(x, jax.core.Tracer):
        return True
    return isinstance(x, jax.Array) and len(x.sharding.device_set) > 1
