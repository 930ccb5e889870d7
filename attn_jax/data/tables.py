"""TSV, CSV, JSON Lines and JSON files, as rows of text cells."""

import ast
import collections
import csv
import dataclasses
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePath

from attn_jax.data.text import COMPRESSED_SUFFIXES, MAX_LINE, check_rereadable, read_texts
from attn_jax.errors import UserError, suggestion
from attn_jax.storage import PathLike

TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json")
_SAMPLE = 200
_MAX_JSON = 10**9  # characters
# What a spreadsheet makes of a TSV cell with a quote in it. Any other quote is the text's own.
_REQUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')

Row = tuple[int, list[str]]
"""A line number and the cells that start there."""


class _JsonList(str):
    """A cell that may stand in a table, but is no text."""


def listed_texts(cell: str) -> list[str] | None:
    """Of a cell that is a list of strings: in JSON, or as pandas writes one into a CSV file."""
    if not re.fullmatch(r"""\[(['"].*['"])?\]""", cell, re.DOTALL):
        return None
    try:
        items = json.loads(cell) if isinstance(cell, _JsonList) else ast.literal_eval(cell)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    is_list = isinstance(items, list) and all(isinstance(item, str) for item in items)
    return [_whole(item) for item in items] if is_list else None


def _whole(text: str) -> str:
    """Half of an emoji, which a JSON escape can spell, could not be encoded later."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def plain_name(name: str) -> str:
    """A column's name without what differs between spellings of it."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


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
        while width > 1 and not any("".join(row[width - 1 :]).strip() for row in cells):
            width -= 1  # every row ends in a separator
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
        if not matches and name.isdecimal() and len(name) < 10 and 1 <= int(name) <= self.width:
            return int(name) - 1
        return matches[0] if matches else None

    def column(self, name: str) -> int:
        if (index := self.find(name)) is not None:
            return index
        choices = self.header or [str(number + 1) for number in range(self.width)]
        raise UserError(f"{self.path} has no column {name}. {suggestion(name, choices)}")

    @property
    def first_row(self) -> list[str]:
        """The header, or the row that would be it."""
        full = (row for row in self.sample if sum(bool(cell.strip()) for cell in row) > 1)
        return self.header or next(full, self.sample[0])

    def cells(self, column: int) -> list[str]:
        """The column's first cells that are not blank."""
        return [c for row in self.sample if column < len(row) and (c := row[column].strip())]

    def check_has_columns(self) -> None:
        if self.width < 2:
            raise UserError(
                f"{self.path} has one column, and needs two. Tabs part them, or in a file named "
                ".csv commas or semicolons."
            )

    def varies(self, column: int) -> bool:
        """Whether it has two values anywhere: a sorted column begins like a constant one."""
        cells = (cell.strip() for _, (cell,) in self.select([column]))
        sample = set(self.cells(column))
        return len(sample) > 1 or any(cell and cell not in sample for cell in cells)

    def name(self, column: int) -> str:
        """What `data.columns` would call it."""
        return (self.header[column].strip() if self.header else "") or str(column + 1)

    def listing(self, columns: Sequence[int] | None = None, joint: str = "and") -> str:
        *names, last = map(self.name, columns or range(self.width))
        return f"columns {', '.join(names)} {joint} {last}" if names else f"column {last}"

    def note(self, roles: Mapping[str, Sequence[int]]) -> str:
        """Which columns are taken for what, and what is not taken."""
        parts = [f"{role} from {self.listing(columns)}" for role, columns in roles.items()]
        taken = {column for columns in roles.values() for column in columns}
        unused = [column for column in range(self.width) if column not in taken]
        left = [self.listing(unused)] if unused else []
        if titles := self._skipped - (self.header is not None):
            left.append(f"{titles} row(s) above the table")
        return f"{self.path}: {', '.join(parts)}." + f" Not used: {'; '.join(left)}." * bool(left)

    def is_numbers(self, column: int) -> bool:
        cells = [row[column].strip() for row in self.sample if column < len(row)]
        return bool(cells) and all(cell.isdecimal() for cell in cells)

    def select(self, columns: Sequence[int], *, listing: Collection[int] = ()) -> Iterator[Row]:
        """These columns of each row below the header. Only those of `listing` may hold JSON's lists."""
        for line, cells in itertools.islice(_rows(self.path, self.encoding), self._skipped, None):
            if len(cells) <= max(columns) or any(cell.strip() for cell in cells[self.width :]):
                raise UserError(
                    f"{self.path}, line {line}, has {len(cells)} cells where the table has "
                    f"{self.width}. Look for a stray or missing separator."
                )
            chosen = [cells[column] for column in columns]
            texts = (cells[column] for column in columns if column not in listing)
            for cell in texts:
                self.refuse_list(cell, line)
            yield line, chosen

    def refuse_list(self, cell: str, line: int) -> None:
        if isinstance(cell, _JsonList):
            raise UserError(
                f"{self.path}, line {line}, has the list {cell[:40]} where one text is due. "
                "Join its words, or give each text a record of its own."
            )


