"""A study's folder: `study.json`, and a run folder at `VARIANT/seed-N` for each run."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from attn_jax.config.loading import FORMAT, check_format
from attn_jax.config.study import Point, Variant
from attn_jax.errors import UserError
from attn_jax.storage import check_is_new_or_ours, write_whole

MANIFEST, SPEEDS, TUNING = "study.json", "speeds.json", "tuning.json"
CUT_OFF = "This run was going when its process ended."


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of a report, and the runs that belong in it."""

    name: str
    runs: list[epath.Path]
    published: dict[str, float]
    study: epath.Path | None = None
    group: str = ""
    point: Point = dataclasses.field(default_factory=dict)
    tuning: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The `values` that its search chose, and the keys among them that lie at its `edge`."""
    speeds: Sequence[float] = ()


def run_folder(study: epath.Path, variant: str, seed: int) -> epath.Path:
    return study / variant / f"seed-{seed}"


def failure_note(run: epath.Path) -> epath.Path:
    return run.with_suffix(".failed")


def has_failed(run: epath.Path) -> bool:
    note = failure_note(run)
    return note.exists() and note.read_bytes().strip() != CUT_OFF.encode()


def kept(file: epath.Path) -> dict[str, Any]:
    """What a sweep has found and can find again, or nothing if it is absent or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def keep(file: epath.Path, content: Mapping[str, Any]) -> None:
    write_whole(file, json.dumps(content, indent=2, ensure_ascii=False).encode())


def check_is_ours(folder: epath.Path) -> None:
    check_is_new_or_ours(folder, MANIFEST, "a study")
    check_format(kept(folder / MANIFEST).get("format", FORMAT), str(folder / MANIFEST))


def chosen_keys(folder: epath.Path) -> dict[str, list[str]]:
    """By each variant's folder: the keys that a sweep has ever set for it."""
    return dict(kept(folder / MANIFEST).get("keys", {}))


def write(folder: epath.Path, variants: Sequence[Variant]) -> None:
    rows = [
        {"name": v.name, "folder": v.folder, "seeds": v.seeds, "published": dict(v.published)}
        | {"group": v.group, "point": v.point}
        for v in variants
    ]
    keys = chosen_keys(folder)
    keys |= {
        v.folder: sorted(v.config.chosen_keys().union(v.tune, keys.get(v.folder, ())))
        for v in variants
    }
    keep(folder / MANIFEST, {"format": FORMAT, "variants": rows, "keys": keys})
    for variant in variants:
        if not variant.tune:
            (folder / variant.folder / TUNING).unlink(missing_ok=True)


def read(folder: epath.Path) -> list[Entry]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        check_format(manifest["format"], str(path))
        entries, speeds = [], kept(folder / SPEEDS).get("tokens_per_second", {})
        for row in manifest["variants"]:
            if row["folder"] in ("", "..") or {"/", "\\"} & set(row["folder"]):
                raise ValueError  # it would lead out of the study
            runs = [run_folder(folder, row["folder"], int(seed)) for seed in row["seeds"]]
            published = {name: float(value) for name, value in row["published"].items()}
            place = str(row.get("group", row["name"])), dict(row.get("point", {}))
            found = kept(folder / row["folder"] / TUNING), speeds.get(row["folder"], ())
            entries.append(Entry(str(row["name"]), runs, published, folder, *place, *found))
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged. Run the sweep again, which rewrites it.") from None
    return entries
