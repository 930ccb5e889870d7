"""Refuses a key that the user has set, and that no task of the run reads."""

import fnmatch
from collections.abc import Collection

from attn_jax.config import Config
from attn_jax.config.tables import flatten, to_table
from attn_jax.errors import UserError
from attn_jax.tasks.base import Task

_SECTIONS = ("task.", "tasks.", "data.", "embed.", "decode.")
_READ_BY_ALL = (
    *("task.kind", "task.weight", "data.path", "data.tfds", "data.corpus", "data.encoding"),
    *("data.train", "data.validation", "data.test", "data.columns", "data.row_length"),
    *("data.too_long", "data.edition", "data.found_*"),
)


def check_keys(config: Config, tasks: Collection[Task]) -> None:
    values = dict(flatten(to_table(config)))
    for key in sorted(config.chosen_keys()):
        if key.startswith(_SECTIONS) and values.get(key, "none") not in ("none", "", []):
            _check(key, config, tasks)


def _check(key: str, config: Config, tasks: Collection[Task]) -> None:
    section, _, own = key.partition(".")
    if section == "task" and config.tasks:
        raise UserError(f"With several tasks, nothing reads {key}. Set tasks.NAME.{own}.")
    if section == "tasks":
        name, _, own = own.partition(".")
        tasks = [task for task in tasks if task.name == name]
        own = own if own.startswith("data.") else f"task.{own}"
    if not any(_reads(task, own if section == "tasks" else key) for task in tasks):
        kinds = " or ".join(sorted({task.settings.kind for task in tasks}))
        raise UserError(
            f"{key} has no effect on {kinds}. Leave it out, or choose a task.kind that reads it."
        )


def _reads(task: Task, key: str) -> bool:
    declared = vars(type(task)).get("reads")  # a subclass may read more than its parent
    return declared is None or any(
        fnmatch.fnmatchcase(key, pattern) for pattern in (*_READ_BY_ALL, *declared)
    )
