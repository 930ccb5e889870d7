"""Parallel text, from wherever the config says."""

import itertools
from collections.abc import Iterator

from attn_jax.config import DataConfig
from attn_jax.data import grammar, languages, multi30k, tfds
from attn_jax.data.matching import Columns, by_training_names, could_be_name, training_columns
from attn_jax.data.splits import (
    MissingSplit,
    Split,
    data_path,
    find_file,
    find_split,
    missing,
    spellings,
)
from attn_jax.data.tables import TABLE_SUFFIXES, Table, listed_texts
from attn_jax.data.text import read_texts
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path, is_remote

_SUMMARIES = (
    ("article", "document", "dialogue", "text", "abstract"),
    ("summary", "highlights", "tldr"),
)


def open_pairs(data: DataConfig, split: str) -> Split:
    """(source, target) records. Where a table has several references, the others follow."""
    if data.path is None and data.tfds is not None:
        return tfds.open_split(data.tfds, split, data.columns or (data.source, data.target))
    if data.path is None and data.corpus == "generated":
        return grammar.open_split(split, data.source, data.target)
    if data.path is None and data.corpus:
        if "fr" in (data.source, data.target):
            multi30k.fetch(sums=multi30k.FRENCH_SHA256)
        folder = multi30k.fetch()
    else:
        folder = data_path(data)
    if not folder.is_dir():
        return _split_pairs(data, split)
    patterns = [name if "{lang}" in name else name + ".{lang}" for name in spellings(split)]
    files, suffixes = [], (data.source, data.target)
    for language in suffixes:
        names = [pattern.replace("{lang}", language) for pattern in patterns]
        files.append(find_file(folder, names + [f"{name}.txt" for name in names]))
    if files[0] is not None and files[1] is not None:
        return file_pairs(files[0], files[1], encoding=data.encoding)
    error = missing(folder, patterns[0].replace("{lang}", suffixes[files.index(None)]))
    if files != [None, None]:
        raise UserError(str(error))
    try:
        return _split_pairs(data, split)
    except MissingSplit:
        raise error from None


def file_pairs(source: PathLike, target: PathLike, *, encoding: str | None = None) -> Split:
    """Line n of one file with line n of the other."""

    def read() -> Iterator[tuple[str, ...]]:
        sides = read_texts(source, encoding=encoding), read_texts(target, encoding=encoding)
        pairs = itertools.zip_longest(*sides)
        for count, pair in enumerate(pairs):
            if None in pair:
                rest = [pair, *itertools.islice(pairs, 100)]
                if not any(text and text.strip() for pair in rest for text in pair):
                    if next(pairs, None) is None:
                        return  # blank lines at the end of one file misalign nothing
                    rest.append(pair)
                longer = count + len(rest) + sum(1 for _ in pairs)
                counts = (count, longer) if pair[0] is None else (longer, count)
                raise UserError(
                    f"{source} has {counts[0]:,} lines and {target} has {counts[1]:,}. Line n of "
                    "one must translate line n of the other."
                )
            yield pair

    return Split(str(source), read, [as_path(source), as_path(target)], encoding)


def table_pairs(path: PathLike, data: DataConfig, *, trained_on: DataConfig | None) -> Split:
    """A table to score, in the direction of `trained_on`. Without that, `data` has the last word."""
    own = _columns(path, data, training=False)
    by_number = any(map(str.isdecimal, data.columns))
    if trained_on is None or (own.table.header and not by_number):
        return _records(own, data)
    model = training_columns(trained_on, TABLE_SUFFIXES, path, _training_columns)
    if model and (found := by_training_names(path, data, model)):
        return _records(found, data)
    if _sides(own.table, data) == own.chosen[::-1]:
        raise UserError(
            f"data.columns={','.join(data.columns)} would translate {path} from {own.names[0]} "
            f"into {own.names[1]}, which looks backwards. Give it the header and the order of the "
            "training table, or to evaluate name its columns with --columns."
        )
    if model is None and _may_have_header(own) and _is_elsewhere(trained_on):
        raise UserError(
            f"{path} seems to have a header, {own.names}, and the training data is not here to "
            "compare with. Give the source's and the target's column with --columns: by name, or "
            "by number if that row is a pair."
        )
    return _records(own, data)


def _split_pairs(data: DataConfig, split: str) -> Split:
    path = find_split(data, split, TABLE_SUFFIXES)
    if split == data.train:
        return _records(_training_columns(path, data), data)
    return table_pairs(path, data, trained_on=data)


