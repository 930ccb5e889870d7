"""A study's folder: `study.json`, and a run folder at `VARIANT/seed-N` for each run."""

import contextlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from attn_jax.config.loading import FORMAT, check_format
from attn_jax.config.study import Variant
from attn_jax.errors import UserError
from attn_jax.storage import write_whole

MANIFEST = "study.json"


class Entry(NamedTuple):
    """A row of a report, and the runs that belong in it."""

    name: str
    runs: list[epath.Path]
    published: dict[str, float]


def run_folder(study: epath.Path, variant: str, seed: int) -> epath.Path:
    return study / variant / f"seed-{seed}"


def check_is_ours(folder: epath.Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. A study needs a folder.")
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if MANIFEST in names:
        version = FORMAT
        with contextlib.suppress(ValueError, KeyError, TypeError):  # it is about to be written anew
            version = json.loads((folder / MANIFEST).read_bytes())["format"]
        check_format(version, str(folder / MANIFEST))
    elif any(not name.startswith(".") for name in names):
        raise UserError(f"{folder} is not empty, and is not a study. Choose a new folder.")


def write(folder: epath.Path, variants: Sequence[Variant]) -> None:
    rows = [
        {"name": v.name, "folder": v.folder, "seeds": v.seeds, "published": dict(v.published)}
        for v in variants
    ]
    text = json.dumps({"format": FORMAT, "variants": rows}, indent=2, ensure_ascii=False)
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
