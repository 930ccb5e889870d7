"""Rows in memory, as files in the cache that only their owner can read.

Through files, such rows are read, checked, fingerprinted and resumed as any others are.
"""

import dataclasses
import hashlib
import json
import math
import reprlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from attn_jax.config import DataConfig
from attn_jax.data.cache import private_key
from attn_jax.data.files.records import ROWS
from attn_jax.data.files.splits import spellings
from attn_jax.errors import UserError
from attn_jax.storage import cache_folder, check_cache_is_writable, replacing

_SPLITS = ("train", "validation", "test")


def stored(splits: Any, data: DataConfig, *, name: str = "data") -> DataConfig:
    """`data`, pointing at files that hold these splits."""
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
        raise UserError(
            f"{name}[{others[0]!r}] is none of train, validation and test. Leave it out, or say "
            "which it is with data.validation or data.test."
        )
    check_cache_is_writable(root := cache_folder("rows"))
    with tempfile.TemporaryDirectory(dir=root) as private:
        digests = [
            _write(splits[key], Path(private, split + ROWS), f"{name}[{key!r}]")
            for split, key in keys.items()
            if key is not None
        ]
        folder = root / hashlib.sha256(repr((digests, private_key())).encode()).hexdigest()[:16]
        with replacing(folder, shared=True) as draft:
            shutil.move(private, draft)
    return dataclasses.replace(
        data,
        path=str(folder),
        train="train",
        validation=DataConfig().validation,
        test=None if keys["test"] is None else "test",
        tfds=None,
        corpus=None,
        encoding=None,
    )


def _write(rows: Any, path: Path, name: str) -> tuple[str, str]:
    """Returns the file's name and its checksum."""
    path.touch(mode=0o600)
    features = getattr(getattr(rows, "info", None), "features", None)  # of a Hugging Face data set
    with path.open("w+b") as file:
        facts = {"name": name, "features": features.to_dict() if features else {}}
        file.write(json.dumps(facts, default=str).encode() + b"\n")
        for place, row in enumerate(_rows(rows, name)):
            try:
                if not isinstance(plain := _plain(row), str | list | dict | None):
                    raise TypeError
                file.write(json.dumps(plain).encode() + b"\n")
            except (TypeError, ValueError):
                raise UserError(
                    f"{name}[{place}] must be a text, or a tuple or dictionary of texts and "
                    f"numbers, not {reprlib.repr(row)}."
                ) from None
        file.seek(0)
        return path.name, hashlib.file_digest(file, "sha256").hexdigest()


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
    if hasattr(rows, "to_batches"):  # an Arrow table, likewise
        return (row for batch in rows.to_batches(1024) for row in batch.to_pylist())
    if hasattr(rows, "features") and hasattr(rows, "with_format"):  # Hugging Face's, streamed too
        return iter(rows.with_format(None))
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
