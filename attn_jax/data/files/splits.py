"""What a split is to the rest of the package."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from attn_jax import notices
from attn_jax.config import DataConfig
from attn_jax.data.files.text import check_rereadable, open_bytes
from attn_jax.errors import UserError

_VALIDATION_NAMES = ("val", "valid", "validation", "dev")
_HASHED_UP_TO = 2**26  # bytes. More than this is known by its files' names, sizes and times.


class MissingSplit(UserError):
    """The data is there, but not this part of it."""


@dataclasses.dataclass(frozen=True)
class Split:
    """Records of text that can be read again and again."""

    name: str
    """Where they come from, for messages."""
    read: Callable[[], Iterator[tuple[Any, ...]]]
    files: Sequence[epath.Path] = ()
    settings: object = None
    """Whatever, beside the files' bytes, decides the records."""
    notes: Sequence[str] = ()
    """How the files were understood, for whoever reads them first to say."""
    texts: int = 1
    """How many of them begin each record."""
    found: tuple[Sequence[str], Sequence[str]] = ((), ())
    """The columns of a table that hold the texts, and the labels."""
    classes: tuple[str, ...] = ()
    """What the labels 0, 1, ... stand for, if that is known."""

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self.read()

    def announced(self) -> "Split":
        """Itself, after its notes are said."""
        for note in self.notes:
            notices.say(note)
        return self

    def completed(self, data: DataConfig) -> DataConfig:
        """With what was found in this training split, by which the others are read."""
        columns, labels = map(tuple, self.found)
        classes = data.classes or self.classes
        return dataclasses.replace(
            data, found_columns=columns, found_labels=labels, classes=classes
        )

    @functools.cached_property
    def digest(self) -> str:
        """Changes whenever the records do, and is much quicker than reading them."""
        digest = hashlib.sha256(repr(self.settings).encode())
        for path in self.files:
            check_rereadable(path)
            if not path.exists() or path.is_dir():
                open_bytes(path)  # which says so
        facts = [(str(path), (stat := path.stat()).length, stat.mtime) for path in self.files]
        if sum(length for _, length, _ in facts) > _HASHED_UP_TO:
            digest.update(repr(facts).encode())
            return digest.hexdigest()
        for path in self.files:
            with open_bytes(path) as file:
                digest.update(file.read() + b"\0")
        return digest.hexdigest()


def spellings(split: str) -> list[str]:
    """The names that a split may go by, its own first."""
    others = _VALIDATION_NAMES if split in _VALIDATION_NAMES else ()
    return list(dict.fromkeys([split, *others]))
