"""Many token sequences in two flat arrays, and the cache that keeps them on disk."""

import contextlib
import dataclasses
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from attn_jax import notices
from attn_jax.data.splits import Split
from attn_jax.errors import UserError
from attn_jax.storage import cache_folder, check_cache_is_writable, replacing

_CHUNK = 20_000
_LAYOUT = 3  # part of every cache key: raise it when what is cached changes

Item = TypeVar("Item")
Encode = Callable[[list[tuple[str, ...]]], Sequence[Sequence[Sequence[int]]]]
"""From records of text to fields, each with one sequence a record."""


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


def tokenised(split: Split, encode: Encode, settings: object) -> tuple[list[Sequences], str]:
    """The split's fields, memory-mapped, and a fingerprint of their tokens.

    They are encoded only once for each content of the split and each value of `settings`, which
    must hold whatever `encode` depends on.
    """
    key = hashlib.sha256(repr((_LAYOUT, split.digest, settings)).encode()).hexdigest()
    folder = cache_folder("tokens") / key[:32]
    if folder.exists():
        with contextlib.suppress(OSError, ValueError):
            return _read_fields(folder)
        notices.say(f"The cache {folder} is damaged, and is made again.")
        shutil.rmtree(folder, ignore_errors=True)
    check_cache_is_writable(folder.parent)
    with replacing(folder, shared=True) as draft:
        draft.mkdir()
        _write(split, encode, draft)
    return _read_fields(folder)


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _write(split: Split, encode: Encode, folder: Path) -> None:
    fingerprint, fields = hashlib.sha256(), 0
    with contextlib.closing(
        notices.progress_bar("Tokenising", unit=" lines", unit_scale=True)
    ) as bar:
        for records in in_chunks(split, _CHUNK):
            for fields, field in enumerate(map(Sequences.of, encode(records)), 1):
                for kind, array in (("ids", field.ids), ("lengths", field.lengths.astype("<i4"))):
                    fingerprint.update(array.tobytes())
                    with (folder / f"{fields - 1}.{kind}").open("ab") as file:
                        file.write(array.tobytes())
            bar.update(len(records))
    if not fields:
        raise UserError(f"{split.name} is empty.")
    (folder / "summary").write_text(f"{fields} {fingerprint.hexdigest()}")


def _read_fields(folder: Path) -> tuple[list[Sequences], str]:
    count, fingerprint = (folder / "summary").read_text().split()
    return [_read(folder, field) for field in range(int(count))], fingerprint


def _read(folder: Path, field: int) -> Sequences:
    lengths = np.fromfile(folder / f"{field}.lengths", "<i4")
    offsets = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    if 4 * offsets[-1] != (folder / f"{field}.ids").stat().st_size:
        raise ValueError("one of its files is cut short")
    if not offsets[-1]:
        return Sequences(np.zeros(0, "<i4"), offsets)
    ids = np.memmap(folder / f"{field}.ids", "<i4", "r", shape=int(offsets[-1]))
    return Sequences(np.asarray(ids), offsets)
