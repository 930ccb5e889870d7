"""Running text, from one file or many, or from TensorFlow Datasets."""

import dataclasses
import functools
import glob
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from attn_jax.config import DataConfig
from attn_jax.data import tfds
from attn_jax.data.records import field, json_records
from attn_jax.data.splits import MissingSplit, Split, data_path, find_split, spellings
from attn_jax.data.tables import Table, is_json, plain_suffix
from attn_jax.data.text import check_rereadable, open_bytes, read_texts
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path, is_remote

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SUFFIXES = (".txt", *_JSON, *_TABLES)
_NO_TEXT = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_HASHED_UP_TO = 2**26  # bytes. More text than this is known by its files' names, sizes and times.


class Part(NamedTuple):
    """One file, or a split of TensorFlow Datasets."""

    read: Callable[[], Iterator[str]]
    by_lines: bool
    """Whether it gives lines, with a blank one between documents; else it gives whole documents."""


@dataclasses.dataclass(frozen=True)
class Documents(Split):
    """(line,) records, with a blank line between documents; and the parts that they come from."""

    parts: Sequence[Part] = ()


def open_documents(data: DataConfig, split: str) -> Documents:
    if data.path is None and data.tfds is not None:
        records = tfds.open_split(data.tfds, split, data.columns[:1] or ("text",))
        parts = [Part(lambda: (text for (text,) in records), by_lines=False)]
        read = functools.partial(_lines, parts)
        return Documents(records.name, read, records.files, records.settings, parts=parts)
    files = _find(data, split)
    notes = list(_notes_on_the_rest(data, files)) if split == data.train else []
    return dataclasses.replace(_documents(files, data), notes=notes)


def file_documents(path: PathLike, data: DataConfig) -> Documents:
    return _documents([as_path(path)], data)


def is_held_out(data: DataConfig, split: str) -> bool:
    """Whether it is the validation split, and has no file of its own."""
    if split != data.validation:
        return False
    try:
        open_documents(data, split)
    except MissingSplit:
        if split != DataConfig().validation:
            raise
        return True
    return False


def _notes_on_the_rest(data: DataConfig, taken: Sequence[epath.Path]) -> Iterator[str]:
    path = as_path(str(data.path))
    there = _glob(str(path), "data.path") if _is_pattern(str(path)) else _texts_in(path)
    left = [file.name for file in sorted(set(there) - set(taken))]
    if (held := [name for name in left if _is_held_back(name, data)]) and taken[1:]:
        yield f"By their names, {len(held):,} file(s) are not for training: {', '.join(held[:5])}."
    if (others := [name for name in left if name not in held]) and path.is_dir():
        yield f"Not used of {path}: {', '.join(others[:5])}. A pattern, as in {path / '*'}, takes more."


def _is_held_back(name: str, data: DataConfig) -> bool:
    return _is_named(
        name, (*spellings("val"), "test", *_NO_TEXT, data.validation, data.test or "test")
    )


def _documents(files: Sequence[epath.Path], data: DataConfig) -> Documents:
    for file in files:
        check_rereadable(file)
        if not file.exists() or file.is_dir():
            open_bytes(file)  # which says so
    parts, stats = [_part(file, data) for file in files], [file.stat() for file in files]
    name = str(files[0]) + f" and {len(files) - 1:,} more file(s)" * (len(files) > 1)
    settings: object = data.encoding
    if not all(part.by_lines for part in parts):
        settings = (settings, data.columns, [part.by_lines for part in parts])
    if sum(stat.length for stat in stats) > _HASHED_UP_TO:
        facts = [(str(file), s.length, s.mtime) for file, s in zip(files, stats, strict=True)]
        files, settings = (), (settings, facts)
    return Documents(name, functools.partial(_lines, parts), files, settings, parts=parts)


