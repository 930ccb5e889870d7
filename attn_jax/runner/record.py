"""What a run folder says about its run, and whether a command may go on with it."""

import importlib.metadata
import json
import os
import platform
from typing import Any

from etils import epath

from attn_jax import __version__
from attn_jax.config import Config
from attn_jax.config.checks import Origin, Trait, keys_of
from attn_jax.config.loading import ALTERNATIVES, FORMAT
from attn_jax.config.schema import TABLES, with_origin
from attn_jax.config.tables import from_table, has_trait, nested
from attn_jax.data import Tokenizer
from attn_jax.errors import UserError
from attn_jax.pretrained import folder as model_folder
from attn_jax.pretrained.folder import RECORD
from attn_jax.storage import children, write_whole

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece")
_GROWN = ("row_length", "target_length")


def resumed(config: Config, stored: Config) -> Config:
    """The run's own config, with the keys that the user set in `config` on top."""
    before, now = keys_of(stored), keys_of(config)
    chosen = set(config.chosen_keys(or_stored=True))
    for name in config.tasks or stored.tasks:  # a task's data keys are laid over the shared ones
        for key in [key for key in chosen if key.startswith("data.")]:
            if (own := f"tasks.{name}.{key}") in now or (own in before and not config.tasks):
                chosen.add(own)
            elif own in before and config.tasks[name].data is None:
                chosen.add(own)
                now[own] = now[key]
    for key in [key for key in chosen if now.get(key) is not None]:
        section, _, name = key.rpartition(".")
        if name in (group := ALTERNATIVES.get(section.rpartition(".")[2], ())):
            chosen.update(f"{section}.{each}" for each in group)
    for table in chosen.intersection(TABLES):
        kept = {
            name: each for name, each in before[table].items() if f"{table}.{name}" not in chosen
        }
        now[table] = kept | now[table]
    if config.tasks and config.tasks.keys() != stored.tasks.keys():
        return config  # `changes` refuses it
    changed = {
        key: now.get(key)
        for key in chosen
        if now.get(key) != before.get(key) and not _awaits_data(key, now.get(key))
    }
    origin = Origin(config.origin.preset, config.chosen_keys() & changed.keys())
    return with_origin(from_table(nested(before | changed)), origin)


def as_finished(config: Config, stored: Config, checkpoints: int) -> Config:
    """A finished run's config, with only those changes that still have an effect."""
    usable = {
        key: value
        for key, value in keys_of(config).items()
        if not key.startswith(("model.", "optimizer.", "train.", "mesh."))
        or (key == "train.average" and value <= max(checkpoints, 1))
    }
    return with_origin(from_table(nested(keys_of(stored) | usable)), Origin())


def differences(config: Config, other: Config) -> list[str]:
    """The keys of the training itself in which `config` differs, as overrides."""
    theirs = keys_of(other)
    return [
        f"{key}={spelled(value)}"
        for key, value in keys_of(config).items()
        if key.startswith(("optimizer.", "train.", "mesh.")) and value != theirs[key]
    ]


def changes(
    stored: Config, config: Config, folder: epath.Path, *, prepared: bool = False
) -> dict[str, str]:
    """How each key of `config` differs from the run's. Raises if it would make another run of it.

    Until it is `prepared`, rows that are shorter than the run's may still grow to fit the data.
    """
    before, now = keys_of(stored), keys_of(config)

    def differs(key: str) -> bool:
        old, new = before.get(key), now.get(key)
        if old == new or _awaits_data(key, new) or (prepared and _awaits_data(key, old)):
            return False
        return prepared or not (key.endswith(_GROWN) and old and new and new < old)

    different = {
        key: f"{key} was {spelled(before.get(key))} and is now {spelled(now.get(key))}"
        for key in filter(differs, before | now)
    }
    moved = {"init"} if stored.lora.rank else set()  # a base model is known by its weights
    fixed = [key for key in different if not (key in moved or has_trait(key, Trait.MAY_CHANGE))]
    if refused := [different[key] for key in fixed]:
        raise UserError(
            f"{folder} holds a run with another config: {'; '.join(refused)}. Undo that to resume "
            f"it, or choose another --out (with init={folder} to start from its weights)."
        )
    return different


def spelled(value: Any) -> str:
    """As in an override."""
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return "none" if value in (None, ()) else text.lower() if isinstance(value, bool) else text


def _awaits_data(key: str, value: Any) -> bool:
    return value in (None, ()) and has_trait(key, Trait.FILLED_IN)


def read(folder: epath.Path) -> dict[str, Any]:
    """`run.json`. A run of format 1 has only `format`, `versions` and `data`."""
    try:
        found = json.loads((folder / RECORD).read_bytes())
        return found | {"data": dict(found["data"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / RECORD} is damaged. Restore it from a copy.") from None


def check_preset(folder: epath.Path, config: Config) -> None:
    """No key of a preset counts on resuming, so another one would be ignored."""
    began, now = read(folder).get("preset"), config.origin.preset
    if began and now not in (None, began):
        raise UserError(
            f"{folder} holds a run of the preset {began}, not of {now}. Name that one to resume "
            f"it, or choose another --out (with init={folder} to start from its weights)."
        )


def check_data(folder: epath.Path, fingerprints: dict[str, str]) -> None:
    stored = read(folder)["data"]
    for name, fingerprint in fingerprints.items():
        if stored.get(name) != fingerprint:
            raise UserError(
                f"The training data of {name} has changed since {folder} began: its fingerprint was "
                f"{str(stored.get(name))[:12]} and is now {fingerprint[:12]}. Bring the old data back "
                f"to resume, or choose another --out (with init={folder} to start from its weights). "
                "If it is the same table, name the columns that the run began with in data.columns "
                "and data.label."
            )


def versions() -> dict[str, str]:
    found = {"attn-jax": __version__, "python": platform.python_version()}
    return found | {name: importlib.metadata.version(name) for name in _LIBRARIES}


def write(
    folder: epath.Path,
    config: Config,
    tokenizer: Tokenizer,
    fingerprints: dict[str, str],
    init: str | None,
) -> None:
    """`init` is the checksum of the weights that the run starts from."""
    record = {"format": FORMAT, "versions": versions(), "data": fingerprints, "init": init}
    record |= {"preset": config.origin.preset, "working_folder": os.getcwd()}
    write_whole(folder / RECORD, json.dumps(record, indent=2).encode())
    for path in children(folder / "tokenizer"):
        if path.name not in tokenizer.files:  # from a start that never reached a checkpoint
            path.unlink()
    model_folder.write_tokenizer(folder, tokenizer)
    model_folder.write_config(folder, config)


def update(folder: epath.Path, config: Config) -> None:
    """On resuming. Relative paths have just been followed from this working folder."""
    if config != model_folder.read_config(folder):
        model_folder.write_config(folder, config)
    if (record := read(folder)).get("working_folder") != os.getcwd():
        record["working_folder"] = os.getcwd()
        write_whole(folder / RECORD, json.dumps(record, indent=2).encode())
