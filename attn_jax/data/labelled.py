"""Texts or pairs of texts with a label, from a table or from TFDS."""

import collections
import functools
from collections.abc import Iterator, Sequence

from attn_jax.config import DataConfig
from attn_jax.data import tfds
from attn_jax.data.conll import refuse_conll
from attn_jax.data.label_columns import CURE, TEXT_NAMES, USUAL_NAMES, label_column, text_columns
from attn_jax.data.labels import as_number, known_classes, unlabelled
from attn_jax.data.matching import Columns, as_in_training, could_be_name
from attn_jax.data.splits import Split, find_split
from attn_jax.data.tables import TABLE_SUFFIXES, Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

_SUFFIXES = (*TABLE_SUFFIXES, ".txt")


def open_labelled(data: DataConfig, split: str, labels: Sequence[str] = ()) -> Split:
    """(text, label) or (text, text, label) records. Known `labels` help to find their column."""
    if len(data.columns) > 2:
        raise UserError(f"Classification takes one or two data.columns, not {len(data.columns)}.")
    if data.path is not None or data.tfds is None:
        path = find_split(data, split, _SUFFIXES)
        if split == data.train:
            return _records(_columns(path, data, labels, training=True))
        return file_labelled(path, data, labels, trained_on=data)
    texts, classes = tfds.feature_names(data.tfds)
    known = next((names for names in TEXT_NAMES if set(names) <= set(texts)), texts)
    if not (1 <= len(data.columns or known) <= 2 and (data.label or len(classes) == 1)):
        raise UserError(f"{data.tfds} has the texts {texts} and the labels {classes}. {CURE}")
    return tfds.open_split(data.tfds, split, (*(data.columns or known), data.label or classes[0]))


def file_labelled(
    path: PathLike, data: DataConfig, labels: Sequence[str], *, trained_on: DataConfig | None
) -> Split:
    """A table to score, whose columns are named like those of `trained_on` or else found anew."""
    scoring, training = (
        functools.partial(_columns, labels=labels, training=t) for t in (False, True)
    )
    return _records(
        as_in_training(path, data, trained_on, _SUFFIXES, scoring, choose_for_training=training)
    )


def _records(found: Columns) -> Split:
    table, columns, guess = found

    def read() -> Iterator[tuple[str, ...]]:
        for line, (*texts, name) in table.select(columns):
            if not name.strip():
                raise UserError(
                    f"{table.path}, line {line}, has no label. Give it one, or delete it."
                )
            yield *texts, name.strip()

    note = table.note({"text": columns[:-1], "labels": columns[-1:]}) + guess
    settings = (columns, table.header, table.encoding)
    return Split(str(table.path), read, [as_path(table.path)], settings, [note])


def _columns(path: PathLike, data: DataConfig, labels: Sequence[str], *, training: bool) -> Columns:
    refuse_conll(path, data.encoding, labels)
    named = [name for name in (*data.columns, data.label) if name and not name.isdecimal()]
    table = Table.open(path, named or USUAL_NAMES, encoding=data.encoding)
    if not table.sample:
        raise UserError(f"{path} has no examples below its header.")
    table.check_has_columns()
    texts = list(map(table.column, data.columns))
    label = table.column(data.label) if data.label else label_column(table, texts, labels)
    guess = ""
    if table.header is None and _starts_with_names(table, label, labels, training):
        if not data.label:
            raise UserError(
                f"{path} seems to have a header, {table.first_row}, of unusual names. {CURE} "
                "If that row is an example, check its label: no other has it."
            )
        table = Table.open(path, table.first_row, encoding=data.encoding)
        guess = " Its first row is taken for a header, since it is unlike the others."
    if label in texts:
        raise UserError(f"In {path}, {table.listing([label])} would be both text and label. {CURE}")
    return Columns(table, [*(texts or text_columns(table, label)), label], guess)


def _starts_with_names(table: Table, label: int, labels: Sequence[str], training: bool) -> bool:
    """Whether only the first row has a label of its own, or a word in a column of numbers."""
    cells = table.cells(label)
    if len(cells) < 3 or cells[0] in unlabelled(cells):
        return False
    lonely = [name for name, count in collections.Counter(cells).items() if count == 1]
    stands_alone = len(cells) > 10 and lonely == cells[:1]
    if known_classes(cells[:1], labels):
        return stands_alone and training  # a resumed run knows its labels, and must read as before
    named = all(could_be_name(cell) for cell in table.first_row if cell.strip())
    return stands_alone or (
        named
        and any(
            len(column) > 2 and [cell for cell in column if as_number(cell) is None] == column[:1]
            for column in map(table.cells, range(table.width))
        )
    )
