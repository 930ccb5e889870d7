"""What a run folder says about its run, and whether a command may go on with it."""

import dataclasses
import importlib.metadata
import json
import platform

from etils import epath

from attn_jax import __version__, notices
from attn_jax.config import Config
from attn_jax.config.checks import Trait
from attn_jax.config.loading import FORMAT
from attn_jax.config.schema import named_tasks, replace_keys, with_tasks
from attn_jax.config.tables import flatten, has_trait, to_table
from attn_jax.data import Tokenizer
from attn_jax.errors import UserError
from attn_jax.pretrained import folder as model_folder
from attn_jax.pretrained.folder import RECORD
from attn_jax.storage import children, write_whole

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece")
_FORMER_BATCHES = {(25_600, 24_576)}  # then and now, of `base` and `big`


def with_former_presets(config: Config, stored: Config) -> Config:
    """A run goes on with the batch that its preset had when it began, unless the command sets one."""
    before, now = stored.train.batch_tokens, config.train.batch_tokens
    if (before, now) not in _FORMER_BATCHES or "train.batch_tokens" in config.overridden:
        return config
    return replace_keys(config, "train", batch_tokens=before)


def as_begun(config: Config, stored: Config) -> Config:
    """With the run's own batch and classes, whatever a preset or its data would give today."""
    if (kept := with_former_presets(config, stored)) is not config:
        notices.say(f"This run keeps its train.batch_tokens={kept.train.batch_tokens}.")
    began = {name: task.labels for name, task in named_tasks(stored).items()}
    tasks = {
        name: dataclasses.replace(task, labels=task.labels or began.get(name, ()))
        for name, task in named_tasks(config).items()
    }
    return with_tasks(kept, tasks)


def changes(stored: Config, config: Config, folder: epath.Path) -> list[str]:
    """How `config` differs from the run's. Raises if it would make another run of it."""
    before, now = (dict(flatten(to_table(each))) for each in (stored, config))

    different = {
        key: f"{key} was {before.get(key, 'none')} and is now {now.get(key, 'none')}"
        for key in before | now
        if before.get(key) != now.get(key)
        and not (now.get(key) in ("none", []) and has_trait(key, Trait.FILLED_IN))
    }
    moved = {"init"} if stored.lora.rank else set()  # a base model is known by its weights
    fixed = [key for key in different if not (key in moved or has_trait(key, Trait.MAY_CHANGE))]
    if refused := [different[key] for key in fixed]:
        raise UserError(
            f"{folder} holds a run with another config: {'; '.join(refused)}. Undo that to resume "
            f"it, or choose another --out (with init={folder} to start from its weights)."
        )
    return list(different.values())


def check_data(folder: epath.Path, fingerprints: dict[str, str]) -> None:
    try:
        stored = dict(json.loads((folder / RECORD).read_bytes())["data"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / RECORD} is damaged. Restore it from a copy.") from None
    for name, fingerprint in fingerprints.items():
        if stored.get(name) != fingerprint:
            raise UserError(
                f"The training data of {name} has changed since {folder} began: its fingerprint was "
                f"{str(stored.get(name))[:12]} and is now {fingerprint[:12]}. Bring the old data back "
                f"to resume, or choose another --out (with init={folder} to start from its weights). "
                "If it is the same table, its columns were guessed otherwise then: number them "
                "with data.columns and data.label. Pairs were data.columns=1,2, and an id may have "
                "been taken for the label, or for a first text."
            )


def versions() -> dict[str, str]:
    found = {"attn-jax": __version__, "python": platform.python_version()}
    return found | {name: importlib.metadata.version(name) for name in _LIBRARIES}


def write(
    folder: epath.Path, config: Config, tokenizer: Tokenizer, fingerprints: dict[str, str]
) -> None:
    record = {"format": FORMAT, "versions": versions(), "data": fingerprints}
    write_whole(folder / RECORD, json.dumps(record, indent=2).encode())
    for path in children(folder / "tokenizer"):
        if path.name not in tokenizer.files:  # from a start that never reached a checkpoint
            path.unlink()
    model_folder.write_tokenizer(folder, tokenizer)
    model_folder.write_config(folder, config)
