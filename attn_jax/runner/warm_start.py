"""A run that starts from another model, or from word vectors."""

import dataclasses

import jax
import numpy as np

from attn_jax import notices
from attn_jax.config import Config, DecodeConfig, ModelConfig, TaskConfig
from attn_jax.config.schema import named_tasks
from attn_jax.data import Tokenizer
from attn_jax.data.vectors import with_vectors
from attn_jax.errors import UserError
from attn_jax.models import named_weights
from attn_jax.models.weights import Weights
from attn_jax.parallel import hosts
from attn_jax.pipelines import Pipeline
from attn_jax.tasks.base import task_class
from attn_jax.tasks.mixture import Mixture

# How a model is trained, as opposed to what it is.
_OWN_KEYS = ("dropout", "attention_dropout", "activation_dropout", "backend", "dtype", "remat")


def inherit(config: Config, parent: Config) -> Config:
    """`config` with its parent's shape, and with the parent's decoding where it has only defaults."""
    asked, kept = config._overridden, {key: getattr(config.model, key) for key in _OWN_KEYS}
    for key in ("window", "attention"):  # these have no weights, so a run may bring its own
        if getattr(config.model, key) != getattr(ModelConfig(), key) or f"model.{key}" in asked:
            kept[key] = getattr(config.model, key)
    model = dataclasses.replace(parent.model, **kept)
    mine, theirs = dataclasses.asdict(config.model), dataclasses.asdict(model)
    if clashes := [key for key in mine if f"model.{key}" in asked and mine[key] != theirs[key]]:
        listing = "; ".join(f"model.{key}={theirs[key]}, not {mine[key]}" for key in clashes)
        raise UserError(f"init={config.init} has {listing}. A run takes its shape from init.")
    kinds = [task.kind for task in named_tasks(config).values()]
    if not model.decoder_layers and any(task_class(kind).needs_decoder for kind in kinds):
        raise UserError(f"init={config.init} is an encoder alone, and this task needs a decoder.")
    defaults = dataclasses.asdict(DecodeConfig())
    chosen = {
        key: value
        for key, value in dataclasses.asdict(config.decode).items()
        if value != defaults[key] or f"decode.{key}" in asked
    }
    decode, task = dataclasses.replace(parent.decode, **chosen), config.task
    if (
        task.pooler_activation == TaskConfig().pooler_activation
        and "task.pooler_activation" not in asked
    ):
        task = dataclasses.replace(task, pooler_activation=parent.task.pooler_activation)
    return dataclasses.replace(config, model=model, decode=decode, task=task)


def first_weights(mixture: Mixture, tokenizer: Tokenizer, parent: Pipeline | None) -> Weights:
    """The weights that do not start at random."""
    given = {} if parent is None else _inherited(mixture, parent)
    config = mixture.config
    if config.tokenizer.vectors is not None:
        names = {"embedding.table", "target_embedding.table"} & named_weights(
            mixture.skeleton
        ).keys()
        for name in sorted(names - given.keys()):
            key = jax.random.key(config.train.seed)
            given[name] = np.asarray(
                jax.jit(lambda key, n=name: mixture.random_weights(key)[n])(key)
            )
        for name in sorted(names):
            given[name] = with_vectors(
                given[name], config.tokenizer.vectors, tokenizer, encoding=config.data.encoding
            )
    return given


def _inherited(mixture: Mixture, parent: Pipeline) -> Weights:
    theirs, shapes = hosts.to_host(named_weights(parent.model)), named_weights(mixture.skeleton)
    parent_tasks = named_tasks(parent.config)
    given = {}
    for name, shape in shapes.items():
        sources = [name]
        if name.startswith("heads."):
            _, head, part = name.split(".", 2)
            sources = _head_sources(head, part, mixture.tasks[head].settings, dict(parent_tasks))
        if found := [s for s in sources if s in theirs and theirs[s].shape == shape.shape]:
            given[name] = theirs[found[0]]
    fresh = sorted(
        {
            name.removesuffix(".kernel").removesuffix(".bias")
            for name in shapes.keys() - given.keys()
        }
    )
    notices.say(
        f"Starting from {mixture.config.init}." + (f" New: {', '.join(fresh)}." if fresh else "")
    )
    return given


def _head_sources(
    head: str, part: str, task: TaskConfig, parents: dict[str, TaskConfig]
) -> list[str]:
    """Where a head's weight may come from: a head of its kind, or BERT's pre-trained pooler."""
    alike = [name for name in sorted(parents, key=head.__ne__) if parents[name].kind == task.kind]
    if part.startswith("classifier."):
        alike = [name for name in alike if parents[name].labels == task.labels]
    sources = [f"heads.{name}.{part}" for name in alike]
    if part.startswith("pooler."):
        sources += [f"heads.{name}.next_sentence.{part}" for name in parents]
    return sources
