"""Presets and TOML files, with `extends` and overrides."""

import functools
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import tomli_w

from attn_jax.config.checks import Origin
from attn_jax.config.overrides import parse_override
from attn_jax.config.schema import LENGTHS, Config, with_origin
from attn_jax.config.tables import DATA_SOURCES, Table, flatten, from_table, hint_of, to_table
from attn_jax.errors import UserError, suggestion

FORMAT = 2
"""The version of what we store: configs, run folders and exported models."""

STUDY_KEYS = ("variants", "grid", "seeds", "tune")

_PRESETS = Path(__file__).parent / "presets"
_MAX_EXTENDS = 32
# Python's reader of TOML takes minutes over these, or fails outside its own errors.
_ENDLESS = re.compile(
    r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n.]*"|'[^'\n.]*')[ \t]*){100}|[=,[]\s*[+-]?\d[\da-fA-Fxo_]{100}"""
)
# A layer that sets one key of a group replaces whichever the layers below it set.
ALTERNATIVES = {"train": LENGTHS, "data": DATA_SOURCES}


class Layers(NamedTuple):
    """A file, laid over whatever it extends."""

    table: Table
    origin: Origin


def presets() -> list[str]:
    """The names of the configs that ship with the package."""
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load_config(name: str | os.PathLike[str], *overrides: str) -> Config:
    """A preset or a TOML file, with `section.key=value` overrides on top.

    >>> load_config("base", "model.heads=4").model.heads
    4
    """
    path = _find(os.fspath(name), Path())
    return build(_read(path, ()), parse_overrides(overrides))


def parse_overrides(overrides: Iterable[str]) -> Table:
    return functools.reduce(_merge, map(parse_override, overrides), {})


def build(base: Layers, *changes: Table) -> Config:
    """Each of `changes`, which are the user's, over what comes before it."""
    config = from_table(functools.reduce(_layer, changes, base.table))
    chosen = base.origin.chosen.union(*map(_keys, changes))
    return with_origin(config, base.origin._replace(chosen=chosen))


def dumps(config: Config) -> str:
    """A config as TOML, complete in itself."""
    return tomli_w.dumps({"format": FORMAT} | to_table(config))


def loads(content: bytes, origin: str) -> Config:
    """The reverse of `dumps`. `origin` names the file in errors."""
    table = parse(content, origin)
    table.pop("format", None)
    if "decode" not in table:  # every format has it, after all that describes the model
        raise UserError(f"{origin} was cut short: it has no [decode]. Copy it again.")
    try:
        return with_origin(from_table(table), Origin(stored=_keys(table)))
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def _find(name: str, folder: Path) -> Path:
    if name in presets():
        return _PRESETS / f"{name}.toml"
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"{path} is neither a TOML file nor a preset. {suggestion(name, presets())}"
        )
    return path


def _read(path: Path, children: tuple[Path, ...]) -> Layers:
    if path.resolve() in children or len(children) > _MAX_EXTENDS:
        chain = " -> ".join(file.name for file in (*children, path))
        raise UserError(f"`extends` runs in a circle, or over {_MAX_EXTENDS} deep: {chain}.")
    table = parse(path.read_bytes(), str(path))
    if table.keys() & STUDY_KEYS:
        raise UserError(f"{path} is a study, not one config. Run it with attn-jax sweep.")
    return resolve(table, path, children)


def resolve(table: Table, path: Path, children: tuple[Path, ...] = ()) -> Layers:
    """The table of the file at `path`, checked, and laid over whatever it extends."""
    parent, is_stored = table.pop("extends", None), table.pop("format", None) is not None
    _check_keys(table, str(path))
    if parent is None:
        below, origin = Table(), Origin()
    elif isinstance(parent, str):
        below, origin = _read(_find(parent, path.parent), (*children, path.resolve()))
    else:
        raise UserError(f"{path}: `extends` names one preset or file, in quotes.")
    if path.parent == _PRESETS:
        origin = Origin(preset=path.stem)
    elif is_stored and parent is None:
        origin = Origin(stored=_keys(table))
    else:
        origin = origin._replace(chosen=origin.chosen | _keys(table))
    return Layers(_layer(below, table), origin)


def parse(content: bytes, origin: str) -> Table:
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = re.sub("\r\n?", "\n", content.decode(encoding))
        if endless := _ENDLESS.search(text):
            line = text.count("\n", 0, endless.start()) + 1
            raise UserError(
                f"{origin}, line {line}, has a key of over 100 parts, or a number of over 100 digits."
            )
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{origin} is not valid TOML in UTF-8: {error}") from None
    check_format(version := table.get("format", FORMAT), origin)
    return _merge({"data": {"edition": 1}}, table) if version == 1 else table


def check_format(version: object, origin: str) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(
            f"{origin} has format {version}, and this attn-jax reads up to {FORMAT}. Upgrade it."
        )


def _check_keys(table: Table, origin: str) -> None:
    try:
        for key, _ in flatten(table):
            hint_of(key)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def _keys(table: Table) -> frozenset[str]:
    return frozenset(key for key, _ in flatten(table))


def _layer(below: Table, above: Table) -> Table:
    for section, keys in ALTERNATIVES.items():
        given = above.get(section)
        if isinstance(given, dict) and any(given.get(key) not in (None, "none") for key in keys):
            below = _merge(below, {section: dict.fromkeys(keys)})
    return _merge(below, above)


def _merge(below: Table, above: Table) -> Table:
    merged = dict(below)
    for name, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(name), dict)
        merged[name] = _merge(below[name], value) if both_tables else value
    return merged
