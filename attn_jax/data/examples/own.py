"""The rows of any source as they are, for a task of the user's own."""

from typing import Any

from attn_jax.config import DataConfig
from attn_jax.data.examples.roles import Roles
from attn_jax.data.files.finding import find_files
from attn_jax.data.files.records import TABLE_SUFFIXES, plain_suffix, read_records
from attn_jax.data.files.text import read_texts
from attn_jax.storage import PathLike, as_path


class _Own(Roles):
    text_names = (("text", "label"),)


def read_rows(data: DataConfig, split: str) -> list[Any]:
    """Records as they are, with tuples for lists; dictionaries of a table with a header; or lines."""
    is_file = "/" in split and as_path(split).exists() and not as_path(split).is_dir()
    files = [as_path(split)] if is_file else find_files(data, split, _Own.suffixes)
    return [row for file in files for row in _rows(file, data, training=split == data.train)]


def _rows(path: PathLike, data: DataConfig, *, training: bool) -> list[Any]:
    if (suffix := plain_suffix(path)) not in TABLE_SUFFIXES:
        return list(read_texts(path, encoding=data.encoding))
    if suffix not in (".csv", ".tsv") and (suffix, data.edition) != (".json", 1):
        rows = (row for _, row in read_records(path, data.encoding))
        return [tuple(row) if isinstance(row, list) else row for row in rows]
    table = _Own().table(path, data, (), training=training)
    cells = (row for _, row in table.select([str(n + 1) for n in range(len(table.names))]))
    names = [
        name for name in (*data.columns, data.label or "", "text", "label") if not name.isdecimal()
    ]
    if table.header and (table.survey.keys or any(map(table.find, filter(None, names)))):
        return [dict(zip(table.header, row, strict=True)) for row in cells]
    return list(map(tuple, cells))
