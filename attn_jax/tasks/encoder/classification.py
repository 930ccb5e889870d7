"""A label for a text, or for a pair of texts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.examples import LABELLED
from attn_jax.data.files.splits import Split
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.heads import ClassificationHead
from attn_jax.tasks.base import (
    Metrics,
    blank_tokens,
    register_task,
)
from attn_jax.tasks.encoder.base import (
    LABEL_KEYS,
    TEXT_HEADS,
    TEXT_KEYS,
    label_names,
    text_logits,
    text_outputs,
)
from attn_jax.tasks.encoder.labelled_text import LabelledText
from attn_jax.tasks.metrics import measures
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
class Classification(LabelledText):
    roles = LABELLED
    reads = (*TEXT_KEYS, *LABEL_KEYS)
    huggingface_heads = TEXT_HEADS

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        single = config.get("problem_type") in (None, "single_label_classification")
        count = text_outputs(config, head)
        return TaskConfig(labels=label_names(config, count)) if single and count > 1 else None

    def prepare(self, tokenizer: Tokenizer) -> str:
        split = self.open_training()
        classes = {name: [place] for name, place in self.classes_in(split).items()}
        found, fingerprint = self.pack_texts(tokenizer, split, classes.get, self.settings.labels)
        self._labels = found.ids
        return f"{fingerprint}:{self.settings.labels}"

    def head(self, rngs: nnx.Rngs) -> ClassificationHead:
        return ClassificationHead(self.config.model, self.settings, self.class_count, rngs=rngs)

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
        classes = self.classes_in(split)
        records = [record for record in split if record[-1] in classes]
        texts, truth = [r[:-1] for r in records], np.array([classes[r[-1]] for r in records])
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


def _f1_scores(
    labels: Sequence[str], right: np.ndarray, due: np.ndarray, given: np.ndarray
) -> Metrics:
    """A bare `f1` is the mean over many labels, or of two that of the one that means yes, if any."""
    each, occurs = measures.f1(right, due, given).tolist(), np.flatnonzero(due + given).tolist()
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
