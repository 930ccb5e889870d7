"""Checks a mask against the arrays that it is for, and readies both for a back end."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from attn_jax.ops.masks import Mask, as_mask, fixed_lengths, map_parts, parts
from attn_jax.ops.views import At


def fit_mask(mask: Mask | ArrayLike | None, weights_shape: tuple[int, ...]) -> Mask:
    """`mask` as a `Mask`, once it is known to fit weights of shape `[..., heads, query, key]`."""
    mask, wanted = as_mask(mask), []
    *batch, _, queries, keys = weights_shape
    for part in parts(mask):
        for array in part.arrays:
            if array.ndim not in (2, len(weights_shape)):
                raise ValueError(
                    f"A mask of shape {array.shape} is ambiguous for weights of shape "
                    f"{weights_shape}: give it the axes [query, key], or all of [..., heads, query, "
                    "key]. For one mask per example, pass mask[..., None, :, :]."
                )
        wanted += [(array, weights_shape) for array in part.arrays]
        wanted += [] if part.valid is None else [(part.valid, (*batch, keys))]
        for of_queries, of_keys in (*part.segments, *filter(None, [part.positions])):
            wanted += [(of_queries, (*batch, queries)), (of_keys, (*batch, keys))]
    query_lengths, key_lengths = fixed_lengths(mask)
    lengths_agree = set(query_lengths) <= {queries} and set(key_lengths) <= {keys}
    if not (lengths_agree and all(broadcasts_to(array.shape, shape) for array, shape in wanted)):
        raise ValueError(
            f"A mask or positions of shapes {[array.shape for array, _ in wanted]} does not fit "
            f"weights [..., heads, query, key] of shape {weights_shape}."
        )

    def spread(part: Mask) -> Mask:
        fitted = dataclasses.replace(part, arrays=())
        for array in part.arrays:
            fitted &= _as_condition(array, queries, keys)
        return fitted

    return map_parts(spread, mask)


def _as_condition(array: Array, queries: int, keys: int) -> Mask:
    """What only hides keys, or only queries, need not grow to queries by keys."""
    if array.ndim == 2 or array.shape[-3] == 1:
        shared = array if array.ndim == 2 else array[..., 0, :, :]
        if shared.shape[-2:] == (1, keys):
            return Mask(valid=shared[..., 0, :])
        if shared.shape[-2:] == (queries, 1):
            return Mask(segments=((shared[..., 0].astype(jnp.int32), jnp.ones(keys, jnp.int32)),))
    return Mask(arrays=(jnp.broadcast_to(array, (*array.shape[:-2], queries, keys)),))


def with_positions(mask: Mask, positions: tuple[ArrayLike, ArrayLike]) -> Mask:
    """The mask in which everything, causality and windows too, goes by these positions."""
    if not isinstance(positions, tuple | list) or len(positions) != 2:
        raise TypeError("`positions` is a pair: (query_positions, key_positions).")
    with jax.ensure_compile_time_eval():  # Positions that are known let back ends skip blocks.
        queries, keys = map(jnp.asarray, positions)
        signed = queries.astype(jnp.int32), keys.astype(jnp.int32)
    if not all(jnp.issubdtype(side.dtype, jnp.integer) and side.ndim for side in (queries, keys)):
        raise TypeError("Positions are integers of shape [..., length].")
    if mask.offset is not None:
        raise ValueError("`positions` says where the queries are, so the mask takes no offset.")

    def by_position(part: Mask) -> Mask:
        rules = [_causal] * part.causal
        rules += [] if part.window is None else [functools.partial(_within, part.window)]
        return dataclasses.replace(
            part, causal=False, window=None, predicates=(*part.predicates, *rules)
        )

    return dataclasses.replace(map_parts(by_position, mask), positions=signed)


def _causal(at: At) -> Array:
    return at.key <= at.query


def _within(radius: int, at: At) -> Array:
    return abs(at.query - at.key) <= radius


def without_padding(mask: Mask, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """With zeros for keys that no query sees, and for padded queries: weight 0 times NaN is NaN."""
    if mask.finite:
        return q, k, v
    queries, places, key_heads = q.shape[-3], jnp.arange(k.shape[-3]), k.shape[-2]
    seen = [] if mask.valid is None else [mask.valid[..., None]]
    seen += [key_ids[..., None] != 0 for _, key_ids in mask.segments]
    for array in mask.arrays:
        by_head = jnp.atleast_2d(array.any(axis=-2)).swapaxes(-1, -2)
        groups = min(key_heads, by_head.shape[-1])
        seen += [by_head.reshape(*by_head.shape[:-1], groups, by_head.shape[-1] // groups).any(-1)]
    if mask.offset is not None or queries < len(places):
        first, reach = 0 if mask.offset is None else mask.offset, 0 if mask.causal else mask.window
        seen += [] if reach is None else [places[:, None] < first + queries + reach]
        seen += [] if mask.window is None else [places[:, None] >= first - mask.window]
    for query_ids, _ in mask.segments:
        q = jnp.where(query_ids[..., None, None] != 0, q, 0)
    if seen:
        kept = functools.reduce(operator.and_, seen)[..., None]
        k, v = jnp.where(kept, k, 0), jnp.where(kept, v, 0)
    return q, k, v


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
