"""A study's folder: `study.json`, and a run folder at `VARIANT/seed-N` for each run."""

import contextlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from attn_jax.config.loading import FORMAT, check_format
from attn_jax.config.study import Variant
from attn_jax.errors import UserError
from attn_jax.storage import check_is_new_or_ours, write_whole

MANIFEST = "study.json"


class Entry(NamedTuple):
    """A row of a report, and the runs that belong in it."""

    name: str
    runs: list[epath.Path]
    published: dict[str, float]


def run_folder(study: epath.Path, variant: str, seed: int) -> epath.Path:
    return study / variant / f"seed-{seed}"


def check_is_ours(folder: epath.Path) -> None:
    check_is_new_or_ours(folder, MANIFEST, "a study")
    version = FORMAT
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # it is written anew
        version = json.loads((folder / MANIFEST).read_bytes())["format"]
    check_format(version, str(folder / MANIFEST))


def chosen_keys(folder: epath.Path) -> dict[str, list[str]]:
    """By each variant's folder: the keys that a sweep has ever set for it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # it is written anew
        return dict(json.loads((folder / MANIFEST).read_bytes())["keys"])
    return {}


def write(folder: epath.Path, variants: Sequence[Variant]) -> None:
    rows = [
        {"name": v.name, "folder": v.folder, "seeds": v.seeds, "published": dict(v.published)}
        for v in variants
    ]
    keys = chosen_keys(folder)
    keys |= {
        v.folder: sorted(v.config.chosen_keys().union(keys.get(v.folder, ()))) for v in variants
    }
    text = json.dumps(
        {"format": FORMAT, "variants": rows, "keys": keys}, indent=2, ensure_ascii=False
    )
    write_whole(folder / MANIFEST, text.encode())


def read(folder: epath.Path) -> list[Entry]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        check_format(manifest["format"], str(path))
        entries = []
        for row in manifest["variants"]:
            if row["folder"] in ("", "..") or {"/", "\\"} & set(row["folder"]):
                raise ValueError  # it would lead out of the study
            runs = [run_folder(folder, row["folder"], int(seed)) for seed in row["seeds"]]
            published = {name: float(value) for name, value in row["published"].items()}
            entries.append(Entry(str(row["name"]), runs, published))
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged. Run the sweep again, which rewrites it.") from None
    return entries
