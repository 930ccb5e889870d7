"""A config's tasks together: one model, one objective, one vocabulary. One task is a mixture of one."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from attn_jax import notices
from attn_jax.config import Config, DataConfig, TrainConfig
from attn_jax.config.schema import filled_in, named_tasks, replace_keys, with_tasks
from attn_jax.data import Tokenizer
from attn_jax.data.cache import code_digest
from attn_jax.data.files.splits import MissingSplit
from attn_jax.data.tokenizers import load_tokenizer, train_tokenizer
from attn_jax.errors import UserError
from attn_jax.inference.batches import NotANumber
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Decoder, Encoder, Transformer, lora, named_weights, with_weights
from attn_jax.models.context import Watcher, watched
from attn_jax.models.parts import is_built_in
from attn_jax.models.weights import Weights, trained_names
from attn_jax.ops.dropout import split_key
from attn_jax.storage import PathLike, as_path, cache_folder, check_cache_is_writable, write_whole
from attn_jax.tasks.base import (
    Metrics,
    Task,
    checked,
    task_class,
)
from attn_jax.tasks.encoder_decoder.translation import Translation
from attn_jax.tasks.keys import check_keys
from attn_jax.tasks.lengths import rows_grow
from attn_jax.tasks.reading import ReadingTask
from attn_jax.training.feed import Feed, Source
from attn_jax.training.gradients import ADDED, LOGGED, Loss, Objective


class Mixture:
    """Each step has a batch of every task, and follows the weighted sum of their losses."""

    def __init__(self, config: Config, *, like: "Mixture | None" = None) -> None:
        """With `like`, the tasks are copies of that mixture's, with whatever they have prepared."""
        classes = {
            name: task_class(task.kind) for name, task in sorted(named_tasks(config).items())
        }
        if len(encoders := {task.needs_encoder for task in classes.values()}) > 1:
            raise UserError(
                "A causal model has no encoder, so it cannot learn a task that needs one."
            )
        if not (has_encoder := encoders.pop()):
            config = replace_keys(config, "model", encoder_layers=0)
        if config.lora.rank and config.init is None:
            raise UserError("lora.rank adapts a trained model. Name one with init=.")
        if not any(task.needs_decoder for task in classes.values()):
            config = replace_keys(config, "model", decoder_layers=0)
        elif not config.model.decoder_layers:
            raise UserError("This task needs a decoder, and model.decoder_layers is 0.")
        self.config, self.tasks, self._has_encoder = config, dict[str, Task](), has_encoder
        for name, kind in classes.items():
            self.tasks[name] = kind(name, config) if like is None else copy.copy(like.tasks[name])
            self.tasks[name].config = config
        self.fingerprints: dict[str, str] = {} if like is None else like.fingerprints
        """Of each task's training data, once that is prepared."""
        self.validated: list[str] = [] if like is None else like.validated
        self.inherited: Collection[str] | None = None if like is None else like.inherited
        """The weights that come from `init`, once that has been read."""

    def make_tokenizer(self) -> Tokenizer:
        """The user's, or one trained on the text of all tasks."""
        settings, tasks = self.config.tokenizer, self.tasks.values()
        if settings.path is not None:
            return load_tokenizer(settings.path)
        digests = [(type(t).__name__, code_digest(t), t.digest(t.data.train)) for t in tasks]
        markers = list(dict.fromkeys(marker for task in tasks for marker in task.markers()))
        key = hashlib.sha256(
            repr((digests, settings.kind, settings.size, *markers)).encode()
        ).hexdigest()
        cached = as_path(cache_folder("vocabularies")) / f"{key[:32]}.model"
        # A subclass of a built-in task may change the texts, and leave their digest as it is.
        changed = any(isinstance(t, ReadingTask) and not is_built_in(type(t)) for t in tasks)
        cacheable = not changed and all(digest for *_, digest in digests)
        if cacheable and cached.exists():
            with contextlib.suppress(UserError):  # a damaged one is made again
                return load_tokenizer(cached)
        if cacheable:
            check_cache_is_writable(cached.parent)
        notices.say(f"Training a {settings.kind} vocabulary.")
        texts = itertools.chain.from_iterable(task.texts() for task in tasks)
        tokenizer = train_tokenizer(texts, settings.size, kind=settings.kind, markers=markers)
        if cacheable:
            write_whole(cached, *tokenizer.files.values())
        return tokenizer

    def prepared(self, tokenizer: Tokenizer) -> "Mixture":
        """With all data ready, and the config completed from it."""
        self.check()
        size = self.config.model.vocab_size or tokenizer.size
        if not tokenizer.fits(size):
            raise UserError(f"model.vocab_size={size} is below the tokenizer's {tokenizer.size}.")
        ready = self.with_model(vocab_size=size)
        ready.fingerprints, ready.validated = {}, []
        for name, task in ready.tasks.items():
            ready.fingerprints[name] = task.prepare(tokenizer)
            ready.validated += [name] * self._check_splits(task, tokenizer)
        if self.config.train.patience and not ready.validated:
            raise UserError("train.patience needs validation: its data, and train.validate_every.")
        return Mixture(_as_found(ready.config, ready.tasks.values()), like=ready)

    @property
    def train(self) -> TrainConfig:
        """With all that is no `nnx.Param` frozen."""
        train = self.config.train
        if self.config.data.edition > 1:  # runs of format 1 have trained every array
            fixed = named_weights(self.skeleton).keys() - trained_names(self.skeleton)
            fixed -= self.base_names
            train = dataclasses.replace(train, freeze=(*train.freeze, *sorted(fixed)))
        return train

    def rows_per_step(self, task: Task) -> int:
        return max(1, self.config.train.batch_tokens // task.data.row_length)

    @property
    def tokens_per_step(self) -> int:
        """Token slots a side, of all tasks."""
        return sum(self.rows_per_step(task) * task.data.row_length for task in self.tasks.values())

    def check(self) -> None:
        """Raises what is wrong with the config whatever its data: unread keys, and rows' lengths."""
        check_keys(self.config, self.tasks.values())
        for task in self.tasks.values():
            task.check_settings()
        length, limit = (
            max(task.data.row_length for task in self.tasks.values()),
            self.config.model.max_length,
        )
        if length > limit:
            raise UserError(
                f"data.row_length={length} is over model.max_length={limit}. Change one of them."
            )
        parts = self.config.mesh.sequence
        if uneven := [t.data.row_length for t in self.tasks.values() if t.data.row_length % parts]:
            raise UserError(f"mesh.sequence={parts} must divide data.row_length={uneven[0]}.")

    def with_model(self, **settings: Any) -> "Mixture":
        """The same tasks and data, around a model with other `settings`."""
        return Mixture(replace_keys(self.config, "model", **settings), like=self)

    def build_model(self, key: PRNGKeyArray) -> Encoder | Decoder:
        rngs, config = nnx.Rngs(params=key), self.config.model
        with_encoder = Transformer if config.decoder_layers else Encoder
        model: Any = (with_encoder if self._has_encoder else Decoder)(config, rngs=rngs)
        for name, task in self.tasks.items():
            if (head := task.head(rngs)) is not None:
                model.heads[name] = head
        if self.config.lora.rank:
            lora.adapt(model, self.config.lora, rngs=rngs)
        return model

    def random_weights(self, key: PRNGKeyArray) -> Weights:
        return named_weights(self.build_model(key))

    @functools.cached_property
    def skeleton(self) -> Encoder | Decoder:
        """The model with shapes in place of weights."""
        return jax.eval_shape(lambda: self.build_model(jax.random.key(0)))

    @property
    def base_names(self) -> frozenset[str]:
        """The weights that a run with adapters neither trains nor saves. A plan takes heads to be new."""
        if not self.config.lora.rank:
            return frozenset()
        names = named_weights(self.skeleton)
        body = (n for n in names if not (lora.is_adapter(n) or n.startswith("heads.")))
        return frozenset(body if self.inherited is None else self.inherited)

    def predictor(self, weights: Weights, tokenizer: Tokenizer, mesh: Mesh) -> Predictor:
        return Predictor(with_weights(self.skeleton, weights), tokenizer, self.config, mesh)

    def objective(self) -> Objective:
        def losses(weights: Weights, batch: dict[str, Any], key: PRNGKeyArray) -> dict[str, Loss]:
            model, keys = with_weights(self.skeleton, weights), split_key(key, len(self.tasks))
            found = dict[str, Loss]()
            for task, own_key in zip(self.tasks.values(), keys, strict=True):
                watcher = Watcher(scalars=True)
                own = task.losses(watched(model, watcher), batch[task.name], own_key)
                for kind, each in (("", own), (ADDED, watcher.losses), (LOGGED, watcher.logged)):
                    found |= {
                        kind + self.label(task, n): Loss(*map(jnp.float32, each[n])) for n in each
                    }
            return found

        def factor(label: str) -> float:
            task = label.removeprefix(ADDED).partition("/")[0]
            return self.config.tasks.get(task, self.config.task).weight

        def count_tokens(batch: dict[str, Any]) -> Any:
            return sum(task.count_tokens(batch[name]) for name, task in self.tasks.items())

        return Objective(
            losses, factor, count_tokens, all(t.separable for t in self.tasks.values())
        )

    def feed(self, mesh: Mesh) -> Feed:
        train, sources = self.config.train, {}
        for name, task in self.tasks.items():
            rows = self.rows_per_step(task)
            sources[name] = Source(rows, task.batch, jax.tree.map(np.asarray, task.blank()))
        return Feed(sources, train.microbatches, mesh)

    def evaluate(self, task: Task, predictor: Predictor, split: str | None = None) -> Metrics:
        """A task's scores on a split of its own data; by default, on validation."""
        self._prepare_to_evaluate(task, predictor.tokenizer)
        return checked(task.evaluate(_for_own_data(task, predictor), split or task.data.validation))

    def examples(self, task: Task, predictor: Predictor, split: str) -> list[str]:
        return task.examples(_for_own_data(task, predictor), split)

    def evaluate_file(
        self, task: Task, predictor: Predictor, path: PathLike, **options: Any
    ) -> Metrics:
        self._prepare_to_evaluate(task, predictor.tokenizer)
        return checked(task.evaluate_file(predictor, path, **options))

    def validate(self, predictor: Predictor) -> tuple[dict[str, float], float | None]:
        """One task is judged by its own score; several, by the weighted sum of their losses."""
        line, scores = {}, []
        for task in map(self.tasks.__getitem__, self.validated):
            try:
                own = _for_own_data(task, predictor)
                metrics = task.evaluate(own, task.data.validation, quick=True)
            except NotANumber:  # the loop decides what becomes of the run
                return {self.label(task, "val_loss"): math.nan}, math.nan
            if metrics:
                for name, value in metrics.items():
                    if isinstance(value, float | np.floating):
                        line[self.label(task, f"val_{name}")] = float(value)
                alone = len(self.tasks) == 1
                scores.append(
                    task.score(metrics) if alone else -task.settings.weight * metrics["loss"]
                )
        return line, float(sum(scores)) if scores else None

    def validation_digest(self) -> str:
        """Changes when scores from before and after cannot be compared."""
        facts: list[object] = []
        for task in map(self.tasks.__getitem__, self.validated):
            with contextlib.suppress(MissingSplit):  # it is held out of the training data
                facts += [task.name, task.digest(task.data.validation)]
            data = task.data
            facts += [task.settings.metric, task.settings.longest_answer]
            facts += [data.columns, data.label, data.classes, data.encoding]
        decode = self.config.decode
        facts += [decode.extra_length, decode.max_length, decode.min_length, decode.no_repeat_ngram]
        facts += [decode.split_sentences, self.config.embed.max_length]
        facts += [*decode.stop, *{decode.repetition_penalty, decode.placeholders} - {1, None}]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def label(self, task: Task, name: str) -> str:
        """The name under which a task's number is reported."""
        return f"{task.name}/{name}" if self.config.tasks else name

    def _prepare_to_evaluate(self, task: Task, tokenizer: Tokenizer) -> None:
        """The built-in tasks need nothing, so that they are scored far from their training data."""
        prepare = type(task).prepare
        if not self.fingerprints and (prepare is Task.prepare or not is_built_in(prepare)):
            task.prepare(tokenizer)

    def _check_splits(self, task: Task, tokenizer: Tokenizer) -> bool:
        """Whether the task is validated."""

        def check(split: str) -> None:
            task.check_split(split)
            if isinstance(task, ReadingTask) and rows_grow(task.data):
                task.check_lengths(tokenizer, split)

        if task.data.test is not None:
            check(task.data.test)
        if not self.config.train.validate_every:
            return False
        if isinstance(task, Translation) and task.trains_on_validation:
            notices.say(
                "That would leave no pair, so they stay in, and the run goes without validation. To "
                f"score on the training data itself, set data.validation={task.data.train}."
            )
            return False
        try:
            check(task.data.validation)
        except MissingSplit as error:
            if task.data.validation != DataConfig().validation:
                raise
            notices.say(f"Training without validation. {error}")
            return False
        return True


def _for_own_data(task: Task, predictor: Predictor) -> Predictor:
    """A text that no check refused before training is cut: it must not end the run midway."""
    refused = isinstance(task, ReadingTask) and rows_grow(task.data)
    return predictor if refused else dataclasses.replace(predictor, cuts=True)


def _as_found(config: Config, tasks: Collection[Task]) -> Config:
    """The config, with what the tasks have found in their data."""
    for task in tasks:
        if not config.tasks:
            config = filled_in(config, data=task.data)
        # A stored run of the first edition is refused if its tasks gain keys that they did not have.
        elif task.settings.data or (task.data != config.data and config.data.edition > 1):
            task.settings = dataclasses.replace(task.settings, data=task.data)
    splits = {task.single_sentences for task in tasks if isinstance(task, Translation)}
    if config.decode.split_sentences is None and len(splits) == 1:
        config = replace_keys(config, "decode", split_sentences=splits.pop())
    drops = any(task.drops_placeholders for task in tasks if isinstance(task, Translation))
    if config.decode.placeholders is None and drops:
        config = replace_keys(config, "decode", placeholders=False)
    return with_tasks(config, {task.name: task.settings for task in tasks})
