"""Rows in memory, as files in the cache; and any file of rows, for a task of the user's own.

Through files, rows in memory are read, checked, fingerprinted and resumed as any others are.
"""

import dataclasses
import hashlib
import json
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from attn_jax import notices
from attn_jax.config import DataConfig
from attn_jax.data.splits import find_split, spellings
from attn_jax.data.tables import TABLE_SUFFIXES, Table
from attn_jax.data.text import read_texts
from attn_jax.errors import UserError
from attn_jax.storage import as_path, cache_folder, check_cache_is_writable, replacing

_SPLITS = ("train", "validation", "test")


def stored(splits: Any, data: DataConfig, *, as_lines: bool, name: str = "data") -> DataConfig:
    """`data`, pointing at files that hold these splits: as lines of text, or else as JSON Lines."""
    if not isinstance(splits, Mapping):
        raise UserError(
            f'{name} must name its splits, as in {{"train": rows, "validation": rows}}.'
        )
    keys = {
        split: next((k for k in (getattr(data, split), *spellings(split)) if k in splits), None)
        for split in _SPLITS
    }
    if keys["train"] is None:
        raise UserError(
            f'{name} has no "train". It has {", ".join(map(repr, splits)) or "nothing"}.'
        )
    if others := [key for key in splits if key not in keys.values()]:
        notices.say(f"Not used: {', '.join(f'{name}[{key!r}]' for key in others)}.")
    check_cache_is_writable(root := cache_folder("rows"))
    files = {}
    for split, key in keys.items():
        if key is not None:
            rows = enumerate(_rows(splits[key], where := f"{name}[{key!r}]"))
            lines = (_line(row, data, as_lines, f"{where}[{place}]") for place, row in rows)
            files[split] = b"".join(lines)
    digests = [(split, hashlib.sha256(content).digest()) for split, content in files.items()]
    folder = root / hashlib.sha256(repr((digests, as_lines)).encode()).hexdigest()[:16]
    if not folder.exists():
        with replacing(folder, shared=True) as draft:
            draft.mkdir()
            for split, content in files.items():
                (draft / f"{split}.{'txt' if as_lines else 'jsonl'}").write_bytes(content)
    notices.say(f"The rows of {name} are the lines of the files in {folder}, which count from 1.")
    return dataclasses.replace(
        data,
        path=str(folder),
        train="train",
        validation=DataConfig().validation,
        test="test" if "test" in files else None,
        tfds=None,
        corpus=None,
        encoding=None,
    )


def read_rows(data: DataConfig, split: str) -> list[Any]:
    """JSON as it is, with tuples for lists; dictionaries of a table with a header; lines of text."""
    named = as_path(split)
    is_file = "/" in split and named.exists()
    path = named if is_file else find_split(data, split, (*TABLE_SUFFIXES, ".txt"))
    if {".jsonl", ".ndjson"} & set(path.suffixes):
        rows = []
        for number, line in enumerate(read_texts(path, encoding=data.encoding), 1):
            try:
                rows += [json.loads(line)] if line.strip() else []
            except (ValueError, RecursionError):
                raise UserError(f"{path}, line {number}, is not valid JSON.") from None
        return [tuple(row) if isinstance(row, list) else row for row in rows]
    if not set(TABLE_SUFFIXES) & set(path.suffixes):
        return list(read_texts(path, encoding=data.encoding))
    names = [name for name in (*data.columns, data.label) if name and not name.isdecimal()]
    table = Table.open(path, names or ("text", "label"), encoding=data.encoding)
    cells = (row for _, row in table.select(range(table.width)))
    return [
        dict(zip(table.header, row, strict=True)) if table.header else tuple(row) for row in cells
    ]


def _rows(rows: Any, name: str) -> Iterator[Any]:
    if hasattr(rows, "itertuples"):  # pandas
        named, values = any(isinstance(c, str) for c in rows.columns), rows.itertuples(False, None)
        return (
            (dict(zip(map(str, rows.columns), row, strict=True)) for row in values)
            if named
            else values
        )
    if hasattr(rows, "iter_rows"):  # Polars, which iterates over columns
        return rows.iter_rows(named=True)
    if isinstance(rows, Mapping) and all(map(_is_sequence, rows.values())):  # of columns
        if len({len(column) for column in rows.values()}) > 1:
            raise UserError(f"The columns of {name} differ in length.")
        return (dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True))
    if _is_sequence(rows):  # by index, since one that has only `__getitem__` may never end
        return iter(rows) if isinstance(rows, Iterable) else (rows[i] for i in range(len(rows)))
    if isinstance(rows, Iterator):
        return rows
    raise UserError(f"{name} must be a sequence of rows, not a {type(rows).__name__}.")


def _is_sequence(rows: Any) -> bool:
    """A set is none: its order, and so the run, would differ from one process to the next."""
    indexed = hasattr(rows, "__len__") and hasattr(rows, "__getitem__")
    return indexed and not isinstance(rows, str | bytes | Mapping)


def _line(row: Any, data: DataConfig, as_lines: bool, name: str) -> bytes:
    try:
        plain = _plain(row)
        if not as_lines:
            if not isinstance(plain, str | list | dict):
                raise TypeError
            return json.dumps(plain).encode() + b"\n"
        if isinstance(plain, dict):
            plain = plain[(*data.columns, "text")[0] if len(plain) > 1 else next(iter(plain))]
        (text,) = plain if isinstance(plain, list) else [plain]
        return text.removesuffix("\n").encode() + b"\n"
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError):
        wanted = 'a text, or have one under "text" or data.columns'
        wanted = wanted if as_lines else "a text, or a tuple or dictionary of texts and numbers"
        raise UserError(f"{name} must be {wanted}, not {reprlib.repr(row)}.") from None


def _plain(value: Any) -> Any:
    """As JSON holds it. What pandas puts in an empty cell becomes nothing, and not the word NaN."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.generic) or hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    missing = type(value).__name__ == "NAType" or (isinstance(value, float) and math.isnan(value))
    return None if missing else value
