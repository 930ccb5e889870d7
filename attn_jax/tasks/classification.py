"""A label for a text, or for a pair of texts."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import DataConfig, TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.labelled import file_labelled, open_labelled
from attn_jax.data.labels import (
    Counts,
    check_count,
    classes_of,
    find_labels,
    note_on_lone,
    notes_on,
)
from attn_jax.data.splits import Split
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.models import ClassificationHead, Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.storage import PathLike
from attn_jax.tasks import measures
from attn_jax.tasks.base import (
    Heads,
    Metrics,
    blank_tokens,
    register_task,
)
from attn_jax.tasks.encoder_task import (
    LABEL_KEYS,
    TEXT_HEADS,
    TEXT_KEYS,
    TextTask,
    label_names,
    text_logits,
    text_outputs,
)
from attn_jax.training.gradients import Loss

_POSITIVE = re.compile(r"\+?1(\.0)?|\+|label_1|true|yes|pos(itive)?", re.IGNORECASE)
_MOST_NAMED = 20  # labels with an F1 of their own, each of which is a curve in the log


class Batch(NamedTuple):
    tokens: Tokens
    labels: Int[AnyArray, "batch places"]
    """1 more than the class of each example in the row; 0 where there is none."""


class Prediction(NamedTuple):
    """The likeliest label, and the probabilities of all."""

    label: str
    probability: float
    probabilities: dict[str, float]


@register_task("classification")
class Classification(TextTask):
    reads = (*TEXT_KEYS, *LABEL_KEYS)
    huggingface_heads: ClassVar[Heads] = TEXT_HEADS

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        single = config.get("problem_type") in (None, "single_label_classification")
        count = text_outputs(config, head)
        return TaskConfig(labels=label_names(config, count)) if single and count > 1 else None

    def open(self, split: str) -> Split:
        return open_labelled(self.data, split, self.settings.labels)

    def open_file(self, path: PathLike, data: DataConfig, trained_on: DataConfig | None) -> Split:
        return file_labelled(path, data, self.settings.labels, trained_on=trained_on)

    def texts(self) -> Iterable[str]:
        return (text for *texts, _ in self._training[0] for text in texts)

    def prepare(self, tokenizer: Tokenizer) -> str:
        split, counts, labels = self._training
        self.settings = dataclasses.replace(self.settings, labels=labels)
        classes = {name: [place] for name, place in self._classes(counts, split).items()}
        found, fingerprint = self.pack_texts(tokenizer, split, classes.get, labels)
        self._labels = found.ids
        notices.say(f"{len(labels):,} labels: {', '.join(labels[:20])}")
        return f"{fingerprint}:{labels}"

    def check_split(self, split: str) -> None:
        (self._examples if self.settings.labels else self.examples_of)(self.open(split))

    def head(self, rngs: nnx.Rngs) -> ClassificationHead:
        classes = len(self.settings.labels) or 2  # a plan is made before the labels are known
        return ClassificationHead(self.config.model, self.settings, classes, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed, tokens = self.placed(rows)
        labels = placed.table(self._labels[placed.examples] + 1, places_in(placed.length))
        return Batch(tokens, labels)

    def blank(self) -> Batch:
        length = self.data.row_length
        return Batch(blank_tokens(length, typed=True), np.zeros((1, places_in(length)), np.int32))

    def losses(self, model: Encoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        each = ops.cross_entropy(
            text_logits(model, batch.tokens, name=self.name, key=key), batch.labels - 1
        )
        counted = batch.labels > 0
        return {"classification": Loss(jnp.where(counted, each, 0).sum(), counted.sum())}

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`f1_NAME` is one label's F1, and `macro_f1` the mean over labels."""
        texts, truth = self._examples(split)
        log_probs = predictor.per_text(texts, _log_softmax, name=self.name)
        guesses, count = log_probs.argmax(axis=1), log_probs.shape[1]
        right = np.bincount(truth[truth == guesses], minlength=count)
        due, given = np.bincount(truth, minlength=count), np.bincount(guesses, minlength=count)
        return {
            "accuracy": float(right.sum() / len(truth)),
            **_f1_scores(self.settings.labels, right, due, given),
            "loss": float(-log_probs[np.arange(len(truth)), truth].mean()),
            "sentences": len(truth),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["accuracy"]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[str]:
        return [prediction.label for prediction in self.classify(predictor, texts)]

    def classify(self, predictor: Predictor, texts: Sequence[Any]) -> list[Prediction]:
        labels, predictions = self.settings.labels, []
        for row in np.exp(predictor.per_text(texts, _log_softmax, name=self.name)) if texts else []:
            every = dict(zip(labels, row.tolist(), strict=True))
            predictions.append(Prediction(labels[row.argmax()], float(row.max()), every))
        return predictions

    @functools.cached_property
    def _training(self) -> tuple[Split, Counts, tuple[str, ...]]:
        """The split, how often it has each spelling of a label, and the classes."""
        split = self.open(self.data.train)
        self.say_once(split.notes)
        counts = collections.Counter(record[-1] for record in split)
        guessed = self.data.label is None
        labels = self.settings.labels or find_labels(counts, split.name, guessed=guessed)
        check_count(labels, split.name)
        self.say_once(note_on_lone(counts, labels, split.name))
        return split, counts, labels

    def _examples(self, split: Split) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """The texts that have a label, and their classes."""
        records = list(split)
        classes = self._classes(collections.Counter(record[-1] for record in records), split)
        records = [record for record in records if record[-1] in classes]
        return [record[:-1] for record in records], np.array([classes[r[-1]] for r in records])

    def _classes(self, counts: Counts, split: Split) -> dict[str, int]:
        self.say_once(split.notes)
        classes = classes_of(counts, self.settings.labels, split.name)
        self.say_once(notes_on(counts, classes, self.settings.labels, split.name))
        return classes


def _f1_scores(
    labels: Sequence[str], right: np.ndarray, due: np.ndarray, given: np.ndarray
) -> Metrics:
    """A bare `f1` is the mean over many labels, or of two that of the one that means yes, if any."""
    each, occurs = measures.f1(right, due, given).tolist(), np.flatnonzero(due + given)
    scores = {"macro_f1": float(np.mean([each[n] for n in occurs]))}
    positive = [n for n, label in enumerate(labels) if _POSITIVE.fullmatch(label)]
    if len(labels) > 2:
        scores["f1"] = scores["macro_f1"]
    elif len(positive) == 1 and "2" not in labels:
        scores["f1"] = each[positive[0]]
    return scores | {f"f1_{labels[n]}": each[n] for n in occurs if len(labels) <= _MOST_NAMED}


def _log_softmax(
    model: Encoder, tokens: Tokens, *, name: str
) -> Float[Array, "batch places classes"]:
    return jax.nn.log_softmax(text_logits(model, tokens, name=name))
