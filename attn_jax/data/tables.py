"""TSV, CSV and JSON Lines files, as rows of text cells."""

import collections
import csv
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath

from attn_jax.data.text import COMPRESSED_SUFFIXES, MAX_LINE, read_lines
from attn_jax.errors import UserError, suggestion
from attn_jax.storage import PathLike

TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json")
_SAMPLE = 200
# What a spreadsheet makes of a TSV cell with a quote in it. Any other quote is the text's own.
_REQUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')

Row = tuple[int, list[str]]
"""A line number and the cells that start there."""


def plain_name(name: str) -> str:
    """A column's name without what differs between spellings of it."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclasses.dataclass(frozen=True)
class Table:
    """A file of rows. Its first full row is a header if it has one of the `known` names."""

    path: PathLike
    encoding: str | None
    header: list[str] | None
    width: int
    sample: list[list[str]]
    """The first rows below the header."""
    _skipped: int

    @classmethod
    def open(
        cls, path: PathLike, known: Collection[str], *, encoding: str | None = None
    ) -> "Table":
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise UserError(f"{path} is a pipe, and a table is read twice. Save it as a file.")
        rows = list(itertools.islice(_rows(path, encoding), _SAMPLE))
        if not rows:
            raise UserError(f"{path} has no rows.")
        cells, names = [row for _, row in rows], {plain_name(name) for name in known}
        width = collections.Counter(map(len, reversed(cells))).most_common(1)[0][0]
        filled = [sum(bool(cell.strip()) for cell in row) for row in cells]
        # A title above the table fills one cell at most.
        first = next((index for index, count in enumerate(filled) if count > 1), 0)
        if rows[0][0] == 0 or names & set(map(plain_name, cells[first])):
            first = 0 if rows[0][0] == 0 else first
            return cls(
                path, encoding, cells[first], len(cells[first]), cells[first + 1 :], first + 1
            )
        first = first if all(len(row) < width for row in cells[:first]) else 0
        return cls(path, encoding, None, width, cells[first:], first)

    def find(self, name: str) -> int | None:
        """The column with this name, or with this number, counted from 1."""
        names = [plain_name(cell) for cell in self.header or []]
        matches = [i for i, cell in enumerate(names) if cell == plain_name(name)]
        matches = matches or [  # a key inside a JSON object
            i for i, cell in enumerate(names) if cell.endswith(f".{plain_name(name)}")
        ]
        if len(matches) > 1:
            raise UserError(f"{self.path} has {len(matches)} columns named {name}. Rename one.")
        if not matches and name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        return matches[0] if matches else None

    def column(self, name: str) -> int:
        if (index := self.find(name)) is not None:
            return index
        choices = self.header or [str(number + 1) for number in range(self.width)]
        raise UserError(f"{self.path} has no column {name}. {suggestion(name, choices)}")

    def select(self, columns: Sequence[int]) -> Iterator[Row]:
        """These columns of each row below the header."""
        for line, cells in itertools.islice(_rows(self.path, self.encoding), self._skipped, None):
            if len(cells) <= max(columns) or any(cell.strip() for cell in cells[self.width :]):
                raise UserError(
                    f"{self.path}, line {line}, has {len(cells)} cells where the table has "
                    f"{self.width}. Look for a stray or missing separator."
                )
            yield line, [cells[column] for column in columns]


def _rows(path: PathLike, encoding: str | None) -> Iterator[Row]:
    """All rows but the blank ones. The keys of JSON Lines come first, as line 0."""
    name = PurePath(str(path).lower())
    suffix = PurePath(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix
    lines = read_lines(path, encoding=encoding)
    sample = list(itertools.islice(lines, _SAMPLE))
    lines = itertools.chain(sample, lines)
    filled = [line for line in sample if line.strip()]
    mostly_tabs = 2 * sum("\t" in line for line in filled) > len(filled)
    if "json" in suffix or (filled and not mostly_tabs and filled[0].lstrip().startswith('{"')):
        rows = _json_rows(lines, path)
    elif suffix != ".csv" and (mostly_tabs or suffix == ".tsv"):
        rows = ((n, list(map(_unquoted, line.split("\t")))) for n, line in enumerate(lines, 1))
    else:
        rows = _csv_rows(lines, sample, path)
    return (row for row in rows if any(cell.strip() for cell in row[1]))


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _REQUOTED.fullmatch(cell) else cell


def _csv_rows(lines: Iterator[str], sample: list[str], path: PathLike) -> Iterator[Row]:
    def evenness(separator: str) -> int:
        rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    if sample and re.fullmatch("sep=.", sample[0]):  # Excel's way of naming the separator
        separator, lines = next(lines)[-1], itertools.chain([""], lines)
    else:
        separator = max("\t;,|", key=evenness)
    ended = (line + "\n" for line in lines)
    reader, line = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}, is not valid CSV ({error}). Close the quote, and double each "
            "quote inside a quoted cell."
        ) from None


def _json_rows(lines: Iterator[str], path: PathLike) -> Iterator[Row]:
    keys = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {number}, is not a JSON object. Put one on each line.")
        cells = dict(_json_cells(record, ""))
        if keys is None:
            keys = list(cells)
            yield 0, keys
        yield number, [cells.get(key, "") for key in keys]


def _json_cells(record: dict, prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _json_cells(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)
        else:
            yield prefix + key, ""
