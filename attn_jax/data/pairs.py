"""Parallel text, from wherever the config says."""

import itertools
from collections.abc import Iterator

from attn_jax.config import DataConfig
from attn_jax.data import grammar, languages, multi30k, tfds
from attn_jax.data.splits import (
    MissingSplit,
    Split,
    data_path,
    find_file,
    find_split,
    missing,
    spellings,
)
from attn_jax.data.tables import TABLE_SUFFIXES, Table
from attn_jax.data.text import read_lines
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path


def open_pairs(data: DataConfig, split: str) -> Split:
    """(source, target) records."""
    if data.path is None and data.tfds is not None:
        return tfds.open_split(data.tfds, split, data.columns or (data.source, data.target))
    if data.path is None and data.corpus == "generated":
        return grammar.open_split(split, data.source, data.target)
    folder = multi30k.fetch() if data.path is None and data.corpus else data_path(data)
    if not folder.is_dir():
        return table_pairs(find_split(data, split, TABLE_SUFFIXES), data)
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
        return table_pairs(find_split(data, split, TABLE_SUFFIXES), data)
    except MissingSplit:
        raise error from None


def file_pairs(source: PathLike, target: PathLike, *, encoding: str | None = None) -> Split:
    """Line n of one file with line n of the other."""

    def read() -> Iterator[tuple[str, ...]]:
        sides = read_lines(source, encoding=encoding), read_lines(target, encoding=encoding)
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


def table_pairs(path: PathLike, data: DataConfig) -> Split:
    if len(data.columns) not in (0, 2):
        raise UserError(f"Translation takes two data.columns, not {len(data.columns)}.")
    sides = [
        languages.column_names(data.source, target=False),
        languages.column_names(data.target, target=True),
    ]
    known = [name for name in (*data.columns, *sides[0], *sides[1]) if not name.isdecimal()]
    table = Table.open(path, known, encoding=data.encoding)
    first = table.sample[0] if table.header is None else []
    if sum(languages.language_of(cell) is not None for cell in first) > 1:
        table = Table.open(path, first, encoding=data.encoding)
    columns = list(map(table.column, data.columns)) or _text_columns(table, data, sides)

    def read() -> Iterator[tuple[str, ...]]:
        return (tuple(cells) for _, cells in table.select(columns))

    return Split(str(path), read, [as_path(path)], (columns, table.header, data.encoding))


def _text_columns(table: Table, data: DataConfig, sides: list[list[str]]) -> list[int]:
    if table.header is None and table.width == 2:
        return [0, 1]
    spoken = [languages.language_of(cell) for cell in table.header or []]
    found = []
    for language, names in zip((data.source, data.target), sides, strict=True):
        code = languages.language_of(language)
        local = [spoken.index(code)] if code and spoken.count(code) == 1 else []  # such as de-AT
        # In Indonesian and Norwegian, `id` and `No` may well be the rows' numbers.
        columns = (*map(table.find, names), *local)
        found.append([c for c in columns if c is not None and not table.is_numbers(c)])
    if all(found) and found[0][0] != found[1][0]:
        return [found[0][0], found[1][0]]
    has = f"the columns {', '.join(table.header)}" if table.header else f"{table.width} column(s)"
    raise UserError(
        f"{table.path} has {has}, and it is not clear which are {data.source} and {data.target}. "
        "Set data.source and data.target, or name or number the two, as in data.columns=1,2."
    )
