"""Configs to and from the nested dictionaries that TOML holds."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from attn_jax.config.checks import Trait, as_dictionary, conform, hints, keys_with, without_none
from attn_jax.config.schema import Config
from attn_jax.errors import UserError, suggestion

Table = dict[str, Any]
_LONGEST_KEY = 200
DATA_SOURCES = ("path", "tfds", "corpus")


def from_table(table: Table) -> Config:
    tasks = table.get("tasks")
    if isinstance(tasks, dict) and isinstance(shared := table.get("data", {}), dict):
        tasks = {name: _with_shared_data(task, shared) for name, task in tasks.items()}
        table = table | {"tasks": tasks}
    return _build(Config, table, "")


def to_table(config: Any) -> Table:
    """Every key, so that a stored config never depends on a default. Unset is written "none"."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: plain(v) for k, v in value.items() if not (k == "data" and v is None)}
        return "none" if value is None else list(value) if isinstance(value, tuple) else value

    return plain(as_dictionary(config))


def flatten(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested(values: Mapping[str, Any]) -> Table:
    """The reverse of `flatten`."""
    table: Table = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        inner = table
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return table


def hint_of(key: str) -> Any:
    """The annotation of a dotted key. An unknown key raises, with a suggestion."""
    if len(key) > _LONGEST_KEY:
        raise UserError(f"The key {key[:40]}... is over {_LONGEST_KEY} characters long.")
    hint: Any = Config
    for name in key.split("."):
        hint = without_none(hint)
        if typing.get_origin(hint) is Mapping:
            hint = typing.get_args(hint)[1]
        elif dataclasses.is_dataclass(hint) and name in hints(hint):
            hint = hints(hint)[name]
        else:
            raise UserError(f"Unknown config key {key}. {_key_suggestion(key)}")
    return hint


def has_trait(key: str, trait: Trait) -> bool:
    section, _, name = key.rpartition(".")
    owner = without_none(hint_of(section)) if section else Config
    return dataclasses.is_dataclass(owner) and name in keys_with(trait, owner)


def _key_suggestion(key: str) -> str:
    known = ["mesh.data", *(name for name, _ in flatten(to_table(Config())))]
    if key.startswith("tasks."):
        prefix = ".".join(key.split(".")[:2])
        own = [name for name in known if name.startswith(("task.", "data."))]
        known = [f"{prefix}.{name.removeprefix('task.')}" for name in own]
    moved = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if moved:
        return f"Did you mean {' or '.join(moved)}?"
    section = [name for name in known if name.partition(".")[0] == key.partition(".")[0]]
    return suggestion(key, section or known)


def _with_shared_data(task: Any, shared: Table) -> Any:
    if not isinstance(task, dict) or not isinstance(own := task.get("data"), dict):
        return task
    if own.keys() & DATA_SOURCES:
        shared = shared | dict.fromkeys(DATA_SOURCES)
    return task | {"data": shared | own}


def _build(hint: Any, value: Any, key: str) -> Any:
    inner = without_none(hint)
    if isinstance(value, dict):
        keys = {name: f"{key}.{name}".lstrip(".") for name in value}
        if dataclasses.is_dataclass(inner) or typing.get_origin(inner) is Mapping:
            built = {name: _build(hint_of(keys[name]), value[name], keys[name]) for name in value}
            # By `replace`, so that these do not count as keys that a program gave.
            return built if typing.get_origin(inner) else dataclasses.replace(inner(), **built)  # type: ignore[operator]
    return conform(value, hint, key)