def _records(columns: Columns, data: DataConfig) -> Split:
    table, chosen, _ = columns

    def read() -> Iterator[tuple[str, ...]]:
        for line, cells in table.select(chosen, listing=chosen):
            sentences, references = (_texts(table, cell, line) for cell in cells)
            yield " ".join(sentences), *(references or [""])

    note = table.note({"sources": chosen[:1], "targets": chosen[1:]})
    for column, meaning in zip(
        chosen, ("the sentences of one text", "several references"), strict=True
    ):
        if any(map(listed_texts, table.cells(column))):
            note += f" A list in {table.listing([column])} is read as {meaning}."
    if _may_have_header(columns):
        names = ",".join(columns.names)
        note += f" Its first row is read as a pair; if it is a header, set data.columns={names}."
    settings = (chosen, table.header, data.encoding)
    return Split(str(table.path), read, [as_path(table.path)], settings, [note])


def _texts(table: Table, cell: str, line: int) -> list[str]:
    """A list of single words is no list of sentences, nor of references."""
    texts = listed_texts(cell) if cell[:1] == "[" else None
    if texts is None or (len(texts) > 1 and all(map(_is_word, texts))):
        table.refuse_list(cell, line)
        return [cell]
    return [text.strip() for text in texts if text.strip()]


def _is_word(text: str) -> bool:
    return len(text.split()) < 2 and len(text.encode()) < 24


def _training_columns(path: PathLike, data: DataConfig) -> Columns:
    return _columns(path, data, training=True)


def _columns(path: PathLike, data: DataConfig, *, training: bool) -> Columns:
    if len(data.columns) not in (0, 2):
        raise UserError(f"Translation takes two data.columns, not {len(data.columns)}.")
    usual = languages.column_names(data.source, target=False)
    usual += languages.column_names(data.target, target=True)
    known = [name for name in (*data.columns, *usual) if not name.isdecimal()]
    table = Table.open(path, known, encoding=data.encoding)
    table.check_has_columns()
    if table.header is None:
        headed = Table.open(path, table.first_row, encoding=data.encoding)
        spoken = sum(languages.language_of(cell) is not None for cell in table.first_row)
        # Numbered columns keep a loosely named header as a pair: stored runs were trained on it.
        if spoken > 1 or (not (training and data.columns) and _sides(headed, data)):
            table = headed
    if chosen := list(map(table.column, data.columns)) or _sides(table, data):
        if chosen[0] == chosen[1]:
            raise UserError(f"data.columns names {table.listing(chosen[:1])} of {path} twice.")
        return Columns(table, chosen)
    headed = Table.open(path, table.first_row, encoding=data.encoding)
    article, summary = (
        [c for c in map(headed.find, names) if c is not None] for names in _SUMMARIES
    )
    if article and summary:
        return Columns(headed, [article[0], summary[0]])
    if table.header is None and table.width == 2:
        return Columns(table, [0, 1])
    has = f"the columns {', '.join(table.header)}" if table.header else f"{table.width} column(s)"
    raise UserError(
        f"{table.path} has {has}, and it is not clear which are {data.source} and {data.target}. "
        "Set data.source and data.target, or name or number the two, as in data.columns=1,2."
    )


def _sides(table: Table, data: DataConfig) -> list[int] | None:
    """The source's column and the target's, if the header tells."""
    spoken = [languages.language_of(cell) for cell in table.header or []]
    found = []
    for language, target in ((data.source, False), (data.target, True)):
        code = languages.language_of(language)
        local = [spoken.index(code)] if code and spoken.count(code) == 1 else []  # such as de-AT
        names = languages.column_names(language, target=target)
        columns = (*map(table.find, names), *local, *map(table.find, languages.loose_names(target)))
        # In Indonesian and Norwegian, `id` and `No` may well be the rows' numbers.
        found.append([c for c in columns if c is not None and not table.is_numbers(c)])
    return [found[0][0], found[1][0]] if all(found) and found[0][0] != found[1][0] else None


def _may_have_header(columns: Columns) -> bool:
    """Whether the first pair is two names, and hardly any other is."""
    if columns.table.header is not None or not all(map(could_be_name, columns.names)):
        return False
    rest = [cell for column in columns.chosen for cell in columns.table.cells(column)[1:]]
    return 4 * sum(map(could_be_name, rest)) < len(rest)


def _is_elsewhere(data: DataConfig) -> bool:
    return data.path is not None and (is_remote(data.path) or not as_path(data.path).exists())
