"""Pairs of texts that belong together, such as a question and its answer, with or without a score."""

from collections.abc import Iterator

from attn_jax.config import DataConfig
from attn_jax.data import targets
from attn_jax.data.label_columns import TEXT_NAMES, named_columns, unnamed_targets
from attn_jax.data.labels import as_number
from attn_jax.data.matching import Columns, as_in_training
from attn_jax.data.splits import Split
from attn_jax.data.tables import Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

_NAMES = (
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "answer"),
    ("question", "answer"),
    ("question", "context"),
    ("title", "text"),
    ("source", "target"),
    *(names for names in TEXT_NAMES if len(names) == 2),
)


def file_text_pairs(path: PathLike, data: DataConfig, trained_on: DataConfig | None) -> Split:
    """Records of two texts."""
    table, columns, _ = as_in_training(path, data, trained_on, targets.SUFFIXES, _columns)

    def read() -> Iterator[tuple[str, ...]]:
        return (tuple(map(str.strip, cells)) for _, cells in table.select(columns))

    note = table.note({"first texts": columns[:1], "second texts": columns[1:]})
    return Split(str(path), read, [as_path(path)], (columns, table.header, table.encoding), [note])


def has_scores(path: PathLike, data: DataConfig) -> bool:
    """Whether a column says how alike each pair is, so that not every pair belongs together."""
    table = _open(path, data)
    columns = (
        named_columns(table, targets.SCORE_NAMES, ())
        if table.header
        else unnamed_targets(table, ())
    )
    return bool(data.label) or any(_is_numbers(table, c) and table.varies(c) for c in columns)


def _open(path: PathLike, data: DataConfig) -> Table:
    named = [name for name in data.columns if not name.isdecimal()]
    usual = (*targets.SCORE_NAMES, *(name for names in _NAMES for name in names))
    return Table.open(path, named or usual, encoding=data.encoding)


def _columns(path: PathLike, data: DataConfig) -> Columns:
    table = _open(path, data)
    if not table.sample:
        raise UserError(f"{path} has no pairs below its header.")
    table.check_has_columns()
    names = data.columns or next((n for n in _NAMES if None not in map(table.find, n)), ())
    columns = list(map(table.column, names)) or [
        c for c in unnamed_targets(table, ()) if not _is_numbers(table, c)
    ]
    if len(columns) != 2:
        raise UserError(
            f"{path} has {table.listing()}. Name or number the two texts of a pair, as in "
            "data.columns=1,2 (--columns, to evaluate)."
        )
    return Columns(table, columns)


def _is_numbers(table: Table, column: int) -> bool:
    cells = table.cells(column)
    return 2 * sum(as_number(cell) is not None for cell in cells) > len(cells)
