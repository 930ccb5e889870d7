"""Running text, from one file or many, or from TensorFlow Datasets."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from attn_jax.config import DataConfig
from attn_jax.data.cache import token_dtype, tokenised
from attn_jax.data.corpora import tfds
from attn_jax.data.examples.resolver import Found, named, unclaimed
from attn_jax.data.examples.roles import Roles
from attn_jax.data.files.finding import find_files
from attn_jax.data.files.records import (
    ROWS,
    TABLE_SUFFIXES,
    is_delimited,
    plain_suffix,
    read_records,
    sampled_lines,
)
from attn_jax.data.files.splits import MissingSplit, Split
from attn_jax.data.files.tables import Table
from attn_jax.data.files.text import read_texts
from attn_jax.data.tokenizers import Tokenizer
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

_PIECE = 2**14  # characters. A longer document is tokenised in pieces, which are parted at a line.

Part = tuple[Iterator[str], bool]
"""The texts of a file, and whether they are lines, with a blank one between documents."""


@dataclasses.dataclass(frozen=True)
class Documents(Roles):
    """(text, whether its document ends with it) records; or (line,), blank between documents."""

    by_lines: bool

    text_names = (("text",), ("content",))
    counts = (1,)
    suffixes = (".txt", *TABLE_SUFFIXES[2:], *TABLE_SUFFIXES[1::-1])

    def open(self, data: DataConfig, split: str, labels: Sequence[str] = ()) -> Split:
        if data.path is None and data.tfds is not None:
            found = tfds.open_split(data.tfds, split, data.columns[:1] or ("text",))
            return dataclasses.replace(
                found, read=lambda: self._records(iter([((text for (text,) in found), False)]))
            )
        training = split == data.train
        files = find_files(data, split, self.suffixes, any_names=True)
        data = dataclasses.replace(data, found_columns=()) if training else data
        return self.split(files, data, labels, training=training)

    def split(
        self, files: Sequence[PathLike], data: DataConfig, labels: Sequence[str], *, training: bool
    ) -> Split:
        """The files may be of many kinds, and too many to open ahead, so each is resolved by itself."""
        former = training and data.edition == 1
        data = dataclasses.replace(data, columns=data.columns[:1]) if former else data
        table = functools.partial(super().split, data=data, labels=labels, training=training)

        def part(file: PathLike) -> Part:
            if plain_suffix(file) == ROWS and self.by_lines:
                first = next((row for _, row in read_records(file, None) if row), "")
                if isinstance(first, str) or former:
                    return _lines_in_memory(file, data), True
            if _is_plain(file, data.encoding):
                return read_texts(file, encoding=data.encoding), True
            return (text for (text,) in table([file])), False

        tables = (table([file]) for file in files if plain_suffix(file) in TABLE_SUFFIXES)
        first = next(tables, Split(str(files[0]), lambda: iter(())))
        kinds = [suffix for suffix in map(plain_suffix, files) if suffix in TABLE_SUFFIXES]
        return Split(
            first.name + f" and {len(files) - 1:,} more file(s)" * (len(files) > 1),
            lambda: self._records(map(part, files)),
            list(map(as_path, files)),
            (self.by_lines, data.encoding, former, kinds and (kinds, first.found, data.columns)),
            first.notes if first.found[0] != ["1"] else (),
            found=first.found,
        )

    def guess_texts(self, table: Table, targets: list[str]) -> list[str]:
        columns = table.names if len(table.names) == 1 else unclaimed(table, [])
        if len(columns) == 1 or named(table, ["prompt"]):
            return named(table, ["prompt"]) or columns
        raise UserError(
            f"{table.name} has {table.listing()}, and none is text. Choose with data.columns."
        )

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        answers = named(table, ["completion", "response"], found.texts)
        if answers and found.texts == named(table, ["prompt"]) and not table.former:
            raise UserError(
                f"{table.name} has {table.listing([*found.texts, *answers])}, and this task learns "
                "running text, from one column. Join them into a column named text, or to learn the "
                "completions alone, set task.kind=causal_lm."
            )

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        for where, (cell,) in table.select(found.texts, lists=found.texts, required=True):
            texts = cell if isinstance(cell, list) else [cell]
            if len(texts) != 1 or not isinstance(texts[0], str):
                raise UserError(f"{where}, has {str(cell)[:40]} where a text is due.")
            yield tuple(texts)

    def _records(self, parts: Iterator[Part]) -> Iterator[tuple]:
        for index, (texts, are_lines) in enumerate(parts):
            if not self.by_lines:
                yield from _pieces(texts) if are_lines else ((t, True) for t in texts if t.strip())
                continue
            yield from [("",)] * (index > 0)
            for text in texts:
                yield from zip([text] if are_lines else [*filter(str.strip, text.split("\n")), ""])


def is_held_out(data: DataConfig, split: str) -> bool:
    """Whether it is the validation split, and has no file of its own."""
    if split != data.validation:
        return False
    try:
        if data.path is None and data.tfds is not None:
            Documents(by_lines=True).open(data, split)
        else:
            find_files(data, split, Documents.suffixes, any_names=True)
    except MissingSplit:
        if split != DataConfig().validation:
            raise
        return True
    return False


def lines_of(split: Split) -> Iterator[str]:
    return (line.strip() for text, *_ in split for line in text.split("\n") if line.strip())


def token_stream(
    split: Split, tokenizer: Tokenizer, owner: object, *, ended: bool, special: bool = False
) -> tuple[Int[np.ndarray, " tokens"], str]:
    """All tokens, memory-mapped, and their fingerprint.

    Args:
        ended: Whether the end token follows each document; else a line break does.
        special: Whether a text that spells a special token means it.
    """

    def encode(pieces: list[tuple[str, bool]]) -> list[list[list[int]]]:
        read = tokenizer.encode_prompts if special else tokenizer.encode
        encoded = read([text + "\n" * (ends and not ended) for text, ends in pieces])
        for ids, (_, ends) in zip(encoded, pieces, strict=True):
            ids += [tokenizer.end] * (ends and ended)
        return [encoded]

    settings, dtype = ("stream", tokenizer.digest, ended, special), token_dtype(tokenizer)
    (tokens,), fingerprint = tokenised(split, encode, settings, owner, dtype=dtype, checksum=True)
    if not len(tokens.ids):
        raise UserError(f"{split.name} has only blank lines.")
    return tokens.ids, fingerprint


def _is_plain(file: PathLike, encoding: str | None) -> bool:
    if (suffix := plain_suffix(file)) in (".txt", *TABLE_SUFFIXES):
        return suffix == ".txt"
    return is_delimited(file, sampled_lines(file, encoding)[1])


def _lines_in_memory(file: PathLike, data: DataConfig) -> Iterator[str]:
    """Bare strings stand for the lines of a file. In the first edition, all rows did."""
    for _, row in read_records(file, None):
        if isinstance(row, dict):
            row = row[(*data.columns, "text")[0] if len(row) > 1 else next(iter(row))]
        yield from "".join(row or "").removesuffix("\n").split("\n")


def _pieces(lines: Iterator[str]) -> Iterator[tuple[str, bool]]:
    """The lines of a plain file lose the spaces around them."""
    kept, size = list[str](), 0
    for line in itertools.chain(map(str.strip, lines), [""]):
        if kept and (not line or size > _PIECE):
            yield "\n".join(kept) + "\n" * bool(line), not line
            kept, size = [], 0
        if line:
            kept.append(line)
            size += len(line)
