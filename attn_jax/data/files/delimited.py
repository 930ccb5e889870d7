"""Lines of CSV and TSV, as rows of cells with the numbers of their first lines."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator

from attn_jax.data.files.text import MAX_LINE
from attn_jax.errors import UserError

Row = tuple[int, list[str]]

# What a spreadsheet makes of a TSV cell with a quote in it. Any other quote is the text's own.
_REQUOTED = re.compile(r'"[^"]*(?:""[^"]*)+"')
_LEFT_OPEN = re.compile(r'(?:^|\t)"(?:[^"\t]|"")*+(?:\t|$)')
_MOST_LINES = 10_000  # in one cell of a TSV file


def delimited_rows(
    lines: Iterator[str], sample: list[str], name: str, suffix: str, *, former: bool
) -> Iterator[Row]:
    """`sample` is the start of `lines`, and tells the separator."""
    filled = [line for line in sample if line.strip()]
    tabs = suffix == ".tsv" or mostly_tabs(filled) or _separator(sample) is None
    if suffix == ".csv" or not tabs or _all_quoted(filled):
        return csv_rows(lines, sample, name, former=former)
    return _tab_rows(lines, joins=not former and (suffix == ".tsv" or mostly_tabs(filled)))


def csv_rows(lines: Iterator[str], sample: list[str], name: str, *, former: bool) -> Iterator[Row]:
    if sample and re.fullmatch("sep=.", sample[0]):  # Excel's way of naming the separator
        separator, lines = next(lines)[-1], itertools.chain([""], lines)
    else:
        separator = _separator(sample) or ("\t" if former else ",")
    # People type a space after each comma. In a program's file, that space is the text's own.
    first = next((line for line in sample if separator in line), "")
    spaced = former or first.count(separator) == first.count(f"{separator} ") > 0
    reader, line = _reader(lines, separator, skipinitialspace=spaced, strict=True), 1
    try:
        for cells in reader:
            yield line, [cell.replace("\0", "\r") for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}, is not valid CSV ({error}). Close the quote, and double each "
            "quote inside a quoted cell."
        ) from None


def mostly_tabs(lines: list[str]) -> bool:
    return 2 * sum("\t" in line for line in lines) > len(lines)


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _REQUOTED.fullmatch(cell) else cell


def _reader(lines: Iterator[str], separator: str, **dialect: bool) -> "csv.Reader":  # type: ignore[name-defined]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # The reader would end a row at a lone CR. No line holds a zero, so that can stand in for it.
    ended = (line.replace("\r", "\0") + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, **dialect)  # type: ignore[arg-type]


def _separator(sample: list[str]) -> str | None:
    """The one that gives the most rows of one width, if the table has several columns."""

    def evenness(separator: str) -> int:
        rows = list(filter(None, _reader(iter(sample), separator, skipinitialspace=True)))
        widths = collections.Counter(len(row) for row in rows if len(row) > 1)
        most = max(widths.values(), default=0)
        return most if 3 * most >= len(rows) else 0

    if sample and re.fullmatch('"?(text|content)"?', sample[0], re.IGNORECASE):
        return None
    best = max("\t;,|", key=evenness)
    return best if evenness(best) else None


def _all_quoted(lines: list[str]) -> bool:
    """Whether a writer has put quotes around every cell that is no number: no text does that."""
    cells = [cell for line in lines for cell in line.split("\t") if re.search(r"[^\d.\s-]", cell)]
    return len(cells) > 1 and all(re.fullmatch(r'"(?:[^"]|"")*+"', cell) for cell in cells)


def _tab_rows(lines: Iterator[str], *, joins: bool) -> Iterator[Row]:
    """Corpora quote nothing, and pandas quotes a cell with a tab or a line break. Both are read."""
    ahead, number, width = collections.deque[str](), 1, 0

    def from_here() -> Iterator[str]:
        for place in range(_MOST_LINES):
            ahead.extend(itertools.islice(lines, place == len(ahead)))
            yield from itertools.islice(ahead, place, place + 1)
            if place == len(ahead):
                return

    while (line := ahead.popleft() if ahead else next(lines, None)) is not None:
        cells, count = list(map(unquoted, line.split("\t"))), 1
        if joins and '"' in line and _LEFT_OPEN.search(line):
            reader = _reader(itertools.chain([line], from_here()), "\t", strict=True)
            try:
                joined = next(reader)
            except csv.Error:
                joined = None  # the quote is the text's own
            spanned = [line, *itertools.islice(ahead, reader.line_num - 1)]
            widths = {each.count("\t") + 1 for each in spanned if each}
            if joined and (widths != {width or len(cells)} or widths == {1}):
                cells, count = [cell.replace("\0", "\r") for cell in joined], len(spanned)
                for _ in spanned[1:]:
                    ahead.popleft()
        yield number, cells
        number, width = number + count, len(cells) if line else width
