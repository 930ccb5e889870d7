"""A study file: a config, with variants of it, a grid over its keys, keys to tune, and seeds."""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attn_jax.config import loading
from attn_jax.config.checks import conform
from attn_jax.config.schema import Config
from attn_jax.config.tables import Table, flatten, hint_of, nested, to_table
from attn_jax.errors import UserError

MAX_RUNS = 10_000
TUNING_SEED = 1_000_003
"""No row has it, so a setting that was merely lucky in the search gains nothing in the table."""
_LONGEST_FOLDER = 60

Point = Mapping[str, Any]
"""Values by their dotted keys."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """One row of a study's table."""

    name: str
    folder: str
    config: Config
    seeds: tuple[int, ...]
    published: Mapping[str, float]
    """Figures from elsewhere, to show beside ours."""
    group: str
    """Its name without the grid's `point`."""
    point: Point
    tune: Mapping[str, Sequence[Any]]
    """The values to try for each key, before its seeds run with the best."""
    build: Callable[[Table], Config] = dataclasses.field(repr=False, compare=False)

    def at(self, point: Point) -> "Variant":
        """With these values of the keys that are tuned."""
        return dataclasses.replace(self, config=self.build(nested(point)))

    def trying(self, point: Point) -> "Variant":
        """One run of its search."""
        label = label_of(point)
        return dataclasses.replace(
            self.at(point),
            name=f"{self.name}, tuning {label}",
            folder=f"{self.folder}/tuning/{folder_name(label)}",
            seeds=(TUNING_SEED,),
        )


def points_of(axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Each combination of the values."""
    return [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]


def label_of(point: Point) -> str:
    short = [key.rpartition(".")[2] for key in point]
    names = short if len(set(short)) == len(short) else list(point)
    return ", ".join(f"{name}={value}" for name, value in zip(names, point.values(), strict=True))


def folder_name(name: str) -> str:
    """As every file system takes it."""
    plain = re.sub(r"[^\w.=+-]+", "-", name).strip(".-")
    if plain and len(plain) <= _LONGEST_FOLDER:
        return plain
    return plain[:_LONGEST_FOLDER] + hashlib.sha256(name.encode()).hexdigest()[:8]


def load_study(name: str | os.PathLike[str], *overrides: str) -> list[Variant]:
    """The variants, the baseline first. Overrides apply to all, so they may not undo a difference."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is not a study file. A study is TOML: see docs/studies.md.")
    return study_in(path.read_bytes(), path, *overrides)


def study_in(content: bytes, path: Path, *overrides: str) -> list[Variant]:
    table = loading.parse(content, str(path))
    named, grid, seeds, tune = (table.pop(key, None) for key in loading.STUDY_KEYS)
    base, changes = loading.resolve(table, path), loading.parse_overrides(overrides)
    try:
        described = base, _table(named, "variants"), _axes(grid, "grid"), _axes(tune, "tune"), seeds
        variants = list(_variants(*described, changes))
        if changes:
            _check_still_differ(variants, described)
        _check_names(variants)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return variants


def _variants(
    base: loading.Layers, named: Table, grid: Table, tune: Table, seeds: Any, changes: Table
) -> Iterator[Variant]:
    runs, problems, searched = 0, [], len(points_of(tune)) * bool(tune)
    if "train.seed" in tune:
        raise UserError("tune.train.seed would only pick a lucky run. List seeds in `seeds`.")
    for (group, given), values in itertools.product((named or {"": {}}).items(), points_of(grid)):
        own, point = dict(_table(given, f"variants.{group}")), nested(values)
        name = ", ".join(filter(None, (group, label_of(values)))) or "base"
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
            if both := sorted(tune.keys() & {key for t in layers for key, _ in flatten(t)}):
                raise UserError(f"[tune] would replace its {both[0]}. Set that in only one place.")
            build = functools.partial(
                loading.build, base, nested(dict(flatten(own))), point, changes
            )
            config = build({})
            variant = Variant(
                name=name,
                folder=folder_name(name),
                group=group,
                point=values,
                tune=tune,
                build=build,
                config=config,
                seeds=(config.train.seed,) if own_seeds is None else _seeds(own_seeds),
                published={k: conform(v, float, f"published.{k}") for k, v in published.items()},
            )
            for each in points_of(tune):
                variant.at(each)
            if tune and TUNING_SEED in variant.seeds:
                raise UserError(f"the seed {TUNING_SEED} is kept for [tune]. Choose another.")
        except UserError as error:
            problems.append(f"{name}: {error}")
            continue
        if (runs := runs + len(variant.seeds) + searched) > MAX_RUNS:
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


def _axes(table: Any, section: str) -> dict[str, list[Any]]:
    axes = dict(flatten(_table(table, section)))
    for key, values in axes.items():
        hint_of(key)
        if not isinstance(values, list) or not values:
            raise UserError(f"{section}.{key} must list its values, as in [0.1, 0.3].")
        if len(set(map(repr, values))) < len(values):
            raise UserError(f"{section}.{key} has a value twice. Remove one.")
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise UserError(f"[{section}] has over {MAX_RUNS:,} points. Split it.")
    return axes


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
