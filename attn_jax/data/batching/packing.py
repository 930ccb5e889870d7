"""Packs examples into rows of one fixed length, so that a step compiles once and wastes little.

The plan says which lengths share a row, and is made once from the lengths alone. Each epoch deals
the examples out afresh among the places of their length, and shuffles the rows. So an epoch always
has the same number of rows, and row n of a run follows from the seed with no state to save.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from attn_jax.data.batching.sequences import Sequences

_DISTINCT_LENGTHS = 255  # a side; longer examples are planned in coarser units


class Rows(NamedTuple):
    """Which examples are where in a batch: an entry for each example, row by row."""

    height: int
    length: int
    examples: Int[np.ndarray, " n"]
    rows: Int[np.ndarray, " n"]
    places: Int[np.ndarray, " n"]
    """An example's place in its row, from 0."""

    def fill(self, sequences: Sequences) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, segments and positions, each `[rows, length]`, of one side of the examples."""
        starts = sequences.offsets[self.examples]
        lengths = sequences.offsets[self.examples + 1] - starts
        before = lengths.cumsum() - lengths
        columns = before - before[np.arange(len(before)) - self.places]
        within = np.arange(lengths.sum()) - np.repeat(before, lengths)
        slots = np.repeat(self.rows * self.length + columns, lengths) + within
        ids, segments, positions = filled = np.zeros((3, self.height * self.length), np.int32)
        ids[slots] = sequences.ids[np.repeat(starts, lengths) + within]
        segments[slots] = np.repeat(self.places + 1, lengths)
        positions[slots] = within
        ids, segments, positions = filled.reshape(3, self.height, self.length)
        return ids, segments, positions

    def table(self, values: ArrayLike, places: int) -> Int[np.ndarray, "rows places"]:
        """One whole number for each entry, at its row and place; 0 elsewhere."""
        table = np.zeros((self.height, places), np.int32)
        table[self.rows, self.places] = values
        return table


class Packing:
    """The rows of a data set, epoch after epoch.

    Args:
        lengths: Of every example: one array, or one for each of two sides. An example with a side
            that is empty or longer than a row is left out, and counted in `empty` or `too_long`.
        most: A limit on the examples in a row.

    >>> packing = Packing([np.array([3, 5, 2, 6, 9])], 8)
    >>> len(packing), packing.too_long, sorted(packing.rows(np.arange(2)).examples.tolist())
    (2, 1, [0, 1, 2, 3])
    """

    def __init__(
        self,
        lengths: Sequence[np.ndarray],
        row_length: int,
        *,
        seed: int = 0,
        most: int | None = None,
    ) -> None:
        first, second = lengths if len(lengths) == 2 else (lengths[0], lengths[0])
        empty, longer = np.minimum(first, second) == 0, np.maximum(first, second)
        self.row_length, self.seed = row_length, seed
        self.empty, self.too_long = int(empty.sum()), int((~empty & (longer > row_length)).sum())
        self._examples = np.flatnonzero(~empty & (longer <= row_length))
        first, second = first[self._examples], second[self._examples]

        unit = -(-int(longer[self._examples].max(initial=1)) // _DISTINCT_LENGTHS)
        room = row_length // unit
        # Rounding up may pass the row's own length, rounded down: such an example has it alone.
        units = [np.minimum(-(-side // unit), room) for side in (first, second)]
        self._kinds = (units[0] * 256 + units[1]).astype(np.uint16)
        counts = np.bincount(self._kinds, minlength=256 * 256)
        patterns = list(_patterns(counts, room, most or row_length))
        kinds = [np.tile(np.array(pattern, np.uint16), repeats) for pattern, repeats in patterns]
        sizes = np.repeat(
            [0, *(len(p) for p, _ in patterns)], [1, *(times for _, times in patterns)]
        )
        self._row_starts = sizes.cumsum()
        self._places_by_kind = np.concatenate([self._kinds[:0], *kinds]).argsort(kind="stable")
        self._epoch = functools.lru_cache(maxsize=2)(self._deal)
        self.fullness = float(first.sum() + second.sum()) / max(1, 2 * len(self) * row_length)

    @property
    def examples(self) -> int:
        """How many are in the rows."""
        return len(self._examples)

    def __len__(self) -> int:
        """Rows in an epoch."""
        return len(self._row_starts) - 1

    def rows(self, numbers: Int[np.ndarray, " rows"]) -> Rows:
        """The rows with these rising numbers, which count on from one epoch into the next."""
        epochs, within = np.divmod(numbers, len(self))
        parts = [np.zeros((3, 0), np.int64)]
        for epoch in np.unique(epochs):
            order, example_at = self._epoch(int(epoch))
            rows = np.flatnonzero(epochs == epoch)
            starts, ends = (self._row_starts[order[within[rows]] + side] for side in (0, 1))
            sizes = ends - starts
            places = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
            examples = example_at[np.repeat(starts, sizes) + places]
            parts.append(np.stack([examples, np.repeat(rows, sizes), places]))
        return Rows(len(numbers), self.row_length, *np.concatenate(parts, axis=1))

    def _deal(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
        rng = np.random.RandomState([self.seed, epoch])
        shuffled = rng.permutation(len(self._examples))
        by_kind = shuffled[self._kinds[shuffled].argsort(kind="stable")]
        example_at = np.empty_like(self._examples)
        example_at[self._places_by_kind] = self._examples[by_kind]
        return rng.permutation(len(self)), example_at


def _patterns(counts: np.ndarray, room: int, most: int) -> Iterator[tuple[list[int], int]]:
    """Kinds that share a row, and the number of such rows. A kind is 256 · length + other length.

    A row takes the longest example that fits, again and again, until one or two examples can
    close it exactly. Its pattern then repeats until one of its kinds runs out.
    """
    kinds = np.flatnonzero(counts)
    kinds = kinds[np.argsort(-(kinds // 256 + kinds % 256), kind="stable")]
    while len(kinds := kinds[counts[kinds] > 0]):
        pattern: list[int] = []
        free, fitting = np.array([room, room]), kinds
        while len(fitting) and len(pattern) < most:
            choice = _choose(fitting, counts, free) if pattern else int(fitting[0])
            pattern.append(choice)
            counts[choice] -= 1
            free -= divmod(choice, 256)
            fits = (fitting >> 8 <= free[0]) & (fitting & 255 <= free[1]) & (counts[fitting] > 0)
            fitting = fitting[fits]
        used, times = np.unique(pattern, return_counts=True)
        more = int((counts[used] // times).min())
        counts[used] -= more * times
        yield pattern, 1 + more


def _choose(fitting: np.ndarray, counts: np.ndarray, free: np.ndarray) -> int:
    first, second = free[0] - (fitting >> 8), free[1] - (fitting & 255)
    if first[0] == second[0] == 0:
        return int(fitting[0])
    partners = np.where(np.maximum(first, second) < 256, first * 256 + second, 0)
    supply = np.minimum(counts[fitting], counts[partners] - (partners == fitting))
    if supply.max() > 0:
        return int(fitting[supply.argmax()])
    # No exact close. Prefer what fills one side, or leaves room on both for another example.
    shortest = (fitting >> 8).min(), (fitting & 255).min()
    stranded = (first < shortest[0]) | (second < shortest[1])
    waste = np.where(stranded, 2 * np.minimum(first, second), 1) + abs(first - second) / 4
    return int(fitting[(waste + (first + second) / 16).argmin()])
