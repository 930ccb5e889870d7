"""How the kernel's arrays are laid out and cut into blocks.

Every array is `[#batch, #heads, height, width]`, and a tile of scores is `[key, query]`. So lengths
fill the 128 lanes even with heads of 64, and a softmax's maximum and sum are rows, not columns.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from attn_jax.ops.backends.pallas.shapes import Kind, round_up

LANES, SUBLANES = 128, 8


class Layout(NamedTuple):
    kind: Kind
    dtype: Any
    rows: int
    heads: int
    height: int = 1


class Tiling(NamedTuple):
    """One device's scores, and how many of them a step of the grid takes."""

    rows: int
    heads: int
    queries: int
    keys: int
    block_rows: int
    block_heads: int
    block_queries: int
    block_keys: int
    holds_all_queries: bool
    """Whether the gradient of all queries fits on the chip, which spares a second backward pass."""

    @property
    def tile(self) -> tuple[int, int]:
        return self.block_keys, self.block_queries

    @property
    def padded_queries(self) -> int:
        return round_up(self.queries, self.block_queries)

    @property
    def padded_keys(self) -> int:
        return round_up(self.keys, self.block_keys)

    @property
    def unrolls_heads(self) -> bool:
        """A small tile alone leaves the matrix unit waiting for the vector unit."""
        return math.prod(self.tile) <= 256 * 256

    def shape(self, layout: Layout) -> tuple[int, ...]:
        tail = self._tail(layout, self.padded_queries, self.padded_keys)
        return (layout.rows, layout.heads, *tail)

    def block(self, layout: Layout) -> tuple[int, ...]:
        rows = max(1, self.block_rows * layout.rows // self.rows)
        heads = max(1, self.block_heads * layout.heads // self.heads)
        return (rows, heads, *self._tail(layout, self.block_queries, self.block_keys))

    def block_bytes(self, layout: Layout) -> int:
        """In fast memory, which holds whole registers."""
        rows, heads, height, width = self.block(layout)
        height_bytes = round_up(height * np.dtype(layout.dtype).itemsize, 4 * SUBLANES)
        return rows * heads * height_bytes * round_up(width, LANES)

    def _tail(self, layout: Layout, queries: int, keys: int) -> tuple[int, int]:
        return {
            Kind.QUERIES: (layout.height, queries),
            Kind.ALL_QUERIES: (layout.height, self.padded_queries),
            Kind.KEYS: (layout.height, keys),
            Kind.COLUMN: (keys, 1),
            Kind.PAIRS: (keys, queries),
            Kind.DISTANCES: (SUBLANES, self.padded_queries + self.padded_keys),
            Kind.TABLE: (layout.height, LANES),
        }[layout.kind]
