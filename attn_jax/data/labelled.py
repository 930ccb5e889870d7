"""Texts or pairs of texts with a label, from a table or from TFDS."""

import collections
from collections.abc import Iterator

from attn_jax import notices
from attn_jax.config import DataConfig
from attn_jax.data import tfds
from attn_jax.data.splits import Split, find_split
from attn_jax.data.tables import TABLE_SUFFIXES, Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

_LABEL_NAMES = ("label", "gold_label", "labels", "class", "category", "sentiment", "target")
_TEXT_NAMES = (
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
_CURE = "Name or number the columns with data.columns and data.label, as in data.columns=1 data.label=2."


def open_labelled(data: DataConfig, split: str) -> Split:
    """(text, label) or (text, text, label) records."""
    if len(data.columns) > 2:
        raise UserError(f"Classification takes one or two data.columns, not {len(data.columns)}.")
    if data.path is not None or data.tfds is None:
        return file_labelled(find_split(data, split, (*TABLE_SUFFIXES, ".txt")), data)
    texts, labels = tfds.feature_names(data.tfds)
    known = next((names for names in _TEXT_NAMES if set(names) <= set(texts)), texts)
    if not (1 <= len(data.columns or known) <= 2 and (data.label or len(labels) == 1)):
        raise UserError(f"{data.tfds} has the texts {texts} and the labels {labels}. {_CURE}")
    return tfds.open_split(data.tfds, split, (*(data.columns or known), data.label or labels[0]))


def file_labelled(path: PathLike, data: DataConfig) -> Split:
    named = [name for name in (*data.columns, data.label) if name and not name.isdecimal()]
    usual = [*_LABEL_NAMES, *(name for names in _TEXT_NAMES for name in names)]
    table = Table.open(path, named or usual, encoding=data.encoding)
    label = table.column(data.label) if data.label else _label_column(table)
    if table.header is None and _first_label_stands_alone(table, label):
        if not data.label:
            raise UserError(
                f"{path} seems to have a header, {table.sample[0]}, of unusual names. {_CURE}"
            )
        notices.say(f"The first row of {path} is taken for a header, since no other has its label.")
        table = Table.open(path, table.sample[0], encoding=data.encoding)
    columns = [
        *(map(table.column, data.columns) if data.columns else _text_columns(table, label)),
        label,
    ]

    def read() -> Iterator[tuple[str, ...]]:
        for line, (*texts, name) in table.select(columns):
            if not name.strip():
                raise UserError(f"{path}, line {line}, has no label. Give it one, or delete it.")
            yield *texts, name.strip()

    return Split(str(path), read, [as_path(path)], (columns, table.header, data.encoding))


def _label_column(table: Table) -> int:
    for name in _LABEL_NAMES:
        if (column := table.find(name)) is not None:
            return column
    rows = [row for row in table.sample if len(row) == table.width]
    if not (rows and 2 <= table.width <= 3):
        raise UserError(f"{table.path} has {table.width} column(s), none named label. {_CURE}")

    def unlike_labels(column: int) -> tuple[bool, int]:
        """They repeat, which ids do not, and are shorter than texts."""
        cells = [row[column] for row in rows]
        return len(set(cells)) == len(cells), sum(map(len, cells))

    return min((table.width - 1, 0), key=unlike_labels)


def _first_label_stands_alone(table: Table, column: int) -> bool:
    labels = [row[column].strip() for row in table.sample if column < len(row)]
    lonely = [name for name, count in collections.Counter(labels).items() if count == 1]
    return len(labels) > 10 and lonely == labels[:1]


def _text_columns(table: Table, label: int) -> list[int]:
    for names in _TEXT_NAMES:
        if None not in map(table.find, names):
            return [table.column(name) for name in names]
    others = [column for column in range(table.width) if column != label]
    others = [column for column in others if not table.is_numbers(column)]
    if not 1 <= len(others) <= 2 or len(others) == 2 < table.width - 1:
        raise UserError(f"It is not clear which columns of {table.path} are the text. {_CURE}")
    return others
