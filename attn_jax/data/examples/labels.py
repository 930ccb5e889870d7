"""From labels as a file spells them to the classes of a model."""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal

from attn_jax.data.cache import remembered
from attn_jax.data.files.cells import as_cell, as_number
from attn_jax.data.files.splits import Split
from attn_jax.data.files.tables import Column, Table
from attn_jax.errors import UserError

_MOST_LABELS = 10_000
_MOST_HALF_STEPS = 11  # ratings from 0 to 5
# What people and programs write for "no label".
_NO_LABEL_WORDS = frozenset({"", "n/a", "#n/a", "nan", "null"})
_NO_LABEL_SIGNS = frozenset({"-", "--", "–", "—", "?"})

Counts = Mapping[str, int]
"""How many rows have each spelling."""


def count_labels(split: Split, owner: object, field: int = -1) -> Counts:
    """Of the label, or the labels, in this field of each record. No label counts as the empty one."""

    def count() -> Counts:
        targets = ("" if record[field] is None else record[field] for record in split)
        return collections.Counter(n for t in targets for n in ([t] if isinstance(t, str) else t))

    return collections.Counter(remembered(split, ("labels", field), count, owner))


def spelled(value: object, classes: Sequence[str] = ()) -> str:
    """A label, as every format gives it. With the file's own `classes`, a number is one of those."""
    name = str(as_cell(value)).strip()
    if classes and (number := as_number(name)) is not None and number < len(classes):
        return classes[int(number)] if number >= 0 else ""
    return name.capitalize() if name in ("true", "false", "TRUE", "FALSE") else name


def own_classes(table: Table, targets: Sequence[str], labels: Sequence[str]) -> Sequence[str]:
    """The file's names for its numbers, unless the model's `labels` are altogether others."""
    names = table.survey.classes.get("".join(targets), ())
    return () if table.former or (labels and not known_classes(names, labels)) else names


def holds_numbers(column: Column) -> bool:
    """Whether some cell is a class's number, or a list of such."""
    return any(re.fullmatch(r"[\[+]?\d[\d\s\],;|.]*", value) for value in column.values)


def unlabelled(names: Collection[str], labels: Sequence[str] = ()) -> set[str]:
    """Those of a file's `names` that mark a row as having no label. None of `labels` does."""
    known = set(map(_meaning, labels))
    meanings = {*map(_meaning, names), *known} - _NO_LABEL_WORDS - _NO_LABEL_SIGNS - {Decimal(-1)}
    marks = set[str | Decimal](_NO_LABEL_WORDS)
    if not any(isinstance(meaning, Decimal) for meaning in meanings):
        marks.add(Decimal(-1))
    if all(re.search(r"\w", str(meaning)) for meaning in meanings):  # beside +, - is a label
        marks |= _NO_LABEL_SIGNS
    marks -= known
    return {name for name in names if _meaning(name) in marks}


def find_labels(counts: Counts, split: Split, *, guessed: bool) -> tuple[str, ...]:
    """A training file's classes, each named by its commonest spelling. Refuses what are none."""
    if split.classes:
        return split.classes
    source, marks, commonest = split.name, unlabelled(counts), dict[str | Decimal, str]()
    for name, _ in collections.Counter(counts).most_common():
        if name not in marks:
            first = commonest.setdefault(_meaning(name), name)
            rests = {unicodedata.normalize("NFKC", each)[1:] for each in (first, name)}
            if len(rests) > 1 and as_number(name) is None:
                raise UserError(
                    f"{source} has the labels {first[:60]!r} and {name[:60]!r}, which may be one "
                    "class or two. List the classes in task.labels, with one of these or with both."
                )
    labels, rows = sorted(commonest.values()), sum(counts[name] for name in counts.keys() - marks)
    found = f"{source} has {len(labels):,} different label(s) in {rows:,} rows"
    examples = ", ".join(label[:40] for label in list(commonest.values())[:3])
    if _are_scores(commonest):
        raise UserError(
            f"{found}, such as {examples}, which look like scores and not like classes. To learn "
            "them, set task.kind=regression. Or round or group them, choose another column with "
            "data.label, or list them all in task.labels."
        )
    if guessed and rows > 10 and len(labels) > 0.9 * rows:
        raise UserError(
            f"{found}, such as {examples}. A column that hardly repeats holds ids or texts: name "
            "the column of labels with data.label."
        )
    words = [label for label in labels if as_number(label) is None]
    if rows > 10 and len(labels) - len(words) >= 2 and words and words == _lone(counts, words):
        raise UserError(
            f"{source} has the label {words[0][:60]!r} in one row, among labels that are numbers. "
            "Correct or delete that row, or list all labels in task.labels."
        )
    for mark in sorted(mark for mark in marks if mark and _meaning(mark) in _NO_LABEL_WORDS):
        if words and counts[mark] >= max(2, min(counts[label] for label in labels) / 10):
            raise UserError(
                f"{source} has {mark!r} in {counts[mark]:,} rows, which may be a class or mean no "
                "label. List the classes in task.labels: with it, or without it to leave them out."
            )
    check_count(labels, source, marks)
    # Stored runs depend on this order, in which +1 comes before -1.
    return tuple(sorted(labels, key=int if all(map(str.isdecimal, labels)) else str))


