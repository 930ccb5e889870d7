"""Presets and TOML files, with `extends` and overrides."""

import os
import tomllib
from pathlib import Path

import tomli_w

from attn_jax.config.overrides import parse_override
from attn_jax.config.schema import Config
from attn_jax.config.tables import Table, flatten, from_table, hint_of, to_table
from attn_jax.errors import UserError, suggestion

FORMAT = 1
"""The version of what we store: configs, run folders and exported models."""

_PRESETS = Path(__file__).parent / "presets"
_MAX_EXTENDS = 32
# A layer that sets one key of a group replaces whichever the layers below it set.
_ALTERNATIVES = {"train": ("steps", "minutes"), "data": ("path", "tfds", "corpus")}


def presets() -> list[str]:
    """The names of the configs that ship with the package."""
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load_config(name: str | os.PathLike[str], *overrides: str) -> Config:
    """A preset or a TOML file, with `section.key=value` overrides on top.

    >>> load_config("base", "model.heads=4").model.heads
    4
    """
    changes: Table = {}
    for override in overrides:
        changes = _merge(changes, parse_override(override))
    config = from_table(_layer(_read(_find(os.fspath(name), Path()), ()), changes))
    object.__setattr__(config, "_overridden", frozenset(key for key, _ in flatten(changes)))
    return config


def overridden_keys(config: Config) -> frozenset[str]:
    """The keys that `load_config` was given as overrides: what the user surely means."""
    return getattr(config, "_overridden", frozenset())


def dumps(config: Config) -> str:
    """A config as TOML, complete in itself."""
    return tomli_w.dumps({"format": FORMAT} | to_table(config))


def loads(content: bytes, origin: str) -> Config:
    """The reverse of `dumps`. `origin` names the file in errors."""
    return from_table(_parse(content, origin))


def _find(name: str, folder: Path) -> Path:
    if name in presets():
        return _PRESETS / f"{name}.toml"
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"{path} is neither a TOML file nor a preset. {suggestion(name, presets())}"
        )
    return path


def _read(path: Path, children: tuple[Path, ...]) -> Table:
    if path.resolve() in children or len(children) > _MAX_EXTENDS:
        chain = " -> ".join(file.name for file in (*children, path))
        raise UserError(f"`extends` runs in a circle, or over {_MAX_EXTENDS} deep: {chain}.")
    table = _parse(path.read_bytes(), str(path))
    if "extends" not in table:
        return table
    parent = table.pop("extends")
    if not isinstance(parent, str):
        raise UserError(f"{path}: `extends` names one preset or file, in quotes.")
    return _layer(_read(_find(parent, path.parent), (*children, path.resolve())), table)


def _parse(content: bytes, origin: str) -> Table:
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        table = tomllib.loads(content.decode(encoding))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{origin} is not valid TOML in UTF-8: {error}") from None
    version = table.pop("format", FORMAT)
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(
            f"{origin} has format {version}, and this attn-jax reads up to {FORMAT}. Upgrade it."
        )
    try:
        for key, _ in flatten(table):
            if key != "extends":
                hint_of(key)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    return table


def _layer(below: Table, above: Table) -> Table:
    for section, keys in _ALTERNATIVES.items():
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