def _part(file: epath.Path, data: DataConfig) -> Part:
    names = data.columns[:1] or ("text", "content")

    def from_json() -> Iterator[str]:
        for line, record in json_records(file, data.encoding):
            where = f"{file}, line {line},"
            text = (
                field(record, names, where, "data.columns") if isinstance(record, dict) else record
            )
            text = text[0] if isinstance(text, list) and len(text) == 1 else text
            if not isinstance(text, str | None):
                raise UserError(f"{where} has {str(text)[:40]} where a text is due.")
            yield text or ""

    def from_table() -> Iterator[str]:
        table = Table.open(file, names, encoding=data.encoding)
        found = (column for column in map(table.find, names) if column is not None)
        column = next(found, 0 if table.width == 1 and not data.columns else None)
        if column is None:
            raise UserError(
                f"{file} has {table.listing()}, and none is {names[0]}. Choose with data.columns."
            )
        return (text for _, (text,) in table.select([column]))

    if (suffix := plain_suffix(file)) in _TABLES:
        return Part(from_table, by_lines=False)
    if suffix in _JSON or (suffix != ".txt" and is_json(file, data.encoding)):
        return Part(from_json, by_lines=False)
    return Part(lambda: read_texts(file, encoding=data.encoding), by_lines=True)


def _lines(parts: Sequence[Part]) -> Iterator[tuple[str]]:
    for index, part in enumerate(parts):
        yield from [("",)] * (index > 0)
        for text in part.read():
            lines = [text] if part.by_lines else [*filter(str.strip, text.split("\n")), ""]
            yield from zip(lines)


def _find(data: DataConfig, split: str) -> list[epath.Path]:
    """A split's files, in the order of their names."""
    if data.path is not None and _is_pattern(data.path):
        return _matching(data, split)
    path = data_path(data)
    if _is_pattern(split):
        return _glob(str((path if path.is_dir() else path.parent) / split), "A split")
    files = _texts_in(path)
    plain = [file for file in files if plain_suffix(file) == ".txt"]
    # A folder with a single text file in it is that file, whatever its name.
    if len(plain) == 1 and data.train == DataConfig().train:
        others = (each.name for each in path.iterdir() if each not in plain)
        if not any(_is_named(name, ["train"]) for name in others):
            if split == data.train:
                return plain
            if not ("/" in split and as_path(split).exists()):
                raise MissingSplit(f"{path} has only {plain[0].name}.")
    try:
        found = find_split(data, split, (".txt", f".{data.source}", *_JSON, *_TABLES))
        return [found] if not found.is_dir() else _texts_in(found) or [found]
    except MissingSplit:
        inner = (file for name in spellings(split) for file in _texts_in(path / name))
        named = [file for file in files if _is_named(file.name, spellings(split))] or list(inner)
        if not named and split == data.train == DataConfig().train:
            named = [file for file in files if not _is_held_back(file.name, data)]
        if not named:
            raise
        return named


def _matching(data: DataConfig, split: str) -> list[epath.Path]:
    """Where `data.path` is a pattern. It is the training text, less the files of other splits."""
    files = _glob(str(data.path), "data.path")

    def of(split: str) -> list[epath.Path]:
        if _is_pattern(split) or ("/" in split and as_path(split).exists()):
            return _glob(split, "A split")
        return [file for file in files if _is_named(file.name, spellings(split))]

    if split == data.train:
        others = {*of(data.validation), *of(data.test or "test")}
        return [f for f in files if not (f in others or _is_named(f.name, _NO_TEXT))] or files
    if not (found := of(split)) or found == files:
        raise MissingSplit(f"{data.path} has no {split}. Name a file in data.validation.")
    return found


def _is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name)) and not as_path(name).exists()


def _glob(pattern: str, what: str) -> list[epath.Path]:
    if is_remote(pattern):
        root = re.split(r"/[^/]*[*?\[]", pattern)[0]
        found = list(as_path(root).glob(pattern[len(root) + 1 :]))
    else:
        found = [as_path(name) for name in glob.glob(str(as_path(pattern)), recursive=True)]
    if not (files := sorted(path for path in found if not path.is_dir())):
        raise UserError(f"{what}: no file matches {pattern}.")
    return files


def _texts_in(folder: epath.Path) -> list[epath.Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    visible = (p for p in paths if not (p.name.startswith(".") or _is_named(p.name, _NO_TEXT)))
    return [path for path in visible if plain_suffix(path) in _SUFFIXES and not path.is_dir()]


def _is_named(name: str, words: Sequence[str]) -> bool:
    """Whether one of them stands by itself in it, as `train` does in `c4-train.00012.json.gz`."""
    either = "|".join(map(re.escape, words))
    return bool(re.search(rf"(?<![a-z])({either})(?![a-z])", name, re.IGNORECASE))
