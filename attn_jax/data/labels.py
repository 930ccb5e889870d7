"""From labels as a file spells them to the classes of a model."""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal

from attn_jax.errors import UserError

_MOST_LABELS = 10_000
_MOST_HALF_STEPS = 11  # ratings from 0 to 5
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*|,\d\d?)?|\.\d+)(?:e[+-]\d{1,3})?", re.IGNORECASE)
# What people and programs write for "no label". TFDS's -1 arrives as "".
_NO_LABEL_WORDS = frozenset({"", "n/a", "#n/a", "nan", "null"})
_NO_LABEL_SIGNS = frozenset({"-", "--", "–", "—", "?"})

Counts = Mapping[str, int]
"""How many rows have each spelling."""


def as_number(text: str) -> Decimal | None:
    """The number that a cell spells, if any.

    >>> [as_number(text) for text in ("+1", "1.0", "−1", "one")]
    [Decimal('1'), Decimal('1.0'), Decimal('-1'), None]
    """
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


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


def find_labels(counts: Counts, source: str, *, guessed: bool) -> tuple[str, ...]:
    """A training file's classes, each named by its commonest spelling. Refuses what are none."""
    marks, commonest = unlabelled(counts), dict[str | Decimal, str]()
    for name, _ in collections.Counter(counts).most_common():
        if name not in marks:
            commonest.setdefault(_meaning(name), name)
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
    check_count(labels, source, marks)
    # Stored runs depend on this order, in which +1 comes before -1.
    return tuple(sorted(labels, key=int if all(map(str.isdecimal, labels)) else str))


def check_count(labels: Sequence[str], source: str, marks: Collection[str] = ()) -> None:
    if not 2 <= len(labels) <= _MOST_LABELS:
        left_out = f" {_quoted(marks)} counts only if task.labels names it." if marks else ""
        raise UserError(
            f"{source} has {len(labels):,} different label(s), and there must be from 2 to "
            f"{_MOST_LABELS:,}. data.label chooses their column.{left_out}"
        )


def known_classes(names: Iterable[str], labels: Sequence[str]) -> dict[str, int]:
    """The class of each name that has one. A number is a class's place only if no label is one."""
    classes = dict[str | Decimal, int]()
    if all(as_number(label) is None for label in labels):
        classes |= {Decimal(place): place for place in range(len(labels))}
    # Exact spellings come first, so that `labels` can keep 1.1 and 1.10 apart.
    for spell in (_meaning, str):
        classes |= {spell(label): place for place, label in enumerate(labels)}
    found = {name: classes.get(name, classes.get(_meaning(name))) for name in names}
    return {name: place for name, place in found.items() if place is not None}


def classes_of(counts: Counts, labels: Sequence[str], source: str) -> dict[str, int]:
    """The class of every name but those that mark a row as unlabelled."""
    classes, marks = known_classes(counts, labels), unlabelled(counts, labels)
    if unknown := [name for name in counts if name not in classes and name not in marks]:
        raise UserError(
            f"{source} has the label {unknown[0][:60]!r}, which is not one of the model's: "
            f"{', '.join(labels[:20])}. Correct it, list all labels in task.labels, or choose "
            "other columns with data.label and data.columns."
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
            f"{_quoted(marks)}, as unlabelled. task.labels can make a class of such a mark."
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
    return unicodedata.normalize("NFC", name.casefold()) if number is None else number


def _are_scores(meanings: Collection[str | Decimal]) -> bool:
    """Numbers with fractions, except for a few in steps of a half, such as stars."""
    numbers = [float(meaning) for meaning in meanings if isinstance(meaning, Decimal)]
    step = 0.5 if len(numbers) <= _MOST_HALF_STEPS else 1
    return 2 * len(numbers) > len(meanings) and any(number % step for number in numbers)


def _quoted(names: Iterable[str]) -> str:
    return " or ".join(repr(name or "-1") for name in sorted(names))
