"""A label for a text, or for a pair of texts."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.examples import LABELLED
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError, suggestion
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.heads import ClassificationHead, DecoderClassificationHead
from attn_jax.tasks.base import (
    Heads,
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
from attn_jax.viz.confusion import Confusion

_POSITIVE = re.compile(r"\+?1(\.0)?|\+|label_1|true|yes|pos(itive)?", re.IGNORECASE)
_MOST_NAMED = 20  # labels


class Batch(NamedTuple):
    tokens: Tokens
    labels: Int[AnyArray, "batch places"]
    """1 more than the class of each example in the row; 0 where there is none."""


class Prediction(NamedTuple):
    """The likeliest label, and the probabilities of all."""

    label: str
    probability: float
    probabilities: dict[str, float]

    @classmethod
    def of(cls, labels: Sequence[str], row: Float[np.ndarray, " labels"]) -> "Prediction":
        return cls(
            labels[int(row.argmax())],
            float(row.max()),
            dict(zip(labels, row.tolist(), strict=True)),
        )


@register_task("classification")
class Classification(LabelledText):
    roles = LABELLED
    reads: ClassVar[Sequence[str]] = (*TEXT_KEYS, *LABEL_KEYS, "task.class_weights")
    huggingface_heads = TEXT_HEADS
    _weights: Float[np.ndarray, " classes"] | None = None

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
        if self.settings.class_weights:
            self._weights = self._class_weights(np.bincount(found.ids, minlength=self.class_count))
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
        weights = batch.labels > 0
        if self._weights is not None:  # a weighted mean, as PyTorch's is
            weights = weights * jnp.asarray(self._weights)[batch.labels - 1]
        return {
            "classification": Loss(jnp.where(weights > 0, weights * each, 0).sum(), weights.sum())
        }

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        """Each number of a validation is a curve in the log, so that has fewer."""
        named = ("f1_",) * (self.class_count > _MOST_NAMED)
        dropped = ("precision_", "recall_", *named) if quick else ()
        return {
            k: v for k, v in super().evaluate(predictor, split).items() if not k.startswith(dropped)
        }

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`precision_NAME`, `recall_NAME` and `f1_NAME` are of one label, and `macro_f1` of all."""
        classes = self.classes_in(split)
        records = [record for record in split if record[-1] in classes]
        texts, truth = [r[:-1] for r in records], np.array([classes[r[-1]] for r in records])
        log_probs = predictor.per_text(texts, _log_softmax, name=self.name)
        guesses, count = log_probs.argmax(axis=1), log_probs.shape[1]
        right = np.bincount(truth[truth == guesses], minlength=count)
        due, given = np.bincount(truth, minlength=count), np.bincount(guesses, minlength=count)
        labels, confusion = self.settings.labels, Confusion()
        for (true, guess), times in sorted(
            collections.Counter(zip(truth, guesses, strict=True)).items()
        ):
            confusion.setdefault(labels[true], {})[labels[guess]] = times
        return {
            "accuracy": float(right.sum() / len(truth)),
            **_f1_scores(labels, right, due, given),
            "loss": float(-log_probs[np.arange(len(truth)), truth].mean()),
            "sentences": len(truth),
            "confusion": confusion,
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["macro_f1" if self.settings.class_weights else "accuracy"]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[str]:
        return [prediction.label for prediction in self.classify(predictor, texts)]

    def classify(self, predictor: Predictor, texts: Sequence[Any]) -> list[Prediction]:
        rows = np.exp(predictor.per_text(texts, _log_softmax, name=self.name)) if texts else []
        return [Prediction.of(self.settings.labels, row) for row in rows]

    def _class_weights(self, counts: Int[np.ndarray, " classes"]) -> Float[np.ndarray, " classes"]:
        labels, named = self.settings.labels, self.settings.label_weights
        for unknown in named.keys() - set(labels):
            raise UserError(
                f"task.class_weights: no label is {unknown!r}. {suggestion(unknown, labels)}"
            )
        balanced = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        weights = np.array(
            [named.get(name, 1) for name in labels] if named else balanced, np.float32
        )
        listing = map("{} {:.3g}".format, labels[:_MOST_NAMED], weights)
        notices.say(f"Class weights: {', '.join(listing)}.")
        return weights


@register_task("decoder_classification")
class DecoderClassification(Classification):
    """As BART classifies: through its encoder and its decoder."""

    needs_decoder = True
    reads = (*LABEL_KEYS, "data.label", "task.class_weights")
    huggingface_heads: ClassVar[Heads] = {
        "bart": (
            "BartForSequenceClassification",
            {"pooler": "classification_head.dense", "classifier": "classification_head.out_proj"},
        )
    }

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        bias, end = head("classifier.bias"), config.get("eos_token_id", 2)
        single = config.get("problem_type") in (None, "single_label_classification")
        usual = single and config.get("decoder_start_token_id", end) == end
        return (
            TaskConfig(labels=label_names(config, len(bias)))
            if usual and np.size(bias) > 1
            else None
        )

    def head(self, rngs: nnx.Rngs) -> ClassificationHead:
        settings = dataclasses.replace(self.settings, pooling="last")
        return DecoderClassificationHead(self.config.model, settings, self.class_count, rngs=rngs)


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
    by_label = {
        "precision": right / np.maximum(given, 1),
        "recall": right / np.maximum(due, 1),
        "f1": each,
    }
    return scores | {
        f"{name}_{labels[n]}": float(own[n]) for n in occurs for name, own in by_label.items()
    }


def _log_softmax(
    model: Encoder, tokens: Tokens, *, name: str
) -> Float[Array, "batch places classes"]:
    return jax.nn.log_softmax(text_logits(model, tokens, name=name))
