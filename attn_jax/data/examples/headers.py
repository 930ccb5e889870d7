"""The one way in which a header is told from an example, and from a title above it."""

import collections
import dataclasses
import re
from collections.abc import Collection

from attn_jax.data import languages
from attn_jax.data.examples.labels import known_classes, unlabelled
from attn_jax.data.files.cells import as_number, plain_name
from attn_jax.data.files.tables import Column, Table
from attn_jax.data.files.tags import has_prefix
from attn_jax.errors import UserError

# Names of columns, whatever the task. `positive` and `negative` are more often labels.
_NAME = re.compile(
    r"(text|sentence|question|answer|label|tag|source|src|target|tgt|input|output|query|context"
    r"|passage|document|article|abstract|summary|title|body|content|review|comment|tweet|message"
    r"|prompt|completion|response|instruction|original|translation|reference|premise|hypothesis"
    r"|anchor|score|rating|category|class|sentiment|token|word|term|id|idx|index){1,2}s?[\dab]?"
)
_MOST_TITLES = 10  # rows


def with_header(
    table: Table,
    names: Collection[str],
    labels: Collection[str],
    *,
    numbered: bool,
    targets: bool,
    pairs: bool,
) -> Table:
    """The table, which begins at its first record, with its header and its first example found.

    Args:
        names: Those that the user, the run or the task has for columns.
        labels: The model's, if they are known yet.
        numbered: Whether the user has chosen columns by their numbers.
        targets: Whether a column of labels or numbers is due.
        pairs: Whether a pair of sentences is.
    """
    top, keys = table.survey.top, table.survey.keys
    if not (rows := [place for place, row in enumerate(top) if row]):
        raise UserError(f"{table.name} has no rows.")
    if keys is not None:
        return dataclasses.replace(table, header=None if _are_places(keys) else keys)
    own = set(map(plain_name, names))
    known = [len(own.intersection(map(plain_name, row))) for row in top]
    first = next((place for place in rows if _is_full(top[place])), rows[0])
    if not (known[first] or table.former):  # a title may fill two cells too
        first = next((place for place in rows[:_MOST_TITLES] if known[place] > 1), first)
    row, headed = top[first], dataclasses.replace(table, header=top[first], skipped=first + 1)
    if _are_places(row) and not table.former:
        return dataclasses.replace(table, skipped=first + 1)
    below = dataclasses.replace(headed, header=[str(n + 1) for n in range(len(row))]).columns
    cells = [(cell, column) for cell, column in zip(row, below.values(), strict=True) if cell]
    named = sum(plain_name(cell) in own for cell, _ in cells)
    if named > 1 or sum(languages.language_of(cell) is not None for cell, _ in cells) > 1:
        return headed
    if table.former:
        unlike = targets and not known_classes(row, list(labels)) and _is_unlike(cells, numbered)
        is_header = named or unlike
    else:
        recurs = any(cell in column.values or cell in labels for cell, column in cells)
        unlike = _is_unlike(cells, numbered and targets) or _are_names(cells, numbered, pairs)
        is_header = not recurs and (named or unlike)
    if is_header:
        return headed
    is_title = all(len(top[place]) < len(row) for place in rows if place < first)
    return dataclasses.replace(table, skipped=first if is_title else 0)


def could_be_name(cell: str) -> bool:
    spelled = re.fullmatch(r"\w[\w()-]{0,29}(?: [\w()-]{1,20})?", cell)
    return bool(spelled) and as_number(cell) is None and not unlabelled([cell])


def stands_alone(cell: str, column: Column) -> bool:
    """Whether it does not recur, where all but one label in hundreds do."""
    rare = sum(count == 1 for count in collections.Counter(column.cells).values())
    repeats = len(column.cells) >= max(10, 200 * rare + 1)
    return repeats and cell not in column.values and not unlabelled([cell])


def _is_full(row: list[str]) -> bool:
    """A title fills one cell at most, though so does pandas' header of an index and one column."""
    return sum(map(bool, row)) > 1 or bool(row[-1] and not row[0])


def _are_places(row: list[str]) -> bool:
    """Whether it is what pandas calls columns that have no names."""
    cells = row[not row[0] :] if row else []
    return len(cells) > 1 and cells == [str(place) for place in range(len(cells))]


def _is_unlike(cells: list[tuple[str, Column]], numbered: bool) -> bool:
    """Whether it has a name above numbers, or above labels that repeat beside sentences."""
    alone = any(as_number(cell) is None and stands_alone(cell, column) for cell, column in cells)
    if not all(could_be_name(cell) for cell, _ in cells):
        return alone and numbered
    columns = [column for _, column in cells if column.cells]
    numbers = any(column.is_numbers or column.is_flags for column in columns)
    return numbers or (alone and any(map(_is_sentences, columns)))


def _are_names(cells: list[tuple[str, Column]], numbered: bool, pairs: bool) -> bool:
    """Whether two are known as names; or they stand above tags, or above sentences with another sign."""
    if not all(could_be_name(cell.removesuffix(":")) for cell, _ in cells):
        return False
    known = sum(bool(_NAME.fullmatch(plain_name(cell)) or "_" in cell) for cell, _ in cells)
    sentences = any(_is_sentences(column) for _, column in cells)
    words = numbered and not any(" " in cell for cell, _ in cells)
    tags = any(_is_tags(c.values) and not _is_tags({cell, *c.values}) for cell, c in cells)
    return known > 1 or tags or (sentences and (known > 0 or words or pairs))


def _is_tags(values: Collection[str]) -> bool:
    return len(values) > 1 and {value for value in values if not has_prefix(value)} == {"O"}


def _is_sentences(column: Column) -> bool:
    names = sum(could_be_name(c) or (" " not in c and c.isascii()) for c in column.cells)
    return 4 * names < len(column.cells)
