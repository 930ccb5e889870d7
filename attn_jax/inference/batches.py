"""Examples into batches of a few shapes, and results back into the examples' order."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax.sharding import Mesh

from attn_jax.data import Packing, Rows, Sequences
from attn_jax.ops.device import device_of
from attn_jax.parallel.mesh import whole_rows


def per_example(
    sides: Sequence[Sequences], compute: Callable[[Rows], np.ndarray], mesh: Mesh
) -> np.ndarray:
    """Packs the examples, and unpacks `compute`'s `[row, place, ...]` into their order."""
    longest = max(int(side.lengths.max()) for side in sides)
    length = max(64 if len(sides[0]) > 4 else 16, bucket(longest))
    packing = Packing([side.lengths for side in sides], length, most=places_in(length))
    results = None
    for rows in batches(packing, mesh):
        computed = compute(rows)[rows.rows, rows.places]
        if results is None:
            results = np.zeros((len(sides[0]), *computed.shape[1:]), computed.dtype)
        results[rows.examples] = computed
    assert results is not None
    return results


def batches(packing: Packing, mesh: Mesh, *, tokens: int | None = None) -> Iterator[Rows]:
    """One epoch, in batches of one shape, with about so many `tokens` a device."""
    rows = (tokens or device_of(mesh).inference_tokens) // packing.row_length
    count = min(max(1, rows) * whole_rows(1, mesh), bucket(len(packing)))
    for start in range(0, len(packing), count):
        yield packing.rows(np.arange(start, min(start + count, len(packing))))._replace(
            height=count
        )


def warn_of_cut(line: int, tokens: int, limit: int) -> None:
    warnings.warn(
        f"line {line} has {tokens:,} tokens, and this model's limit is {limit:,}: the rest is "
        "left out. Split the line, or translate with --split-sentences.",
        stacklevel=4,
    )


def bucket(size: int) -> int:
    """The next power of two, so that few shapes are compiled."""
    return 1 << max(0, size - 1).bit_length()


def places_in(row_length: int) -> int:
    """The most examples that a row of this length may hold, where each needs a result of its own."""
    return max(1, row_length // 4)
