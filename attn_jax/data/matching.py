"""Reads a table that is to be scored by the names of the columns that a model was trained on."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attn_jax.config import DataConfig
from attn_jax.data.splits import find_split
from attn_jax.data.tables import Table, plain_name
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, is_remote


class Columns(NamedTuple):
    table: Table
    chosen: list[int]
    note: str = ""
    """What was guessed beside them."""

    @property
    def names(self) -> list[str]:
        """Their cells in the first row, which may be a header that nobody recognised."""
        row = self.table.first_row
        return [row[column].strip() if column < len(row) else "" for column in self.chosen]


def could_be_name(cell: str) -> bool:
    return bool(re.fullmatch(r"\w[\w()-]{0,29}(?: [\w()-]{1,20})?", cell.strip()))


def training_columns(
    data: DataConfig | None,
    suffixes: Sequence[str],
    scored: PathLike,
    choose: Callable[[PathLike, DataConfig], Columns],
) -> Columns | None:
    """None if the model was not trained on a table, or is used far from it."""
    if data is None or data.path is None or (is_remote(data.path) and not is_remote(scored)):
        return None
    with contextlib.suppress(UserError, OSError):
        return choose(find_split(data, data.train, suffixes), data)
    return None


def as_in_training(
    path: PathLike,
    data: DataConfig,
    trained_on: DataConfig | None,
    suffixes: Sequence[str],
    choose: Callable[[PathLike, DataConfig], Columns],
    *,
    choose_for_training: Callable[[PathLike, DataConfig], Columns] | None = None,
) -> Columns:
    """The columns that are named like those of `trained_on`, or else those that `choose` finds."""
    model = training_columns(trained_on, suffixes, path, choose_for_training or choose)
    if model and model.table.path == path:
        return model
    return (
        by_training_names(path, data, model) if model and model.table.header else None
    ) or choose(path, data)


def by_training_names(path: PathLike, data: DataConfig, model: Columns) -> Columns | None:
    """None if the table's first row does not have those names."""
    if model.table.header is None and not all(map(could_be_name, model.names)):
        return None
    table = Table.open(path, model.names, encoding=data.encoding)
    header, names = list(map(plain_name, table.header or [])), list(map(plain_name, model.names))
    found = [header.index(name) if header.count(name) == 1 else None for name in names]
    if None not in found and len(set(found)) == len(found):
        chosen = [column for column in found if column is not None]
        # Two files without a header may begin with the same row, but not with its mirror image.
        return Columns(table, chosen) if model.table.header or chosen != model.chosen else None
    keys = [*data.columns, *filter(None, [data.label])]
    for name, now, before in zip(model.names, found, model.chosen, strict=True):
        if model.table.header and now not in (None, before) and str(before + 1) in keys:
            raise UserError(
                f"{name} is column {before + 1} of {model.table.path}, and another column of "
                f"{path}. Give both one header, or to evaluate name the columns with --columns."
            )
    return None
