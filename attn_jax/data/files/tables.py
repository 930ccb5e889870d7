"""A file of records as named columns."""

import collections
import dataclasses
import functools
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence

from attn_jax.data.files.cells import Cell, as_cell, as_number, flattened, plain_name
from attn_jax.data.files.records import Records, plain_suffix
from attn_jax.data.files.survey import Survey
from attn_jax.errors import UserError, suggestion

FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}


@dataclasses.dataclass(frozen=True)
class Column:
    """What is known of its cells that are not blank."""

    cells: list[str]
    """The first ones, and a sample of the rest."""

    @functools.cached_property
    def values(self) -> frozenset[str]:
        """The different ones: all that the file has, if they are few."""
        return frozenset(self.cells)

    def mostly(self, test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(cell)) for cell in self.cells) > len(self.cells)

    @property
    def rows_per_value(self) -> float:
        return len(self.cells) / len(self.values)

    @property
    def is_numbers(self) -> bool:
        return self.mostly(
            lambda cell: as_number(re.sub(r"(?<=\d),|[eE]\d+$", "", cell)) is not None
        )

    @property
    def is_flags(self) -> bool:
        strays = [value for value in self.values if value.lower() not in FLAGS]
        return len(strays) < 3 and self.mostly(lambda cell: cell.lower() in FLAGS)

    @property
    def is_short(self) -> bool:
        # In bytes too, since Chinese has no spaces.
        words = statistics.mean(len(cell.split()) for cell in self.cells)
        return words < 3 and statistics.mean(len(cell.encode()) for cell in self.cells) <= 30

    @property
    def is_words(self) -> bool:
        return all(re.fullmatch(r"[!-~]+(?<![.!?])", cell) for cell in self.cells)

    @property
    def is_ids(self) -> bool:
        """Such as 7, r7, a hash or a date, and unlike 3.8."""
        if all(re.match(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[\d\s:.+TZ-]*$", c) for c in self.cells):
            return True
        codes = sum(bool(re.search(r"\d", c)) and not re.match(r"-?\d*\.\d", c) for c in self.cells)
        return self.rows_per_value == 1 and self.is_words and codes >= 0.9 * len(self.cells)

    @property
    def could_be_labels(self) -> bool:
        return self.rows_per_value >= 2 and self.is_short and len(self.values) > 1


@dataclasses.dataclass(frozen=True)
class Table:
    survey: Survey
    read: Callable[[], Records]
    header: list[str] | None
    skipped: int
    """Records above the first example: titles, and a header."""
    former: bool = False
    """Whether it is read as `data.edition = 1` did."""
    shards: Sequence["Table"] = ()
    """Further files, whose cells count among those of its columns."""

    @property
    def name(self) -> str:
        return self.survey.name

    @functools.cached_property
    def names(self) -> list[str]:
        """Of the columns, as `data.columns` would call them: their numbers, failing names."""
        if self.header:
            cells = enumerate(self.header)
            return [c if c and c not in self.header[:n] else str(n + 1) for n, c in cells]
        rows = list(filter(None, self.survey.top[self.skipped :]))
        width = collections.Counter(map(len, reversed(rows))).most_common(1)[0][0] if rows else 0
        while width > 1 and not (self._cells(width - 1) or self._cells(width)):
            width -= 1  # every row ends in a separator
        return [str(number + 1) for number in range(width)]

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        found = {name: self._cells(place) for place, name in enumerate(self.names)}
        for shard in self.shards:
            for name in found.keys() & shard.columns.keys():
                found[name] += shard.columns[name].cells
        return {name: Column(cells) for name, cells in found.items()}

    def find(self, name: str) -> str | None:
        """The column with this name, or with this number, counted from 1."""
        cells, plain = list(enumerate(map(plain_name, self.header or []))), plain_name(name)
        matches = [place for place, cell in cells if cell == plain]
        matches = matches or [place for place, cell in cells if cell.endswith(f".{plain}")]
        if len(matches) > 1 and self.header and self.header.count(name) != 1:
            raise UserError(f"{self.name} has {len(matches)} columns named {name}. Rename one.")
        if not matches and re.fullmatch(r"[1-9]\d{0,8}", name) and int(name) <= len(self.names):
            return self.names[int(name) - 1]
        return (name if len(matches) > 1 else self.names[matches[0]]) if matches else None

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise UserError(f"{self.name} has no column {name}. {suggestion(name, self.names)}")
        return found

    def listing(self, columns: Sequence[str] | None = None, joint: str = "and") -> str:
        *names, last = columns or self.names
        return f"columns {', '.join(names)} {joint} {last}" if names else f"column {last}"

    def select(
        self,
        columns: Sequence[str],
        *,
        lists: Collection[str] = (),
        blanks: bool = False,
        required: bool = False,
    ) -> Iterator[tuple[str, list[Cell]]]:
        """These cells of each row, with its place. Only the columns in `lists` may hold one.

        With `blanks`, a blank row comes too, without cells. A record that lacks the first column's
        key is refused if that is `required`, or if its text may be under a key that the first lacks.
        """
        places = [self.names.index(self.column(name)) for name in columns]
        texts = [place for name, place in zip(columns, places, strict=True) if name not in lists]
        keys, width, needed = self.survey.keys, len(self.names), max(places)
        strips = self.former and plain_suffix(self.name) == ".csv"
        header, usual = [cell.lower() for cell in self.header or ()], set[str]()
        for number, (where, record) in enumerate(self.read()):
            if keys is not None:
                cells = dict(flattened(record))
                usual = usual or set(cells)
                moved = not self.former and any(cells[key] for key in cells.keys() - usual)
                if (required or moved) and cells and keys[places[0]] not in cells:
                    raise UserError(
                        f"{where}, has no {columns[0]!r}, but {', '.join(cells)}. Add it, or name "
                        "another with data.columns."
                    )
                record = list(map(cells.get, keys))
            row = list(map(as_cell, record if isinstance(record, list) else [record]))
            if strips:
                row = [str(cell).lstrip(" ") for cell in row]
            if number < self.skipped:
                continue
            # Files that were joined with `cat` repeat their header.
            if row and str(row[0]).lower() in header and not (self.former or keys):
                if (again := [str(cell).lower() for cell in row]) == header:
                    continue
                if sorted(again) == sorted(header):
                    raise UserError(f"{where}, has the header in another order. Keep to one.")
            if not any(isinstance(cell, list) or cell.strip() for cell in row):
                yield from [(where, [])] * blanks
                continue
            if len(row) <= needed or any(str(cell).strip() for cell in row[width:]):
                raise UserError(
                    f"{where}, has {len(row)} cells where the table has {width}. Look for a "
                    "stray or missing separator."
                )
            for place in texts:
                if isinstance(row[place], list):
                    raise list_refused(row[place], where)
            yield where, [row[place] for place in places]

    def _cells(self, place: int) -> list[str]:
        rows = (row for row in self.survey.top[self.skipped :] if row != self.header)
        cells = [row[place] for row in rows if place < len(row) and row[place]]
        return cells + (self.survey.samples[place] if place < len(self.survey.samples) else [])


def list_refused(cell: Cell, where: str) -> UserError:
    return UserError(
        f"{where}, has the list {str(cell)[:40]} where one text is due. Join its words, or give "
        "each text a record of its own."
    )
