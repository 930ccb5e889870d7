"""What a corpus of pairs repeats: of itself, of its sources, and of the pairs that it is scored on."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Overlap(NamedTuple):
    duplicates: int
    """Pairs that repeat an earlier one."""
    copies: int
    """Pairs whose target is their source."""
    held_out: list[int]
    """The places of the pairs that are also held out, in either direction."""

    def notes(self, name: str) -> list[str]:
        kept = {
            "repeat an earlier one": self.duplicates,
            "have their source as their target": self.copies,
        }
        counts = " and ".join(f"{count:,} pair(s) {what}" for what, count in kept.items() if count)
        left_out = (
            f"{name}: {len(self.held_out):,} pair(s) are also in the validation or test data, "
        )
        return [f"{name}: {counts}. They stay in."] * bool(counts) + [
            left_out + "and are left out of training."
        ] * bool(self.held_out)


def overlap(training: Iterable[Sequence[str]], held_out: Iterable[Sequence[str]]) -> Overlap:
    """Letter case and spaces make no difference. A record has a pair for each of its references."""
    hashes, scored = (np.fromiter(_hashes(each), (np.uint64, 2)) for each in (training, held_out))
    ordered = hashes[:, 0] * np.uint64(3) + hashes[:, 1]
    leaked = np.isin(hashes.sum(axis=1), scored.sum(axis=1))
    copies = int((hashes[:, 0] == hashes[:, 1]).sum())
    return Overlap(len(hashes) - len(np.unique(ordered)), copies, np.flatnonzero(leaked).tolist())


def _hashes(records: Iterable[Sequence[str]]) -> Iterator[tuple[int, int]]:
    return ((_hash(source), _hash(target)) for source, *targets in records for target in targets)


def _hash(text: str) -> int:
    plain = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest())
