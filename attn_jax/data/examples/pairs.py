"""Parallel text: a file for each language, a table, TensorFlow Datasets or a built-in corpus."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from attn_jax.config import DataConfig
from attn_jax.data import languages
from attn_jax.data.corpora import grammar, multi30k, tfds
from attn_jax.data.examples.resolver import Found, named
from attn_jax.data.examples.roles import Roles
from attn_jax.data.files.cells import Cell, as_list
from attn_jax.data.files.finding import data_path, find_file, is_pattern, missing
from attn_jax.data.files.records import TABLE_SUFFIXES
from attn_jax.data.files.splits import MissingSplit, Split, spellings
from attn_jax.data.files.tables import Table, list_refused
from attn_jax.data.files.text import read_texts
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

_SIDES = (
    (("article", "document", "dialogue", "text", "abstract"), ("summary", "highlights", "tldr")),
    (("question", "prompt"), ("answer", "completion", "response")),
)


class Pairs(Roles):
    """(source, target) records. Where a table has several references, the others follow."""

    counts = (2,)
    sentence_pairs = True
    nouns = ("sources", "targets", "")
    suffixes = TABLE_SUFFIXES

    def open(self, data: DataConfig, split: str, labels: Sequence[str] = ()) -> Split:
        sides = (data.source, data.target)
        if data.path is None and data.tfds is not None:
            return tfds.open_split(data.tfds, split, data.columns or sides)
        if data.path is None and data.corpus == "generated":
            return grammar.open_split(split, *sides)
        if data.path is None and data.corpus:
            if "fr" in sides:
                multi30k.fetch(sums=multi30k.FRENCH_SHA256)
            data = dataclasses.replace(data, path=str(multi30k.fetch()))
        if is_pattern(data.path or "") or not (folder := data_path(data)).is_dir():
            return super().open(data, split)
        patterns = [name if "{lang}" in name else name + ".{lang}" for name in spellings(split)]
        files = []
        for language in sides:
            names = [pattern.replace("{lang}", language) for pattern in patterns]
            files.append(find_file(folder, names + [f"{name}.txt" for name in names]))
        if files[0] is not None and files[1] is not None:
            return file_pairs(files[0], files[1], encoding=data.encoding)
        error = missing(folder, patterns[0].replace("{lang}", sides[files.index(None)]))
        if files != [None, None]:
            raise UserError(str(error))
        try:
            return super().open(data, split)
        except MissingSplit:
            raise error from None

    def names(self, data: DataConfig) -> list[str]:
        names = languages.column_names(data.source, target=False)
        names += languages.column_names(data.target, target=True)
        # The first edition took these for a header too, unless columns were given.
        loose = ["original", *_SIDES[0][1]] * (data.edition == 1 and not data.columns)
        return names + loose

    def named_texts(self, table: Table, data: DataConfig) -> list[str]:
        spoken = {name: languages.language_of(name.rpartition(".")[2]) for name in table.names}

        def side(language: str, *, target: bool) -> list[str]:
            code = languages.language_of(language)
            local = [name for name in spoken if code and spoken[name] == code]  # such as de-AT
            names = [*languages.column_names(language, target=target), *local * (len(local) == 1)]
            found = named(table, [*names, *languages.loose_names(target)])
            # In Indonesian and Norwegian, `id` and `No` may well be the rows' numbers.
            return [name for name in found if not table.columns[name].is_numbers]

        choices = [(side(data.source, target=False), side(data.target, target=True))]
        choices += [(named(table, first), named(table, second)) for first, second in _SIDES]
        return next(([a[0], b[0]] for a, b in choices if a and b and a[0] != b[0]), [])

    def guess_texts(self, table: Table, targets: list[str]) -> list[str]:
        if table.header is None and len(table.names) == 2:
            return table.names
        raise UserError(
            f"{table.name} has the {table.listing()}, and it is not clear which are the source and "
            "the target. Set data.source and data.target to their languages, or name or number the "
            "two, as in data.columns=1,2. If that row is a pair, put the header source, target above it."
        )

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        needed = named(table, ["instruction", "context"], found.texts)
        if needed and training and not (data.columns or table.former):
            raise UserError(
                f"The targets of {table.name} may depend on its {table.listing(needed)}. Join that "
                f"to the sources, or do without it: data.columns={','.join(found.texts)}."
            )
        is_as_trained = training or found.texts == list(data.found_columns)
        by_number = any(map(str.isdecimal, data.columns)) and not is_as_trained
        if by_number and self.named_texts(table, data) == found.texts[::-1]:
            raise UserError(
                f"data.columns={','.join(data.columns)} would translate {table.name} from "
                f"{found.texts[0]} into {found.texts[1]}, which looks backwards. Give it the order "
                "of the training table, or to evaluate name its columns with --columns."
            )

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        for where, cells in table.select(found.texts, lists=found.texts):
            sentences, references = (_texts(cell, where) for cell in cells)
            yield " ".join(sentences), *(references or [""])


def file_pairs(source: PathLike, target: PathLike, *, encoding: str | None = None) -> Split:
    """Line n of one file with line n of the other."""

    def read() -> Iterator[tuple[str, ...]]:
        sides = read_texts(source, encoding=encoding), read_texts(target, encoding=encoding)
        counts, unmatched = [0, 0], False
        for pair in itertools.zip_longest(*sides):
            counts = [n + (text is not None) for n, text in zip(counts, pair, strict=True)]
            if None not in pair:
                yield pair
            elif (pair[0] or pair[1] or "").strip():  # blank lines at the end misalign nothing
                unmatched = True
        if unmatched:
            raise UserError(
                f"{source} has {counts[0]:,} lines and {target} has {counts[1]:,}. Line n of one "
                "must translate line n of the other."
            )

    return Split(str(source), read, [as_path(source), as_path(target)], encoding, texts=2)


def _texts(cell: Cell, where: str) -> list[str]:
    """A list of single words is no list of sentences, nor of references."""
    texts = as_list(cell) if cell[:1] == "[" or isinstance(cell, list) else None
    if texts is not None and all(isinstance(text, str) for text in texts):
        are_words = all(len(text.split()) < 2 and len(text.encode()) < 24 for text in texts)
        if len(texts) < 2 or not are_words:
            return [text.strip() for text in texts if text.strip()]
    if isinstance(cell, list):
        raise list_refused(cell, where)
    return [cell]
