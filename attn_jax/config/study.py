"""A study file: a config, with variants of it, a grid over its keys, and seeds."""

import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attn_jax.config import loading
from attn_jax.config.checks import conform
from attn_jax.config.schema import Config
from attn_jax.config.tables import Table, flatten, hint_of, nested, to_table
from attn_jax.errors import UserError

MAX_RUNS = 10_000
_LONGEST_FOLDER = 60


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """One row of a study's table."""

    name: str
    config: Config
    seeds: tuple[int, ...]
    published: Mapping[str, float]
    """Figures from elsewhere, to show beside ours."""

    @property
    def folder(self) -> str:
        """The name, as every file system takes it."""
        plain = re.sub(r"[^\w.=+-]+", "-", self.name).strip(".-")
        if plain and len(plain) <= _LONGEST_FOLDER:
            return plain
        return plain[:_LONGEST_FOLDER] + hashlib.sha256(self.name.encode()).hexdigest()[:8]


def load_study(name: str | os.PathLike[str], *overrides: str) -> list[Variant]:
    """The variants, the baseline first. Overrides apply to all, so they may not undo a difference."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is not a study file. A study is TOML: see docs/studies.md.")
    table = loading.parse(path.read_bytes(), str(path))
    named, grid, seeds = (table.pop(key, None) for key in loading.STUDY_KEYS)
    base, changes = loading.resolve(table, path), loading.parse_overrides(overrides)
    try:
        described = base, _table(named, "variants"), _table(grid, "grid"), seeds
        variants = list(_variants(*described, changes))
        if changes:
            _check_still_differ(variants, described)
        _check_names(variants)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return variants


def _variants(
    base: loading.Layers, named: Table, grid: Table, seeds: Any, changes: Table
) -> Iterator[Variant]:
    points, runs, problems = _grid_points(grid), 0, []
    for (name, given), (label, point) in itertools.product((named or {"": {}}).items(), points):
        own, name = dict(_table(given, f"variants.{name}")), ", ".join(filter(None, (name, label)))
        try:
            own_seeds, published = (
                own.pop("seeds", seeds),
                _table(own.pop("published", None), "published"),
            )
            layers = [own, point, changes]
            if own_seeds is not None and any("train.seed" in dict(flatten(t)) for t in layers):
                raise UserError("seeds and train.seed are both set. Keep one of them.")
            if any(key[:1].isdigit() for key in own):
                raise UserError('put a name with a dot in quotes, as in [variants."rate 0.1"].')
            if both := sorted(dict(flatten(own)).keys() & dict(flatten(point)).keys()):
                raise UserError(
                    f"the grid would replace its {both[0]}. Set that in only one place."
                )
            config = loading.build(base, nested(dict(flatten(own))), point, changes)
            variant = Variant(
                name=name or "base",
                config=config,
                seeds=(config.train.seed,) if own_seeds is None else _seeds(own_seeds),
                published={k: conform(v, float, f"published.{k}") for k, v in published.items()},
            )
        except UserError as error:
            problems.append(f"{name or 'base'}: {error}")
            continue
        if (runs := runs + len(variant.seeds)) > MAX_RUNS:
            raise UserError(f"a study has {MAX_RUNS:,} runs at most. Split it.")
        yield variant
    refuse(problems)


def refuse(problems: Sequence[str]) -> None:
    """Raises with the faults of all variants at once, if there are any."""
    more = [f"and {len(problems) - 10} more."] * (len(problems) > 10)
    if problems:
        raise UserError(
            "\n  ".join(["Nothing was run, because of these variants:", *problems[:10], *more])
        )


def _grid_points(grid: Table) -> list[tuple[str, Table]]:
    """Each combination of the grid's values, as a label and a table."""
    axes = dict(flatten(grid))
    for key, values in axes.items():
        hint_of(key)
        if not isinstance(values, list) or not values:
            raise UserError(f"grid.{key} must list its values, as in [0.1, 0.3].")
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise UserError(f"the grid has over {MAX_RUNS:,} points. Split it.")
    short = [key.rpartition(".")[2] for key in axes]
    names = short if len(set(short)) == len(short) else list(axes)
    return [
        (
            ", ".join(f"{name}={value}" for name, value in zip(names, values, strict=True)),
            nested(dict(zip(axes, values, strict=True))),
        )
        for values in itertools.product(*axes.values())
    ]


def _table(value: Any, key: str) -> Table:
    if value is not None and not isinstance(value, dict):
        raise UserError(f"{key} must be a table, as in [{key}], not {value!r}.")
    return value or {}


def _seeds(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or not value:
        raise UserError(f"seeds must list them, as in [0, 1, 2], not {value!r}.")
    seeds = tuple(conform(seed, hint_of("train.seed"), "a seed") for seed in value)
    if len(set(seeds)) < len(seeds):
        raise UserError(f"seeds has one twice: {value}.")
    return seeds


def _check_still_differ(variants: Sequence[Variant], described: tuple[Any, ...]) -> None:
    def differing(variants: Iterable[Variant]) -> set[str]:
        first, *others = (dict(flatten(to_table(variant.config))) for variant in variants)
        return {
            key for other in others for key in first | other if first.get(key) != other.get(key)
        }

    try:
        before = differing(_variants(*described, {}))  # type: ignore[call-arg]
    except UserError:  # the file is whole only with the overrides
        return
    if undone := sorted(before - differing(variants)):
        raise UserError(
            f"the variants differ in {', '.join(undone)}, which the command line would make the same "
            "in all. Change that in the file."
        )


def _check_names(variants: Sequence[Variant]) -> None:
    seen: dict[str, Variant] = {}
    configs: dict[tuple[str, tuple[int, ...]], Variant] = {}
    for variant in variants:
        twin = configs.setdefault((repr(variant.config), variant.seeds), variant)
        if twin is not variant:
            raise UserError(
                f"{variant.name!r} has the same config and seeds as {twin.name!r}. Remove one of them."
            )
        if (other := seen.setdefault(variant.folder.casefold(), variant)) is not variant:
            raise UserError(
                f"{other.name!r} and {variant.name!r} would share the folder {variant.folder}. Rename one."
            )
