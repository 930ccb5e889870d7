"""The one reader: any file of records, each with its place for messages."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from attn_jax.data.files import arrow
from attn_jax.data.files.cells import without_surrogates
from attn_jax.data.files.delimited import delimited_rows, mostly_tabs
from attn_jax.data.files.text import COMPRESSED_SUFFIXES, MAX_LINE, check_rereadable, read_texts
from attn_jax.errors import UserError
from attn_jax.storage import PathLike

ROWS = ".rows"
"""Rows from memory: JSON Lines, after a line with their name and their features."""
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv", *JSON_SUFFIXES, *arrow.SUFFIXES, ROWS)
_SAMPLE = 200  # lines, which tell the format
_MAX_JSON = 10**9  # characters. An array is often written as a single line.

Records = Iterator[tuple[str, Any]]
"""Places, such as `a.csv, line 3`, each with a dictionary, a list of cells or a bare value."""


def read_records(path: PathLike, encoding: str | None) -> Records:
    suffix, name = plain_suffix(path), str(path)
    if suffix in arrow.SUFFIXES:
        return ((f"{name}, row {n}", row) for n, row in enumerate(arrow.arrow_rows(path), 1))
    lines, sample = sampled_lines(path, encoding)
    if suffix == ROWS:
        name = json.loads(next(lines))["name"]
        return ((f"{name}[{n}]", parsed(line, name)) for n, line in enumerate(lines))
    if is_delimited(path, sample):
        rows = delimited_rows(lambda: sampled_lines(path, encoding)[0], sample, name, suffix)
        return ((f"{name}, line {n}", row) for n, row in rows)
    if _is_document(suffix, [line.strip() for line in sample if line.strip()]):
        whole = parsed("\n".join(lines), name)
        values = whole if isinstance(whole, list) else _by_rows(whole, lists=True)
        return ((f"{name}, record {n}", value) for n, value in enumerate(values, 1))
    filled = ((f"{name}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip())
    return ((where, row) for where, line in filled for row in _by_rows(parsed(line, f"{where},")))


def described(path: PathLike) -> tuple[str, dict[str, list[str]]]:
    """A file's name for messages, and the names of the classes of each `ClassLabel` column."""
    facts: dict[str, Any] = {"name": str(path), "features": {}}
    if plain_suffix(path) in arrow.SUFFIXES:
        facts["features"] = arrow.arrow_features(path)
    elif plain_suffix(path) == ROWS:
        facts = json.loads(sampled_lines(path, None)[1][0])
    found = {column: _class_names(feature) for column, feature in facts["features"].items()}
    return facts["name"], {column: names for column, names in found.items() if names}


def sampled_lines(path: PathLike, encoding: str | None) -> tuple[Iterator[str], list[str]]:
    """All lines, and the first few of them."""
    check_rereadable(path)
    longest = _MAX_JSON if plain_suffix(path) == ".json" else MAX_LINE
    lines = read_texts(path, encoding=encoding, longest=longest)
    sample = list(itertools.islice(lines, _SAMPLE))
    return itertools.chain(sample, lines), sample


def is_delimited(path: PathLike, sample: list[str]) -> bool:
    """Whether a text file is neither named as JSON nor begins as it."""
    filled = [line for line in sample if line.strip()]
    start = "".join("".join(line[:100] for line in filled[:3]).split())
    unnamed = not mostly_tabs(filled) and start.startswith(('{"', '[{"'))
    return not (unnamed or plain_suffix(path) in (*JSON_SUFFIXES, ROWS))


def plain_suffix(path: PathLike) -> str:
    """In lower case, and without that of a compression."""
    name = PurePath(str(path).lower())
    return PurePath(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix


def parsed(text: str, where: str) -> Any:
    try:
        return without_surrogates(json.loads(text), text)
    except (ValueError, RecursionError) as error:
        at = f" at line {getattr(error, 'lineno', 1)}" * ("\n" in text)
        raise UserError(f"{where} is not valid JSON{at}: {getattr(error, 'msg', error)}.") from None


def _by_rows(value: Any, *, lists: bool = False) -> list[Any]:
    """By default pandas writes one object, with an object for each column, from index to cell.

    Where the object is a whole file, its columns may be `lists` too.
    """
    columns = list(value.values()) if isinstance(value, dict) else []
    if lists and columns[1:] and all(isinstance(column, list) for column in columns):
        return [dict(zip(value, row, strict=True)) for row in itertools.zip_longest(*columns)]
    if not columns or not all(isinstance(c, dict) and "".join(c).isdecimal() for c in columns):
        return [value]
    return [{name: column.get(index) for name, column in value.items()} for index in columns[0]]


def _class_names(feature: Any) -> list[str] | None:
    if isinstance(feature, list) or "feature" in feature:  # of a list of labels or tags
        return _class_names(feature[0] if isinstance(feature, list) else feature["feature"])
    return feature["names"] if feature.get("_type") == "ClassLabel" else None


def _is_document(suffix: str, lines: list[str]) -> bool:
    """Whether it is an array of records, or has values that span lines. Else each line is a record."""
    if len(lines) == 1:
        return bool(re.match(r'\[\s*[{\["]|\{' if suffix == ".json" else r"\[\s*\{", lines[0]))
    return bool(lines) and (
        lines[0][0] + lines[0][-1] in ("{{", "{[", "{,", "[[", "[{", "[,", "[}")
    )