def table_lines(path: PathLike, encoding: str | None) -> Iterator[str]:
    check_rereadable(path)
    # A JSON array is often written as a single line.
    longest = _MAX_JSON if plain_suffix(path) == ".json" else MAX_LINE
    return read_texts(path, encoding=encoding, longest=longest)


def plain_suffix(path: PathLike) -> str:
    """In lower case, and without that of a compression."""
    name = PurePath(str(path).lower())
    return PurePath(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix


def _rows(path: PathLike, encoding: str | None) -> Iterator[Row]:
    """All rows but the blank ones. The keys of JSON Lines come first, as line 0."""
    suffix, lines = plain_suffix(path), table_lines(path, encoding)
    sample = list(itertools.islice(lines, _SAMPLE))
    lines = itertools.chain(sample, lines)
    filled = [line for line in sample if line.strip()]
    if start := _json_start(path, filled):
        whole = start.startswith(("[{", "[[")) or (start[:1] == "{" and "}" not in filled[0])
        rows = _json_rows(_json_document(lines, path) if whole else _json_lines(lines), path)
    elif (
        suffix != ".csv" and (_mostly_tabs(filled) or suffix == ".tsv") and not _all_quoted(filled)
    ):
        rows = ((n, list(map(unquoted, line.split("\t")))) for n, line in enumerate(lines, 1))
    else:
        rows = csv_rows(lines, sample, path)
    return (row for row in rows if any(cell.strip() for cell in row[1]))


def is_json(path: PathLike, encoding: str | None) -> bool:
    sample = itertools.islice(table_lines(path, encoding), _SAMPLE)
    return bool(_json_start(path, [line for line in sample if line.strip()]))


def _json_start(path: PathLike, filled: list[str]) -> str:
    """The first characters of a JSON file, without spaces; of any other file, none."""
    start = "".join("".join(line[:100] for line in filled[:3]).split())
    unnamed = not _mostly_tabs(filled) and start.startswith(('{"', '[{"'))
    return start if "json" in plain_suffix(path) or unnamed else ""


def _mostly_tabs(lines: list[str]) -> bool:
    return 2 * sum("\t" in line for line in lines) > len(lines)


def _all_quoted(lines: list[str]) -> bool:
    """Whether a writer has put quotes around every cell that is no number: no text does that."""
    cells = [cell for line in lines for cell in line.split("\t") if re.search(r"[^\d.\s-]", cell)]
    return len(cells) > 1 and all(re.fullmatch(r'"(?:[^"]|"")*"', cell) for cell in cells)


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _REQUOTED.fullmatch(cell) else cell


def csv_rows(lines: Iterator[str], sample: list[str], path: PathLike) -> Iterator[Row]:
    def evenness(separator: str) -> int:
        rows = csv.reader(
            (line.replace("\r", " ") for line in sample), delimiter=separator, skipinitialspace=True
        )
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    if sample and re.fullmatch("sep=.", sample[0]):  # Excel's way of naming the separator
        separator, lines = next(lines)[-1], itertools.chain([""], lines)
    else:
        separator = max("\t;,|", key=evenness)
    # The reader would end a row at a lone CR. No line holds a zero, so that can stand in for it.
    ended = (line.replace("\r", "\0") + "\n" for line in lines)
    reader, line = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line, [cell.replace("\0", "\r") for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}, is not valid CSV ({error}). Close the quote, and double each "
            "quote inside a quoted cell."
        ) from None


def _json_lines(lines: Iterator[str]) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                yield number, None


def _json_document(lines: Iterator[str], path: PathLike) -> Iterator[tuple[int, object]]:
    """One array of records, which are numbered in place of lines."""
    try:
        records = json.loads("\n".join(lines))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(records, list):
        raise UserError(f"{path} is one JSON object. Write an array of them, or one on each line.")
    return enumerate(records, 1)


def _json_rows(records: Iterator[tuple[int, object]], path: PathLike) -> Iterator[Row]:
    keys, kind = None, None
    for number, record in records:
        kind = kind or (list if isinstance(record, list) else dict)
        if not isinstance(record, list | dict) or not isinstance(record, kind):
            raise UserError(f"{path}, line {number}, is not a JSON object. Put one on each line.")
        cells = dict(
            _json_cells(record if isinstance(record, dict) else dict(enumerate(record)), "")
        )
        if keys is None and kind is dict:
            keys = list(cells)
            yield 0, keys
        yield number, [cells.get(key, "") for key in keys or cells]


def _json_cells(record: dict, prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _json_cells(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, str):
            yield f"{prefix}{key}", _whole(value or "")
        else:
            yield (
                f"{prefix}{key}",
                (_JsonList if isinstance(value, list) else str)(json.dumps(value)),
            )
