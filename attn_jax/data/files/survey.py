"""One pass over a whole file, kept in the cache: all that its columns are later found by."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

from attn_jax.data.cache import remembered
from attn_jax.data.files.cells import as_cell, flattened
from attn_jax.data.files.records import Records, described
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

_TOP = 200  # rows
_SAMPLE = 1024  # cells of a column
_VALUES = 64
_LONGEST = 300  # characters of a cell


@dataclasses.dataclass(frozen=True)
class Survey:
    name: str
    classes: dict[str, list[str]]
    """What the numbers of a column stand for, where the file says."""
    keys: list[str] | None
    """Of all records, where those have names for their cells."""
    top: list[list[str]]
    """The first rows. A blank one has no cells."""
    samples: list[list[str]]
    """For each column, cells from all over the rest of the file, its rare values among them."""


def survey(
    path: PathLike, reader: Callable[..., Records], encoding: str | None, *, former: bool
) -> Survey:
    read = functools.partial(reader, path, encoding)
    file = Split(str(path), read, [as_path(path)], (str(path), reader.__name__, encoding, former))
    return Survey(*remembered(file, "survey", lambda: _survey(path, read(), former=former)))


class _Tally:
    """Keeps the first different cells, and every `stride`-th. Too many of those double the stride."""

    def __init__(self) -> None:
        self.sample, self.values, self.count, self.stride = list[str](), set[str](), 0, 1

    def add(self, cell: str) -> None:
        if len(self.values) < _VALUES:
            self.values.add(cell)
        if self.count % self.stride == 0:
            self.sample.append(cell)
            if len(self.sample) > _SAMPLE:
                self.sample, self.stride = self.sample[::2], 2 * self.stride
        self.count += 1


def _survey(path: PathLike, records: Records, *, former: bool) -> list[Any]:
    """The first edition saw only the first record's keys, and only the first rows."""
    keys, top, tallies = dict[str, None](), list[list[str]](), list[_Tally]()
    keyed, filled = None, 0
    for where, record in records:
        keyed = isinstance(record, dict) if keyed is None else keyed
        if keyed != isinstance(record, dict):
            raise UserError(f"{where}, is {'not ' * keyed}a JSON object, unlike the first record.")
        if keyed:
            named = dict(flattened(record))
            keys |= {} if former and keys else dict.fromkeys(named)
            record = list(map(named.get, keys))
        row = list(map(_text, record if isinstance(record, list) else [record]))
        if filled < _TOP:
            top.append(row if any(row) else [])
            filled += any(row)
        elif former:
            break
        else:
            tallies += [_Tally() for _ in row[len(tallies) :]]
            for tally, cell in zip(tallies, row, strict=False):
                if cell:
                    tally.add(cell)
    samples = [t.sample + sorted(t.values.difference(t.sample)) for t in tallies]
    return [*described(path), list(keys) if keyed else None, top, samples]


def _text(value: Any) -> str:
    cell = as_cell(value)
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)
    return text.strip()[:_LONGEST]
