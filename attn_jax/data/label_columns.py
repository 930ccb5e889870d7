"""Which column of a table holds the labels, and which the texts, where the user has not said."""

import re
import statistics
from collections.abc import Callable, Collection, Sequence

from attn_jax.data.labels import as_number, known_classes, unlabelled
from attn_jax.data.tables import Table, plain_name
from attn_jax.errors import UserError

_SURE_NAMES = ("label", "gold_label", "labels")
# These may as well be facts about a text that nobody wants to predict.
_LIKELY_NAMES = ("class", "category", "sentiment", "target")
_ID_NAMES = ("", "#", "id", "idx", "index", "uid", "guid", "uuid", "unnamed:0")
TEXT_NAMES = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
    ("review",),
)
USUAL_NAMES = (*_SURE_NAMES, *_LIKELY_NAMES, *(name for names in TEXT_NAMES for name in names))
CURE = "Name or number the columns with data.columns and data.label, as in data.columns=1 data.label=2."


def label_column(table: Table, texts: Collection[int], labels: Sequence[str]) -> int:
    """The only column that can be it. `labels` are the model's, if they are known yet."""
    texts, filled = texts or _named_texts(table), _filled(table)
    others = [column for column in filled if column not in texts]
    sure, likely = (named_columns(table, names, texts) for names in (_SURE_NAMES, _LIKELY_NAMES))
    tests: list[Callable[[int], bool]] = [lambda c: _holds_labels(table.cells(c), labels)]
    if sure:
        columns = sure
    elif likely:
        columns = [c for c in others if c in likely or _could_be_labels(table, c)] or likely
    elif 2 <= len(filled) <= 3 and (columns := [c for c in others if not _is_named_id(table, c)]):
        longest = max(columns, key=lambda c: sum(map(len, table.cells(c))))
        tests += [
            lambda c: _rows_per_value(table.cells(c)) > 1,
            lambda c: _rows_per_value(table.cells(c)) >= 2,
            lambda c: bool(texts) or c != longest,
            lambda c: _are_short(table.cells(c)),
            table.varies,
            lambda c: not _are_ids(table.cells(c)),
        ]
    else:
        raise UserError(f"{table.path} has {table.listing()}, none named label. {CURE}")
    for test in tests:  # the weightiest first; one that no column passes tells nothing
        if len(columns) > 1:
            columns = list(filter(test, columns)) or columns
    if len(columns) > 1:
        choices = " or ".join(f"data.label={table.name(column)}" for column in columns)
        raise UserError(
            f"The labels of {table.path} could be in {table.listing(columns, 'or')}. Choose with "
            f"{choices} (--label, to evaluate)."
        )
    return columns[0]


def text_columns(table: Table, label: int, more_labels: Collection[int] = ()) -> list[int]:
    if (named := _named_texts(table)) and label not in named:
        return named
    columns = [
        column
        for column in _filled(table)
        if column not in (label, *more_labels)
        and not _is_named_id(table, column)
        and any(as_number(cell) is None for cell in table.cells(column))
    ]
    columns = [column for column in columns if not _are_ids(table.cells(column))] or columns
    # Beside sentences, a word or a topic may be half of a pair, or only a fact about the text.
    alike = len({_are_words(table.cells(c)) or _could_be_labels(table, c) for c in columns}) == 1
    if len(columns) == 1 or (
        len(columns) == 2 == len({*_filled(table)} - {label, *more_labels}) and alike
    ):
        return columns
    choices = (
        f": it could be in {table.listing(columns, 'or')}"
        if columns
        else f": {table.listing()} hold(s) none"
    )
    raise UserError(f"It is not clear which columns of {table.path} are the text{choices}. {CURE}")


def unnamed_targets(table: Table, texts: Collection[int]) -> list[int]:
    """The columns that are neither known to be texts nor to be ids."""

    def counts_rows(cells: list[str]) -> bool:
        return len(cells) > 2 and cells in ([str(n + k) for n in range(len(cells))] for k in (0, 1))

    texts = texts or _named_texts(table)
    others = [c for c in _filled(table) if c not in texts and not _is_named_id(table, c)]
    return [c for c in others if not (c == 0 and counts_rows(table.cells(c)))]


def _filled(table: Table) -> list[int]:
    return [column for column in range(table.width) if table.cells(column)]


def named_columns(table: Table, names: Sequence[str], taken: Collection[int]) -> list[int]:
    return sorted({c for c in map(table.find, names) if c is not None and c not in taken})


def _named_texts(table: Table) -> list[int]:
    names = next((names for names in TEXT_NAMES if None not in map(table.find, names)), ())
    return list(map(table.column, names))


def _is_named_id(table: Table, column: int) -> bool:
    named = table.header is not None and plain_name(table.header[column]) in _ID_NAMES
    return named and _rows_per_value(table.cells(column)) == 1 and _are_words(table.cells(column))


def _could_be_labels(table: Table, column: int) -> bool:
    cells = table.cells(column)
    return _rows_per_value(cells) >= 2 and _are_short(cells) and table.varies(column)


def _holds_labels(cells: list[str], labels: Sequence[str]) -> bool:
    marks, classes = unlabelled(cells, labels), known_classes(cells, labels)
    return 2 * sum(cell in classes for cell in cells) > sum(cell not in marks for cell in cells)


def _rows_per_value(cells: list[str]) -> float:
    return len(cells) / len(set(cells))


def _are_short(cells: list[str]) -> bool:
    # In bytes too, since Chinese has no spaces.
    words = statistics.mean(len(cell.split()) for cell in cells)
    return words < 3 and statistics.mean(len(cell.encode()) for cell in cells) <= 30


def _are_words(cells: list[str]) -> bool:
    return all(re.fullmatch(r"[!-~]+(?<![.!?])", cell) for cell in cells)


def _are_ids(cells: list[str]) -> bool:
    """Such as 7, r7, a hash or a date, and unlike 3.8."""
    if all(re.match(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[\d\s:.+TZ-]*$", cell) for cell in cells):
        return True
    codes = sum(bool(re.search(r"\d", cell)) and not re.match(r"-?\d*\.\d", cell) for cell in cells)
    return _rows_per_value(cells) == 1 and _are_words(cells) and codes >= 0.9 * len(cells)
