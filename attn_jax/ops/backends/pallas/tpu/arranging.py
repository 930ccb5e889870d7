"""Lays the operands out as the TPU kernel reads them."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from attn_jax.ops.backends.pallas.pairwise import On
from attn_jax.ops.backends.pallas.recipe import Operand
from attn_jax.ops.backends.pallas.shapes import Kind
from attn_jax.ops.backends.pallas.tpu.layouts import SUBLANES, Layout, Tiling


def layout_of(operand: Operand, rows: int, heads: int) -> Layout:
    dtype: Any = jnp.float32 if operand.is_float else jnp.int32
    if operand.kind is Kind.PAIRS and operand.variable.aval.dtype == jnp.bfloat16:
        dtype = jnp.bfloat16
    return Layout(
        operand.kind,
        dtype,
        rows if On.BATCH in operand.depends else 1,
        heads if On.HEAD in operand.depends else 1,
        math.prod(operand.extents),
    )


def laid_out(values: Array, layout: Layout, tiling: Tiling) -> Array:
    """From `values_of`, or from `[batch, heads, length, size]`, to what the kernel reads."""
    values, (height, width) = values.astype(layout.dtype), tiling.shape(layout)[2:]
    if layout.kind is Kind.TABLE:
        return jnp.broadcast_to(values, (*values.shape[:2], height, width))
    if layout.kind is Kind.DISTANCES:
        before = tiling.padded_keys - tiling.keys + SUBLANES
        after = tiling.padded_queries - tiling.queries
        line = jnp.pad(values[..., 0], ((0, 0), (0, 0), (before, after)))
        return jnp.stack([line[..., at : at + width] for at in reversed(range(SUBLANES))], axis=2)
    if layout.kind is Kind.QUERIES:  # Mosaic does not broadcast along both axes of a tile
        values = jnp.broadcast_to(values, (*values.shape[:2], tiling.queries, values.shape[3]))
    missing = (0, height - values.shape[3]), (0, width - values.shape[2])
    return jnp.pad(values.swapaxes(2, 3), ((0, 0), (0, 0), *missing))
