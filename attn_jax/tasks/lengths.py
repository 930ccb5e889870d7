"""Rows that fit the data: they grow up to the model's limit, past which `data.too_long` decides."""

import dataclasses

import numpy as np
from jaxtyping import Int

from attn_jax import notices
from attn_jax.config import Config, DataConfig
from attn_jax.data.batching.packing import Packing
from attn_jax.errors import UserError

_LONGEST_ROW = 2**15 - 128  # `data.row_length` is below 2**15


def rows_grow(data: DataConfig) -> bool:
    """Else they stay at `data.row_length`, and longer examples are cut or left out."""
    return data.too_long is None and data.edition > 1


def row_limit(config: Config) -> int:
    most = min(config.model.max_length, _LONGEST_ROW)
    return most - most % config.mesh.sequence


def grown(
    data: DataConfig, config: Config, needed: int, key: str = "row_length", most: int = _LONGEST_ROW
) -> DataConfig:
    """`data` with rows of `needed` tokens, or else of the limit.

    They grow by doubling, so that they divide a batch, a mesh and a kernel's blocks as they did.
    """
    before = length = getattr(data, key)
    while length < needed:
        length *= 2
    if (length := min(length, most, row_limit(config))) <= before:
        return data
    notices.say(f"data.{key} grows from {before} to {length}, to hold the longest example.")
    return dataclasses.replace(data, **{key: length})  # type: ignore[arg-type]


def check_within(lengths: Int[np.ndarray, " examples"], limit: int, source: str, noun: str) -> None:
    """Refuses examples that no row can hold."""
    if len(over := np.flatnonzero(lengths > limit)):
        raise UserError(
            f"{source} has {len(over):,} {noun} over this model's limit of {limit:,} tokens; the "
            f"first is number {over[0] + 1:,}, with {lengths[over[0]]:,}. Set data.too_long=cut to "
            "keep the start of each, or data.too_long=skip to train without them. Either applies at "
            f"data.row_length, so data.row_length={limit} keeps the most."
        )


def report_packing(packing: Packing, source: str, total: int, noun: str, limit: str = "") -> None:
    """Says what training will see, and refuses if that is nothing."""
    used = total - packing.empty - packing.too_long
    reasons = {
        "with an empty side": packing.empty,
        f"longer than {limit or f'data.row_length={packing.row_length}'}": packing.too_long,
    }
    left_out = " and ".join(f"{count:,} {why}" for why, count in reasons.items() if count)
    cure = " data.too_long=cut keeps the start of those." * (10 * packing.too_long > total)
    if not used:
        raise UserError(
            f"{source} leaves nothing to train on: it has {left_out or 'no text'}.{cure}"
        )
    notices.say(
        f"{source}: {used:,} {noun} in {len(packing):,} rows, {packing.fullness:.1%} full."
        + (f" Left out: {left_out}.{cure}" if left_out else "")
    )
