"""Examples into batches of a few shapes, and results back into the examples' order."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from attn_jax.data.batching.packing import Packing, Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.errors import UserError
from attn_jax.ops.device import device_of
from attn_jax.parallel.mesh import whole_rows

_SHORT_ROW = 64
_AHEAD = 2  # batches


class NotANumber(UserError):
    """A model's result is NaN."""


def without_nan(results: Any) -> Any:
    """The same results. From NaN, an argmax would make an answer that looks like any other."""
    if (results != results).any():
        raise NotANumber(
            "The model's result is NaN: its weights are damaged, or its training diverged. Load an "
            "earlier checkpoint, or train it again with a lower optimizer.learning_rate."
        )
    return results


def per_example(
    sides: Sequence[Sequences], compute: Callable[[Rows], ArrayLike], mesh: Mesh
) -> np.ndarray:
    """Packs the examples, and unpacks `compute`'s `[row, place, ...]` into their order."""
    results = None
    for rows, whole in computed_ahead(sides, compute, mesh):
        computed = without_nan(whole[rows.rows, rows.places])
        if results is None:
            results = np.zeros((len(sides[0]), *computed.shape[1:]), computed.dtype)
        results[rows.examples] = computed
    assert results is not None
    return results


def computed_ahead(
    sides: Sequence[Sequences], compute: Callable[[Rows], ArrayLike], mesh: Mesh
) -> Iterator[tuple[Rows, np.ndarray]]:
    """Each batch with its result. The next is started before that is fetched, so no device waits."""
    started = collections.deque[tuple[Rows, ArrayLike]]()
    for rows in _packed(sides, mesh):
        started.append((rows, compute(rows)))
        if len(started) > _AHEAD:
            rows, result = started.popleft()
            yield rows, np.asarray(result)
    yield from ((rows, np.asarray(result)) for rows, result in started)


def _packed(sides: Sequence[Sequences], mesh: Mesh) -> Iterator[Rows]:
    """Each example once. Attention costs more in longer rows, so many short examples get their own."""
    lengths = [side.lengths for side in sides]
    longer = np.maximum.reduce(lengths)
    short, device = longer <= _SHORT_ROW, device_of(mesh)
    # With fewer, the second compilation would cost more than it saves.
    apart = not short.all() and longer[short].sum() >= 16 * device.inference_tokens
    # An encoder alone is fastest while a core's activations stay in its cache.
    cached = device.cache_tokens if len(sides) == 1 else None
    tokens = cached and cached * (4 if mesh.size == 1 else 2)
    for chosen in (short, ~short) if apart else (longer >= 0,):
        length = max(_SHORT_ROW if len(longer) > 4 else 16, bucket(int(longer[chosen].max())))
        own = [side * chosen for side in lengths]
        yield from batches(Packing(own, length, most=places_in(length)), mesh, tokens=tokens)


def batches(packing: Packing, mesh: Mesh, *, tokens: int | None = None) -> Iterator[Rows]:
    """One epoch, in batches of one shape, with about so many `tokens` a device."""
    rows = (tokens or device_of(mesh).inference_tokens) // packing.row_length
    count = min(max(1, rows) * whole_rows(1, mesh), bucket(len(packing)))
    for start in range(0, len(packing), count):
        yield packing.rows(np.arange(start, min(start + count, len(packing))))._replace(
            height=count
        )


def bucket(size: int) -> int:
    """The next power of two, so that few shapes are compiled."""
    return 1 << max(0, size - 1).bit_length()


def places_in(row_length: int) -> int:
    """The most examples that a row of this length may hold, where each needs a result of its own."""
    return max(1, row_length // 4)
