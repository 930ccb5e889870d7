"""Lines of CSV and TSV, as rows of cells with the numbers of their first lines."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from attn_jax.data.files.text import MAX_LINE
from attn_jax.errors import UserError

Row = tuple[int, list[str]]

# What a spreadsheet makes of a TSV cell with a quote in it. Any other quote is the text's own.
_REQUOTED = re.compile(r'"[^"\r]*+(?:(?:""|\r)[^"\r]*+)+"')


def delimited_rows(
    lines: Callable[[], Iterator[str]], sample: list[str], name: str, suffix: str
) -> Iterator[Row]:
    """`sample` is the start of the `lines`, and tells the separator."""
    filled = [line for line in sample if line.strip()]
    tabs = suffix == ".tsv" or mostly_tabs(filled) or _separator(sample) is None
    if suffix == ".csv" or not tabs or _all_quoted(filled):
        return csv_rows(lines(), sample, name)
    if _quotes_breaks(lines):
        return csv_rows(lines(), sample, name, "\t")
    return enumerate((list(map(unquoted, line.split("\t"))) for line in lines()), 1)


def csv_rows(
    lines: Iterator[str], sample: list[str], name: str, separator: str = ""
) -> Iterator[Row]:
    if sample and re.fullmatch("sep=.", sample[0]):  # Excel's way of naming the separator
        separator, lines = next(lines)[-1], itertools.chain([""], lines)
    separator = separator or _separator(sample) or ","
    # People type a space after each comma. In a program's file, that space is the text's own.
    first = next((line for line in sample if separator in line), "")
    spaced = first.count(separator) == first.count(f"{separator} ") > 0
    reader, line = _reader(lines, separator, spaced=spaced), 1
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


def _reader(
    lines: Iterable[str], separator: str, *, spaced: bool = True, strict: bool = True
) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    # The reader would end a row at a lone CR. No line holds a zero, so that can stand in for it.
    ended = (line.replace("\r", "\0") + "\n" for line in lines)
    return csv.reader(ended, delimiter=separator, skipinitialspace=spaced, strict=strict)


def _separator(sample: list[str]) -> str | None:
    """The one that gives the most rows of one width, if the table has several columns."""

    def evenness(separator: str) -> int:
        rows = list(filter(None, _reader(sample, separator, strict=False)))
        most = max(collections.Counter(len(r) for r in rows if len(r) > 1).values(), default=0)
        return most if 3 * most >= len(rows) else 0

    if sample and re.fullmatch('"?(text|content)"?', sample[0], re.IGNORECASE):
        return None
    best = max("\t;,|", key=evenness)
    return best if evenness(best) else None


def _all_quoted(lines: list[str]) -> bool:
    """Whether a writer has put quotes around every cell that is no number: no text does that."""
    cells = [cell for line in lines for cell in line.split("\t") if re.search(r"[^\d.\s-]", cell)]
    return len(cells) > 1 and all(re.fullmatch(r'"(?:[^"]|"")*+"', cell) for cell in cells)


def _quotes_breaks(lines: Callable[[], Iterator[str]]) -> bool:
    """Whether a TSV file quotes cells with tabs or line breaks in them, as pandas does.

    A corpus quotes nothing: its lines are as wide as each other, whatever quotes they have.
    """
    try:
        rows = filter(None, _reader(lines(), "\t"))
        shapes = {(len(row), any("\t" in c or "\n" in c for c in row)) for row in rows}
    except csv.Error:
        return False
    if not any(has_break for _, has_break in shapes):
        return False
    tabs = {line.count("\t") for line in lines() if line}
    if len(tabs) > 1 or tabs == {0}:
        return True
    return len({width for width, _ in shapes}) == 1 and any('""' in line for line in lines())
