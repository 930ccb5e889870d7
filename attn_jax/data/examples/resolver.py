"""The one resolver: which columns of a table play a task's roles."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from attn_jax.config import DataConfig
from attn_jax.data.files.cells import plain_name
from attn_jax.data.files.tables import Table
from attn_jax.errors import UserError

if TYPE_CHECKING:
    from attn_jax.data.examples.roles import Roles

CURE = "Name or number the columns with data.columns and data.label, as in data.columns=1 data.label=2."
LABEL_NAMES = ("label", "gold_label", "labels")
"""Unlike `stars` or `topic`, these say only that a column is to be learned."""
_ID_NAMES = ("", "#", "id", "idx", "index", "uid", "guid", "uuid", "unnamed:0")


class Found(NamedTuple):
    texts: list[str]
    targets: list[str]


def resolve(table: Table, roles: "Roles", data: DataConfig, labels: Sequence[str]) -> Found:
    """By the names of training, then by the user's, then by the usual ones, then by their cells."""
    if not any(column.cells for column in table.columns.values()):
        raise UserError(f"{table.name} has no examples below its header.")
    if len(table.names) < min(roles.counts) + bool(roles.target_names):
        has = table.listing() if table.names[1:] else "one column"
        raise UserError(
            f"{table.name} has {has}, and needs more. Tabs part them, or in a file named .csv "
            "commas or semicolons."
        )
    stored_texts, stored_targets = (
        names if table.header and not all(map(str.isdecimal, names)) else ()
        for names in (data.found_columns, data.found_labels)
    )
    usual = [] if data.columns else roles.named_texts(table, data)
    texts = _as_stored(table, stored_texts, lambda: usual, "--columns")
    texts = texts or list(map(table.column, data.columns)) or usual

    def usual_targets() -> list[str]:
        """Another name stands for the stored one only if either is as plain as `label`."""
        found = [] if data.label else named(table, roles.target_names, texts)
        plain = {*map(plain_name, [*found, *stored_targets])} & {*map(plain_name, LABEL_NAMES)}
        return found if len(found) == 1 and plain else []

    targets = _as_stored(table, stored_targets, usual_targets, "--label")
    if not targets and data.label:
        several = roles.several_targets and table.find(data.label) is None
        names = data.label.split(",") if several else [data.label]
        targets = [table.column(name.strip()) for name in names]
    targets = targets or roles.guess_targets(table, texts, labels)
    if not data.columns and set(texts) & set(targets):
        texts = []
    texts = texts or roles.guess_texts(table, targets)
    if twice := [name for name in texts if [*texts, *targets].count(name) > 1]:
        raise UserError(f"In {table.name}, {table.listing(twice[:1])} would be read twice. {CURE}")
    if blank := [name for name in texts if not table.columns[name].cells]:
        raise UserError(f"{table.name} has no text in {table.listing(blank)}. {CURE}")
    if data.found_columns and len(texts) != len(data.found_columns):
        raise UserError(
            f"The model was trained on {len(data.found_columns)} text(s) a row, and {table.name} "
            f"has {len(texts)}, in {table.listing(texts)}. Choose with data.columns (--columns, to "
            "evaluate)."
        )
    return Found(texts, targets)


def named(table: Table, names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """The columns that have these names, in their order."""
    return list(dict.fromkeys(c for c in map(table.find, names) if c and c not in taken))


def unclaimed(table: Table, taken: Sequence[str]) -> list[str]:
    """The other columns, but for those that are blank, or are ids by their name or by counting rows."""

    def is_id(name: str) -> bool:
        place, column = table.names.index(name), table.columns[name]
        if table.header and plain_name(table.header[place]) in _ID_NAMES:
            return column.rows_per_value == 1 and column.is_words
        first = column.cells[:100]
        counts = any(first == [str(n + k) for n in range(len(first))] for k in (0, 1))
        return place == 0 and len(first) > 2 and counts and len(table.names) > 2

    filled = (name for name in table.names if name not in taken and table.columns[name].cells)
    return [name for name in filled if not is_id(name)]


def only(table: Table, columns: Sequence[str], what: str) -> list[str]:
    """The one column of targets."""
    if not columns:
        raise UserError(
            f"The {what} of {table.name} are in no column: it has {table.listing()}. {CURE}"
        )
    if len(columns) > 1:
        columns = sorted(columns, key=table.names.index)
        raise UserError(
            f"The {what} of {table.name} could be in {table.listing(columns, 'or')}. Choose with "
            f"{' or '.join(f'data.label={name}' for name in columns)} (--label, to evaluate)."
        )
    return list(columns)


def _as_stored(
    table: Table, stored: Sequence[str], stand_ins: Callable[[], list[str]], option: str
) -> list[str]:
    lacking = [name for name in stored if table.find(name) is None]
    if not lacking:
        return list(map(table.column, stored))
    if found := stand_ins():
        return found
    raise UserError(
        f"The model was trained on {table.listing(stored)}, and {table.name} has no {lacking[0]}, "
        f"but {table.listing()}. Give it the same header, or to evaluate choose with "
        f"{option}."
    )
