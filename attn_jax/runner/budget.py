"""A run's length in steps, from whatever it is given in: epochs, tokens or FLOPs."""

import dataclasses
import math

from attn_jax.config import TrainConfig
from attn_jax.errors import UserError
from attn_jax.planning.flops import step_flops
from attn_jax.tasks.mixture import Mixture


def in_steps(mixture: Mixture) -> TrainConfig:
    """With `steps` at the first of its lengths to run out, so that the schedule ends there too."""
    train = mixture.train
    lengths: list[float | None] = [train.steps]
    if train.epochs and mixture.fingerprints:  # a plan has not read the data
        lengths.append(train.epochs * _steps_per_epoch(mixture))
    if train.tokens:
        lengths.append(train.tokens / mixture.tokens_per_step)
    if train.flops:
        lengths.append(train.flops / step_flops(mixture))
    steps = min(filter(None, lengths), default=None)
    return dataclasses.replace(train, steps=math.ceil(steps) if steps else None)


def _steps_per_epoch(mixture: Mixture) -> float:
    """Of the largest task."""
    rows = {task: task.rows_per_epoch() for task in mixture.tasks.values()}
    steps = [count / mixture.rows_per_step(task) for task, count in rows.items() if count]
    if not steps:
        raise UserError("train.epochs needs a task with `rows_per_epoch`. Set train.steps.")
    return max(steps)