def check_count(labels: Sequence[str], source: str, marks: Collection[str] = ()) -> None:
    if not 2 <= len(labels) <= _MOST_LABELS:
        left_out = f" Rows marked {_quoted(marks)} count only if task.labels says so." * bool(marks)
        raise UserError(
            f"{source} has {len(labels):,} different label(s), and there must be from 2 to "
            f"{_MOST_LABELS:,}. data.label chooses their column.{left_out}"
        )


def known_classes(
    names: Iterable[str], labels: Sequence[str], numbered: Sequence[str] = ()
) -> dict[str, int]:
    """The class of each name that has one. The number n stands for the label `numbered[n]`."""
    classes = dict[str | Decimal, int]()
    # Exact spellings come last and win, so that `labels` can keep 1.1 and 1.10 apart.
    for spell in (_meaning, str):
        classes |= {spell(label): place for place, label in enumerate(labels)}
    for number, name in enumerate(numbered or [f"LABEL_{n}" for n in range(len(labels))]):
        if (place := classes.get(name, classes.get(_meaning(name)))) is not None:
            classes.setdefault(Decimal(number), place)
    found = {name: classes.get(name, classes.get(_meaning(name))) for name in names}
    return {name: place for name, place in found.items() if place is not None}


def classes_of(counts: Counts, labels: Sequence[str], split: Split) -> dict[str, int]:
    """The class of every name but those that mark a row as unlabelled."""
    source, marks = split.name, unlabelled(counts, labels)
    classes = known_classes(counts, labels, split.classes)
    if unknown := [name for name in counts if name not in classes and name not in marks]:
        listing = ",".join(labels[:20])
        cure = "Correct it, list all labels in task.labels, or choose other columns with "
        cure += "data.label and data.columns."
        if unknown[0].isdecimal() and all(as_number(label) is None for label in labels):
            cure = "Say what 0, 1, ... stand for, in their order, with data.classes (--classes, to "
            cure += f"evaluate). If that is the model's own order, it is {listing}."
        raise UserError(
            f"{source} has the label {unknown[0][:60]!r}, which is not one of the model's: "
            f"{', '.join(labels[:20])}. {cure}"
        )
    if not classes:
        raise UserError(f"{source} has no {'labelled ' if counts else ''}examples.")
    return classes


def notes_on(
    counts: Counts, classes: Mapping[str, int], labels: Sequence[str], source: str
) -> list[str]:
    """What was left out, and what was read as a label that is spelled otherwise."""
    notes = []
    if marks := counts.keys() - classes.keys():
        notes.append(
            f"{source}: left out {sum(counts[name] for name in marks):,} row(s) marked "
            f"{_quoted(marks)}, which have no label. task.labels can make a class of such a mark."
        )
    respelled = [
        f"{name} as {labels[place]} in {counts[name]:,} row(s)"
        for name, place in classes.items()
        if name != labels[place]
    ]
    if respelled:
        notes.append(f"{source}: read {', '.join(respelled[:6])}{', ...' * (len(respelled) > 6)}.")
    return notes


def note_on_lone(counts: Counts, labels: Sequence[str], source: str) -> list[str]:
    """A class of one row is often a slip, a second header or a row of totals."""
    lone = _lone(counts, labels)
    listing = ", ".join(repr(label[:40]) for label in lone[:5])
    return [f"{source}: {len(lone):,} label(s) have one row only, such as {listing}."] * bool(lone)


def _lone(counts: Counts, labels: Sequence[str]) -> list[str]:
    rows = collections.Counter[str | Decimal]()
    for name, count in counts.items():
        rows[_meaning(name)] += count
    return [label for label in labels if rows[_meaning(label)] == 1]


def _meaning(name: str) -> str | Decimal:
    number = as_number(name)
    return (
        number
        if number is not None
        else unicodedata.normalize("NFKC", name.casefold()).removesuffix("." * name[:1].isalpha())
    )


def _are_scores(meanings: Collection[str | Decimal]) -> bool:
    """Numbers with fractions, except for a few in steps of a half, such as stars."""
    numbers = [float(meaning) for meaning in meanings if isinstance(meaning, Decimal)]
    step = 0.5 if len(numbers) <= _MOST_HALF_STEPS else 1
    return 2 * len(numbers) > len(meanings) and any(number % step for number in numbers)


def _quoted(names: Iterable[str]) -> str:
    return " or ".join(repr(name) if name else "as missing" for name in sorted(names))
