"""Any number of labels for a text, or for a pair of texts: each is a yes or no of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Bool, PRNGKeyArray

from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.examples import MULTI_LABELLED
from attn_jax.data.files.splits import Split
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.heads import ClassificationHead
from attn_jax.tasks.base import Metrics, blank_tokens, register_task
from attn_jax.tasks.encoder.base import (
    LABEL_KEYS,
    TEXT_HEADS,
    TEXT_KEYS,
    held_places,
    label_names,
    text_logits,
    text_outputs,
)
from attn_jax.tasks.encoder.labelled_text import LabelledText
from attn_jax.tasks.metrics import measures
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
class MultiLabel(LabelledText):
    roles = MULTI_LABELLED
    reads = (*TEXT_KEYS, *LABEL_KEYS)
    huggingface_heads = TEXT_HEADS

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        count = text_outputs(config, head) if config.get("problem_type") == _PROBLEM else 0
        return TaskConfig(labels=label_names(config, count)) if count else None

    @classmethod
    def to_huggingface(cls, settings: TaskConfig) -> dict[str, Any]:
        return {"problem_type": _PROBLEM}

    def prepare(self, tokenizer: Tokenizer) -> str:
        classes, labels = self.classes_in(split := self.open_training()), self.settings.labels

        def target(names: Sequence[str] | None) -> list[int] | None:
            return None if names is None else [classes[n] for n in names if n in classes]

        self._classes_of, fingerprint = self.pack_texts(tokenizer, split, target, labels)
        return f"{fingerprint}:{labels}"

    def head(self, rngs: nnx.Rngs) -> ClassificationHead:
        return ClassificationHead(self.config.model, self.settings, self.class_count, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed, tokens = self.placed(rows)
        marks = np.zeros((placed.height, places_in(placed.length), self.class_count), bool)
        for example, row, place in zip(placed.examples, placed.rows, placed.places, strict=True):
            marks[row, place, self._classes_of[example]] = True
        return Batch(tokens, marks)

    def blank(self) -> Batch:
        length = self.data.row_length
        return Batch(
            blank_tokens(length, typed=True),
            np.zeros((1, places_in(length), self.class_count), bool),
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
        classes, records = self.classes_in(split), [r for r in split if r[-1] is not None]
        truth = np.zeros((len(records), self.class_count), bool)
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
