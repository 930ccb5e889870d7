"""Many token sequences in two flat arrays."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Int

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Sequence i is `ids[offsets[i] : offsets[i + 1]]`.

    >>> Sequences.of([[5, 6], [], [7]])[2].tolist()
    [7]
    """

    ids: Int[np.ndarray, " tokens"]
    offsets: Int[np.ndarray, " sequences+1"]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "Sequences":
        ids = np.fromiter(itertools.chain.from_iterable(sequences), "<i4")
        return cls(ids, np.cumsum([0, *map(len, sequences)]))

    @property
    def lengths(self) -> Int[np.ndarray, " sequences"]:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Int[np.ndarray, " length"]:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])
