"""Any number of labels for a text, or for a pair of texts: each is a yes or no of its own."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Bool, PRNGKeyArray

from attn_jax import notices
from attn_jax.config import DataConfig, TaskConfig
from attn_jax.data import Tokenizer, targets
from attn_jax.data.labels import classes_of, find_labels, note_on_lone, notes_on
from attn_jax.data.splits import Split, find_split
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.models import ClassificationHead, Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.storage import PathLike
from attn_jax.tasks import measures
from attn_jax.tasks.base import Heads, Metrics, blank_tokens, register_task
from attn_jax.tasks.encoder_task import (
    LABEL_KEYS,
    TEXT_HEADS,
    TEXT_KEYS,
    TextTask,
    held_places,
    label_names,
    text_logits,
    text_outputs,
)
from attn_jax.training.gradients import Loss

_PROBLEM = "multi_label_classification"


class Batch(NamedTuple):
    tokens: Tokens
    marks: Bool[AnyArray, "batch places labels"]


class Labels(NamedTuple):
    """The labels that are likelier than not, likeliest first, and the probabilities of all."""

    labels: list[str]
    probabilities: dict[str, float]


@register_task("multi_label")
class MultiLabel(TextTask):
    reads = (*TEXT_KEYS, *LABEL_KEYS)
    takes_pairs = True
    huggingface_heads: ClassVar[Heads] = TEXT_HEADS

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        count = text_outputs(config, head) if config.get("problem_type") == _PROBLEM else 0
        return TaskConfig(labels=label_names(config, count)) if count else None

    @classmethod
    def to_huggingface(cls, settings: TaskConfig) -> dict[str, Any]:
        return {"problem_type": _PROBLEM}

    def open(self, split: str) -> Split:
        return self.open_file(find_split(self.data, split, targets.SUFFIXES), self.data, self.data)

    def open_file(self, path: PathLike, data: DataConfig, trained_on: DataConfig | None) -> Split:
        return targets.file_multi_labelled(path, data, trained_on)

    def texts(self) -> Iterable[str]:
        return (text for *texts, _ in self.open(self.data.train) for text in texts)

    def prepare(self, tokenizer: Tokenizer) -> str:
        records = self.examples_of(split := self.open(self.data.train))
        labels = self.settings.labels or find_labels(_counts(records), split.name, guessed=False)
        self.settings = dataclasses.replace(self.settings, labels=labels)
        self.say_once(note_on_lone(_counts(records), labels, split.name))
        classes = self._classes(records, split.name)
        self._classes_of, fingerprint = self.pack_texts(
            tokenizer, split, lambda names: [classes[n] for n in names if n in classes], labels
        )
        notices.say(f"{len(labels):,} labels: {', '.join(labels[:20])}")
        return f"{fingerprint}:{labels}"

    def check_split(self, split: str) -> None:
        records = self.examples_of(opened := self.open(split))
        if self.settings.labels:
            self._classes(records, opened.name)

    def head(self, rngs: nnx.Rngs) -> ClassificationHead:
        return ClassificationHead(self.config.model, self.settings, self._count, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed, tokens = self.placed(rows)
        marks = np.zeros((placed.height, places_in(placed.length), self._count), bool)
        for example, row, place in zip(placed.examples, placed.rows, placed.places, strict=True):
            marks[row, place, self._classes_of[example]] = True
        return Batch(tokens, marks)

    def blank(self) -> Batch:
        length = self.data.row_length
        return Batch(
            blank_tokens(length, typed=True), np.zeros((1, places_in(length), self._count), bool)
        )

    def losses(self, model: Encoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        logits, counted = (
            text_logits(model, batch.tokens, name=self.name, key=key),
            held_places(batch.tokens),
        )
        each = optax.sigmoid_binary_cross_entropy(logits, batch.marks).mean(axis=-1)
        return {"multi_label": Loss(jnp.where(counted, each, 0).sum(), counted.sum())}

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`macro_f1` is the mean over all labels, and `accuracy` the share of texts with all right."""
        records = self.examples_of(split)
        classes, truth = (
            self._classes(records, split.name),
            np.zeros((len(records), self._count), bool),
        )
        for row, record in zip(truth, records, strict=True):
            row[[classes[name] for name in record[-1] if name in classes]] = True
        logits = predictor.per_text(
            [record[:-1] for record in records], text_logits, name=self.name
        )
        guesses = logits > 0
        counts = np.array([truth & guesses, truth, guesses]).sum(axis=1)
        return {
            "micro_f1": float(measures.f1(*counts.sum(axis=1))),
            "macro_f1": float(measures.f1(*counts).mean()),
            "accuracy": float((truth == guesses).all(axis=1).mean()),
            "loss": float(np.logaddexp(0, np.where(truth, -logits, logits)).mean()),
            "sentences": len(records),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["micro_f1"]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[list[str]]:
        return [found.labels for found in self.classify(predictor, texts)]

    def classify(self, predictor: Predictor, texts: Sequence[Any]) -> list[Labels]:
        labels, found = self.settings.labels, []
        for row in predictor.per_text(texts, text_logits, name=self.name) if texts else ():
            chosen = [labels[place] for place in np.argsort(-row) if row[place] > 0]
            found.append(
                Labels(
                    chosen, dict(zip(labels, np.exp(-np.logaddexp(0, -row)).tolist(), strict=True))
                )
            )
        return found

    @property
    def _count(self) -> int:
        return len(self.settings.labels) or 2  # a plan is made before the labels are known

    def _classes(self, records: list[Any], source: str) -> dict[str, int]:
        counts, labels = _counts(records), self.settings.labels
        classes = classes_of(counts, labels, source)
        self.say_once(notes_on(counts, classes, labels, source))
        return classes


def _counts(records: list[Any]) -> Mapping[str, int]:
    return collections.Counter(name for record in records for name in record[-1])
