"""Refuses keys that the user set and that nothing would read. `Mixture` does so for a task's own."""

import fnmatch

from attn_jax.config import Config
from attn_jax.config.schema import named_tasks
from attn_jax.errors import UserError
from attn_jax.tasks.base import task_class


def check_keys(config: Config) -> None:
    model, train = config.model, config.train
    writes = any(task_class(task.kind).needs_decoder for task in named_tasks(config).values())
    trains_vocabulary = config.init is not None or config.tokenizer.path is None
    needs = {  # whether it is read, and what that takes
        "decode.*": (writes, "a task that writes text"),
        "tokenizer.kind": (trains_vocabulary, "tokenizer.path=none"),
        "tokenizer.size": (trains_vocabulary, "tokenizer.path=none"),
        "model.relative_*": (model.positions == "relative", "model.positions=relative"),
        "model.*rotary_base": (model.positions == "rotary", "model.positions=rotary"),
        "model.window_rotary_base": (model.window is not None, "a model.window"),
        "model.first_norm": (model.pre_norm, "model.pre_norm=true"),
        "model.norm_bias": (model.norm == "layer", "model.norm=layer"),
        "model.remat_keeps": (model.remat, "model.remat=true"),
        "train.profile": (not train.steps or (train.profile or 0) <= train.steps, "a longer run"),
    }
    for pattern, (is_read, need) in needs.items():
        if not is_read and (keys := _chosen(config, pattern)):
            raise UserError(f"{keys} would have no effect: it needs {need}. Or leave it out.")


def check_optimizer_keys(config: Config, *, is_replaced: bool) -> None:
    if is_replaced and (keys := _chosen(config, "optimizer.*")):
        raise UserError(
            f"{keys} would have no effect, since optimizer= replaces all of [optimizer]. Leave it "
            "out, and build it into the Optax transformation."
        )


def _chosen(config: Config, pattern: str) -> str:
    return ", ".join(sorted(fnmatch.filter(config.chosen_keys(), pattern)))
