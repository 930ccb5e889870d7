"""Texts, or pairs of texts, with a label, a number, or any number of labels."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attn_jax.config import DataConfig
from attn_jax.data.corpora import tfds
from attn_jax.data.examples.headers import stands_alone
from attn_jax.data.examples.labels import known_classes, own_classes, spelled, unlabelled
from attn_jax.data.examples.resolver import CURE, LABEL_NAMES, Found, named, only, unclaimed
from attn_jax.data.examples.roles import PAIR_NAMES, Roles
from attn_jax.data.files.cells import Cell, as_list, as_number
from attn_jax.data.files.conll import looks_tagged
from attn_jax.data.files.splits import Split
from attn_jax.data.files.tables import FLAGS, Column, Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike

# These may as well be facts about a text that nobody wants to predict.
_LIKELY_NAMES = ("class", "category", "sentiment", "target")
_SECOND_TEXTS = ("text_pair", "text2", "text_b", "sentence_pair", "sentence2", "hypothesis")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class _Texts(Roles):
    text_names = (*PAIR_NAMES, ("text",), ("sentence",), ("review",))

    def named_texts(self, table: Table, data: DataConfig) -> list[str]:
        found = super().named_texts(table, data)
        if len(found) != 1 or table.former:
            return found
        return [*named(table, ["query", "question"]), *found, *named(table, _SECOND_TEXTS)][:2]

    def rows(self, table: Table, found: Found) -> Iterator[tuple[str, list[Any], list[Cell]]]:
        """The place, the texts and the targets of each."""
        lists, count = found.targets * self.several_targets, len(found.texts)
        for where, cells in table.select([*found.texts, *found.targets], lists=lists):
            texts = cells[:count] if table.former else [str(text).strip() for text in cells[:count]]
            yield where, texts, cells[count:]


class Labelled(_Texts):
    """(*texts, label) records. The label is empty in a row that has none."""

    target_names = (*LABEL_NAMES, *_LIKELY_NAMES)

    def open(self, data: DataConfig, split: str, labels: Sequence[str] = ()) -> Split:
        if data.path is not None or data.tfds is None:
            return super().open(data, split, labels)
        texts, classes = tfds.feature_names(data.tfds)
        known = next((names for names in self.text_names if set(names) <= set(texts)), texts)
        if len(data.columns or known) not in self.counts or not (data.label or len(classes) == 1):
            raise UserError(f"{data.tfds} has the texts {texts} and the labels {classes}. {CURE}")
        features = (*(data.columns or known), data.label or classes[0])
        found = tfds.open_split(data.tfds, split, features)
        return dataclasses.replace(found, texts=len(features) - 1)

    def table(
        self, path: PathLike, data: DataConfig, labels: Sequence[str], *, training: bool
    ) -> Table:
        table = super().table(path, data, labels, training=training)
        if table.survey.keys is None and looks_tagged(table.survey.top, labels):
            raise UserError(
                f"{table.name} looks like a CoNLL file, with a word and its tag on each line. "
                "Classification needs a whole text and its label on each. To tag words, set "
                "task.kind=tagging. To classify single words all the same, list the tags in "
                "task.labels."
            )
        return table

    def guess_targets(self, table: Table, texts: list[str], labels: Sequence[str]) -> list[str]:
        others, columns = unclaimed(table, texts), table.columns
        tests: list[Callable[[Column], bool]] = [lambda column: _holds_labels(column, labels)]
        if sure := named(table, LABEL_NAMES, texts) or named(table, [*table.survey.classes], texts):
            found = sure
        elif likely := named(table, _LIKELY_NAMES, texts):
            found = [n for n in others if n in likely or columns[n].could_be_labels] or likely
        elif (found := others) and sum(bool(column.cells) for column in columns.values()) <= 3:
            longest = max((columns[n] for n in found), key=lambda c: sum(map(len, c.cells)))
            tests += [
                lambda column: column.rows_per_value > 1,
                lambda column: column.rows_per_value >= 2,
                lambda column: bool(texts) or column is not longest,
                lambda column: column.is_short,
                lambda column: len(column.values) > 1,
                lambda column: not column.is_ids,
            ]
        else:
            raise UserError(f"{table.name} has {table.listing()}, none named label. {CURE}")
        for test in tests:  # the weightiest first; one that no column passes tells nothing
            if len(found) > 1:
                found = [name for name in found if test(columns[name])] or found
        return only(table, found, "labels")

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        first, *rest = table.columns[found.targets[0]].cells or [""]
        is_guessed = not (table.header or table.survey.keys or table.former or data.label)
        if training and is_guessed and stands_alone(first, Column(rest)):
            raise UserError(
                f"{table.name} seems to have a header of unusual names, with {first[:60]!r}. {CURE} "
                "If that row is an example, check its label: no other has it."
            )

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        classes = own_classes(table, found.targets, labels)
        for _, texts, (cell,) in self.rows(table, found):
            yield *texts, spelled(cell, classes)


class Scored(_Texts):
    """(*texts, number) records. The number is NaN in a row that has none."""

    target_names = (
        *("score", "label", "labels", "target", "rating", "stars"),
        *("similarity", "similarity_score", "relatedness_score"),
    )
    nouns = ("text", "numbers")

    def guess_targets(self, table: Table, texts: list[str], labels: Sequence[str]) -> list[str]:
        choices = (named(table, self.target_names, texts), unclaimed(table, texts))
        usual, others = ([n for n in names if _has_numbers(table.columns[n])] for names in choices)
        return only(table, usual or others, "numbers")

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        values = table.columns[table.column(found.targets[0])].values
        commas = [value for value in values if re.fullmatch(r"[+-]?\d+,\d+", value)]
        decimal_comma = not all(map(_THOUSANDS.fullmatch, commas))
        classes = own_classes(table, found.targets, labels)
        total, count = 0.0, 0
        for where, texts, (value,) in self.rows(table, found):
            cell = str(value).strip()
            if unlabelled([cell], ["0"]) or not spelled(cell, classes):
                yield *texts, math.nan
            elif (number := _number(cell)) is None or abs(number) > 1e30:
                raise UserError(
                    f"{where}, has {cell[:40]!r} where a number is due. Correct it, or choose "
                    "another column with data.label."
                )
            elif _THOUSANDS.fullmatch(cell) and not decimal_comma:
                raise UserError(
                    f"{where}, has {cell}, whose comma may mark thousands or a fraction. Write the "
                    "number without it, or with a point."
                )
            elif count > 1 and _is_total(texts, number, total) and not table.former:
                raise UserError(f"{where}, holds the total of the rows above it. Delete it.")
            else:
                total, count = total + number, count + 1
                yield *texts, number


class MultiLabelled(_Texts):
    """(*texts, labels) records. In a column of lists, an empty cell is None: it has not even `[]`."""

    target_names = ("labels", "label", "tags", "categories", "topics", "classes", "genres")
    several_targets = True

    def guess_targets(self, table: Table, texts: list[str], labels: Sequence[str]) -> list[str]:
        others, found = unclaimed(table, texts), named(table, self.target_names, texts)
        if not found and len(flags := [n for n in others if table.columns[n].is_flags]) > 1:
            return flags
        if not found and len(others) > 1 and not texts:
            others.remove(max(others, key=lambda name: _likeness_to_text(table.columns[name])))
        return only(table, found or others, "labels")

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        if len(found.targets) > 1 and not table.header:
            raise UserError(f"{table.name} has a column for each label. Name them in a header.")

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        names, column = found.targets, table.columns[table.column(found.targets[0])]
        classes = own_classes(table, found.targets, labels)
        is_lists = column.mostly(lambda cell: cell[0] == "[") and not table.former
        marked = names if names[1:] else [] if classes else _marked_places(table, names[0], labels)
        for where, texts, own in self.rows(table, found):
            if is_lists and own == [""]:
                yield *texts, None
                continue
            items = list(map(spelled, own)) if names[1:] else _items(own[0], classes)
            flags = [FLAGS.get(item.lower() or "0") for item in items or ()]
            if items is None or (marked and None in flags):
                wanted = "a 0 or a 1 for each label" if marked else "a list of labels"
                raise UserError(f"{where}, has {str(own)[1:-1][:60]} where {wanted} is due.")
            yield *texts, tuple(itertools.compress(marked, flags) if marked else items)


def _holds_labels(column: Column, labels: Sequence[str]) -> bool:
    marks, classes = unlabelled(column.values, labels), known_classes(column.values, labels, labels)
    return 2 * sum(c in classes for c in column.cells) > sum(c not in marks for c in column.cells)


def _has_numbers(column: Column) -> bool:
    marks = unlabelled(column.values, ["0"])
    numbers = [_number(cell) is not None for cell in column.cells if cell not in marks]
    return 2 * sum(numbers) >= len(numbers) > 0


def _marked_places(table: Table, name: str, labels: Sequence[str]) -> list[str]:
    """The places of lists such as [0, 1, 0], which mark a label by its place. Else none.

    In lists of many lengths, or with other numbers, [0, 1] names the first two labels.
    """
    lengths, repeats = set[int](), False
    for _, (cell,) in table.select([name], lists=[name]):
        if cell == "":
            continue
        items = _items(cell) or []
        lengths.add(len(items))
        if len(lengths) > 1 or not all(item.lower() in FLAGS for item in items):
            return []
        repeats |= len(set(items)) < len(items)
    length = max(lengths, default=0)
    are_two = length == 2 and len(labels) <= 2 and not table.former
    return list(map(str, range(length))) if repeats or are_two else []


def _is_total(texts: list[str], number: float, total: float) -> bool:
    said = "".join(texts).lower().rstrip(":")
    return said in ("", "total", "sum") and total != 0 and math.isclose(number, total)


def _likeness_to_text(column: Column) -> tuple[float, int]:
    """Labels repeat more than the clauses of texts do, and failing that they are shorter."""
    items = [item for cell in column.cells for item in _items(cell) or [cell]]
    return round(len(set(items)) / len(items), 1), sum(map(len, column.cells))


def _number(cell: str) -> float | None:
    pointed = re.sub(r"^([+-]?\d+),(\d+)$", r"\1.\2", cell)
    number = as_number(re.sub(r"(?<=\d)[eE](?=\d)", "e+", pointed))
    return None if number is None else float(number)


def _items(cell: Cell, classes: Sequence[str] = ()) -> list[str] | None:
    """A list, or labels with commas, semicolons or bars between."""
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        return [spelled(item, classes) for item in re.split("[,;|]", cell) if item.strip()]
    items = as_list(cell)
    if items is None or any(isinstance(item, list | dict) for item in items):
        return None
    return [spelled(item, classes) for item in items]
