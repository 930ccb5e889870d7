"""Rows that are split along their length: each device's keys go round, and its queries meet them all.

The turns' results are joined by their log-sum-exps, as in ring attention (Liu et al., 2023).
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attn_jax.ops.backends.pallas.shapes import Kind, Sizes
from attn_jax.ops.backends.reference import log_sum_exp, softmax
from attn_jax.ops.layout import SEQUENCE_AXIS


def occupied_by_turn(
    occupied: Bool[np.ndarray, "queries keys"], parts: int, sizes: Sizes, side: int
) -> list[np.ndarray]:
    """All devices run one program, so a block is computed if any of them needs it in that turn."""

    def covering(part: int, length: int) -> list[slice]:
        starts = range(part * length, (part + 1) * length, side)
        return [slice(at // side, -(-min(at + side, starts.stop) // side)) for at in starts]

    def of(queries: int, keys: int) -> np.ndarray:
        rows = np.stack([occupied[each].any(axis=0) for each in covering(queries, sizes.queries)])
        return np.stack([rows[:, each].any(axis=1) for each in covering(keys, sizes.keys)], axis=1)

    return [
        np.logical_or.reduce([of(part, (part - turn) % parts) for part in range(parts)])
        for turn in range(parts)
    ]


def attend(
    body: Any,
    plans: Sequence[Any],
    q: Float[Array, "rows query heads d_k"],
    k: Float[Array, "rows key key_heads d_k"],
    v: Float[Array, "rows key key_heads d_v"],
    operands: Sequence[tuple[Kind, Array]],
) -> tuple[Float[Array, "rows query heads d_v"], Float[Array, "rows heads query"]]:
    """Inside a `shard_map`. Of the operands, a device has its own queries', and all keys'."""
    parts, own, queries, keys = (
        len(plans),
        jax.lax.axis_index(SEQUENCE_AXIS),
        q.shape[1],
        k.shape[1],
    )

    def of_part(kind: Kind, values: Array, part: Array) -> Array:
        if kind is Kind.DISTANCES:
            first = own * queries + (parts - 1 - part) * keys
            return jax.lax.dynamic_slice_in_dim(values, first, queries + keys - 1, axis=2)
        return (
            jax.lax.dynamic_slice_in_dim(values, part * keys, keys, axis=3)
            if values.shape[3] > 1
            else values
        )

    found = []
    for turn, plan in enumerate(plans):
        if plan is not None:
            moves = [(part, (part + turn) % parts) for part in range(parts)]
            theirs = jax.lax.ppermute((k, v), SEQUENCE_AXIS, moves) if turn else (k, v)
            values = (of_part(*each, (own - turn) % parts) for each in operands)
            found.append(body.attend(plan, q, *theirs, *values))
    outs, log_sums = (jnp.stack(each, axis=-1) for each in zip(*found, strict=True))
    out = (outs * softmax(log_sums).swapaxes(1, 2)[:, :, :, None]).sum(axis=-1)
    return out.astype(outs.dtype), log_sum_exp(log_sums)
