"""Finds a run's own data from any working folder, though its config names that by relative paths."""

import contextlib
import dataclasses
import json
import os
import re

from etils import epath

from attn_jax.config import Config, DataConfig
from attn_jax.config.schema import filled_in
from attn_jax.pretrained.folder import RECORD
from attn_jax.storage import is_remote


def with_own_data(run: epath.Path, config: Config) -> Config:
    """Paths that still exist where the run was started lead there. The others stay as they are."""
    start = None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # format 1 does not say
        start = str(json.loads((run / RECORD).read_bytes())["working_folder"])
    if start is None:
        return config

    def found(data: DataConfig) -> DataConfig:
        names = {key: getattr(data, key) for key in ("train", "validation", "test")}
        names = {key: name for key, name in names.items() if name and "/" in name}
        names |= {key: name for key in ("path", "tfds") if (name := getattr(data, key))}
        places = {
            key: os.path.join(start, name)
            for key, name in names.items()
            if not (is_remote(name) or name.startswith("~"))
        }
        return dataclasses.replace(data, **{k: v for k, v in places.items() if _is_there(v, start)})  # type: ignore[arg-type]

    tasks = {
        name: dataclasses.replace(task, data=task.data and found(task.data))
        for name, task in config.tasks.items()
    }
    return filled_in(config, data=found(config.data), tasks=tasks)


def is_surely_own(data: DataConfig) -> bool:
    """After `with_own_data`: whether it means the same from every working folder."""
    return data.path is None or is_remote(data.path) or os.path.isabs(os.path.expanduser(data.path))


def _is_there(path: str, start: str) -> bool:
    """Of a pattern, the folder before its first wildcard must be."""
    fixed = re.split(r"[/\\][^/\\]*[*?{\[]", path[len(start) :])[0]
    return os.path.exists(path) or os.path.exists(start + fixed)
