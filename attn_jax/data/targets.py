"""Tables of texts, or pairs of texts, with a number or with any number of labels."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence

from attn_jax.config import DataConfig
from attn_jax.data.label_columns import (
    CURE,
    USUAL_NAMES,
    named_columns,
    text_columns,
    unnamed_targets,
)
from attn_jax.data.labels import as_number, unlabelled
from attn_jax.data.matching import Columns, as_in_training, could_be_name
from attn_jax.data.splits import Split
from attn_jax.data.tables import TABLE_SUFFIXES, Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

SUFFIXES = (*TABLE_SUFFIXES, ".txt")
_USUAL_SCORES = ("score", "label", "labels", "target", "rating", "stars")
SCORE_NAMES = (*_USUAL_SCORES, "similarity", "similarity_score", "relatedness_score")
_SET_NAMES = ("labels", "label", "tags", "categories", "topics", "classes", "genres")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}


def file_scored(path: PathLike, data: DataConfig, trained_on: DataConfig | None) -> Split:
    """Records of one or two texts and a float, which is NaN in a row that is marked as having none."""
    table, columns, guess = as_in_training(path, data, trained_on, SUFFIXES, _score_columns)
    commas = [cell for cell in table.cells(columns[-1]) if re.fullmatch(r"[+-]?\d+,\d+", cell)]
    decimal_comma = not all(map(_THOUSANDS.fullmatch, commas))

    def read() -> Iterator[tuple]:
        for line, (*texts, cell) in table.select(columns):
            if unlabelled([cell.strip()], ["0"]):
                yield *texts, math.nan
            elif (number := _number(cell)) is None or abs(number) > 1e30:
                raise UserError(
                    f"{path}, line {line}, has {cell[:40]!r} where a number is due. Correct it, or "
                    "choose another column with data.label."
                )
            elif _THOUSANDS.fullmatch(cell.strip()) and not decimal_comma:
                raise UserError(
                    f"{path}, line {line}, has {cell.strip()}, whose comma may mark thousands or a "
                    "fraction. Write the number without it, or with a point."
                )
            else:
                yield *texts, number

    return _split(
        table, columns, read, table.note({"text": columns[:-1], "numbers": columns[-1:]}) + guess
    )


def file_multi_labelled(path: PathLike, data: DataConfig, trained_on: DataConfig | None) -> Split:
    """Records of one or two texts and a tuple of labels, from one cell or from a 0 or 1 for each."""
    table, columns, guess = as_in_training(path, data, trained_on, SUFFIXES, _set_columns)
    marks = [column for column in columns if _is_flags(table, column)] if table.header else []
    marks = marks if len(marks) > 1 else columns[-1:]
    texts = [column for column in columns if column not in marks]
    lists = [_items(cell) or [] for cell in table.cells(marks[0])]
    # [0, 1, 0] marks the second label, and [0, 1] in lists of many lengths names the first two.
    dense = len({len(items) for items in lists}) == 1 and any(
        len(set(items)) < len(items) for items in lists
    )
    dense = dense and all(item.lower() in _FLAGS for items in lists for item in items)

    def read() -> Iterator[tuple]:
        for line, cells in table.select([*texts, *marks], listing=marks):
            own, names = cells[len(texts) :], list(map(table.name, marks))
            items = own if len(marks) > 1 else _items(own[0])
            if items is not None and (dense or len(marks) > 1):
                flags = [_FLAGS.get(item.strip().lower() or "0") for item in items]
                names = names if len(marks) > 1 else list(map(str, range(len(lists[0]))))
                whole = None not in flags and len(flags) == len(names)
                items = (
                    [name for name, flag in zip(names, flags, strict=True) if flag]
                    if whole
                    else None
                )
            if items is None:
                wanted = (
                    "a 0 or a 1 for each label" if dense or len(marks) > 1 else "a list of labels"
                )
                raise UserError(
                    f"{path}, line {line}, has {', '.join(own)[:60]!r} where {wanted} is due."
                )
            yield *cells[: len(texts)], tuple(items)

    return _split(table, columns, read, table.note({"text": texts, "labels": marks}) + guess)


def _split(
    table: Table, columns: list[int], read: Callable[[], Iterator[tuple]], note: str
) -> Split:
    settings = (columns, table.header, table.encoding)
    return Split(str(table.path), read, [as_path(table.path)], settings, [note])


def _score_columns(path: PathLike, data: DataConfig) -> Columns:
    def is_numbers(table: Table, column: int) -> bool:
        cells = table.cells(column)
        return 2 * sum(_number(cell) is not None for cell in cells) >= len(cells) > 0

    table, guess = _open(path, data, SCORE_NAMES, is_numbers)
    texts = list(map(table.column, data.columns))
    if data.label:
        return _with_texts(table, texts, [table.column(data.label)], guess)
    found = [c for c in named_columns(table, SCORE_NAMES, texts) if is_numbers(table, c)]
    found = found or [c for c in unnamed_targets(table, texts) if is_numbers(table, c)]
    return _with_texts(table, texts, [_only(table, found, "numbers")], guess)


def _set_columns(path: PathLike, data: DataConfig) -> Columns:
    table, guess = _open(path, data, _SET_NAMES, _is_flags)
    texts = list(map(table.column, data.columns))
    if data.label:
        names = [data.label] if table.find(data.label) is not None else data.label.split(",")
        marks = [table.column(name.strip()) for name in names]
        if len(marks) > 1 and not (table.header and all(_is_flags(table, c) for c in marks)):
            raise UserError(
                f"Several columns of labels in {path} need names, and a 0 or 1 in each row."
            )
        return _with_texts(table, texts, marks, guess)
    others, found = unnamed_targets(table, texts), named_columns(table, _SET_NAMES, texts)
    if not found and len(flags := [c for c in others if _is_flags(table, c)]) > 1:
        if not table.header:
            raise UserError(f"{path} has a column for each label. Name them in a header.")
        return _with_texts(table, texts, flags, guess)
    if not found and len(others) > 1 and not texts:
        others.remove(max(others, key=lambda column: _likeness_to_text(table.cells(column))))
    return _with_texts(table, texts, [_only(table, found or others, "labels")], guess)


def _open(
    path: PathLike, data: DataConfig, names: Sequence[str], fits: Callable[[Table, int], bool]
) -> tuple[Table, str]:
    """A first row of names is a header too where it stands above a column of numbers that `fits`."""
    if len(data.columns) > 2:
        raise UserError(f"This task takes one or two data.columns, not {len(data.columns)}.")
    given = [
        name
        for name in (*data.columns, *(data.label or "").split(","))
        if name and not name.isdecimal()
    ]
    table, guess = Table.open(path, [*given, *names, *USUAL_NAMES], encoding=data.encoding), ""
    first = table.first_row
    if table.header is None and all(
        could_be_name(cell) and _number(cell) is None for cell in first
    ):
        headed = Table.open(path, first, encoding=data.encoding)
        if any(fits(headed, column) for column in range(headed.width)):
            table, guess = headed, " Its first row is taken for a header, since it has no number."
    if not table.sample:
        raise UserError(f"{path} has no examples below its header.")
    table.check_has_columns()
    return table, guess


def _with_texts(table: Table, texts: list[int], targets: list[int], guess: str) -> Columns:
    if shared := set(texts) & set(targets):
        raise UserError(
            f"In {table.path}, {table.listing([*shared])} would be both text and label. {CURE}"
        )
    return Columns(
        table, [*(texts or text_columns(table, targets[0], targets[1:])), *targets], guess
    )


def _only(table: Table, columns: list[int], what: str) -> int:
    if len(columns) != 1:
        place = f"could be in {table.listing(columns, 'or')}" if columns else "are in no column"
        raise UserError(f"The {what} of {table.path} {place}. {CURE}")
    return columns[0]


def _likeness_to_text(cells: list[str]) -> tuple[float, int]:
    """Labels repeat more than the clauses of texts do, and failing that they are shorter."""
    items = [item for cell in cells for item in _items(cell) or [cell]]
    return round(len(set(items)) / len(items), 1), sum(map(len, cells))


def _is_flags(table: Table, column: int) -> bool:
    cells = table.cells(column)
    return 2 * sum(cell.lower() in _FLAGS for cell in cells) > max(
        len(cells), 2 * len(set(cells)) - 8
    )


def _number(cell: str) -> float | None:
    spelled = re.sub(r"^([+-]?\d+),(\d+)$", r"\1.\2", cell.strip())
    number = as_number(re.sub(r"(?<=\d)[eE](?=\d)", "e+", spelled))
    return None if number is None else float(number)


def _items(cell: str) -> list[str] | None:
    """A list as JSON or Python writes it, or labels with commas, semicolons or bars between."""
    if not (cell := cell.strip()).startswith("["):
        return [item for item in map(str.strip, re.split("[,;|]", cell)) if item]
    for parse in (json.loads, ast.literal_eval):
        try:
            items = parse(cell)
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            continue
        if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
            return [str(item).strip() for item in items]
    return None
