"""A label for a text, or for a pair of texts."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.data import Packing, Tokenizer
from attn_jax.data.labelled import open_labelled
from attn_jax.data.sequences import tokenised
from attn_jax.data.splits import Split
from attn_jax.errors import UserError
from attn_jax.models import ClassificationHead, Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.ops.dropout import split_key
from attn_jax.tasks.base import Metrics, Task, blank_tokens, register_task, report_packing
from attn_jax.tasks.encoding import encode_texts, fill_tokens, per_text
from attn_jax.tasks.inference import Predictor, places_in
from attn_jax.training.gradients import Loss

_MOST_LABELS = 10_000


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
class Classification(Task):
    separable = True

    def texts(self) -> Iterable[str]:
        return (text for *texts, _ in open_labelled(self.data, self.data.train) for text in texts)

    def digest(self, split: str) -> str:
        return open_labelled(self.data, split).digest

    def prepare(self, tokenizer: Tokenizer) -> str:
        split, length = open_labelled(self.data, self.data.train), self.data.row_length
        labels = self.settings.labels or _labels(record[-1] for record in split)
        if not 2 <= len(labels) <= _MOST_LABELS:
            raise UserError(
                f"{split.name} has {len(labels):,} different label(s), and there must be from 2 to "
                f"{_MOST_LABELS:,}. data.label chooses their column."
            )
        self.settings = dataclasses.replace(self.settings, labels=labels)

        def encode(records: list[tuple[str, ...]]) -> list[list[list[int]]]:
            texts = encode_texts(tokenizer, [record[:-1] for record in records], length)
            classes = self._classes([record[-1] for record in records], split.name)
            facts = [
                [t.second_start, t.full_length, c] for t, c in zip(texts, classes, strict=True)
            ]
            return [[text.ids for text in texts], facts]

        (self._texts, facts), fingerprint = tokenised(
            split, encode, ("labelled", tokenizer.digest, length, labels)
        )
        self._second_starts, full_lengths, self._labels = facts.ids.reshape(-1, 3).T
        self.packing = Packing(
            [self._texts.lengths], length, seed=self.config.train.seed, most=places_in(length)
        )
        report_packing(self.packing, split.name, len(self._texts), "examples")
        notices.say(f"{len(labels):,} labels: {', '.join(labels[:20])}")
        if cut := int((full_lengths > length).sum()):
            notices.say(f"{cut:,} of them are cut to data.row_length={length} tokens.")
        return f"{fingerprint}:{labels}"

    def check_split(self, split: str) -> None:
        records = open_labelled(self.data, split)
        names = [record[-1] for record in records]
        if self.settings.labels or not names:
            self._classes(names, records.name)

    def head(self, rngs: nnx.Rngs) -> ClassificationHead:
        classes = len(self.settings.labels) or 2  # a plan is made before the labels are known
        return ClassificationHead(self.config.model, self.settings, classes, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed = self.packing.rows(rows)
        labels = placed.table(self._labels[placed.examples] + 1, places_in(placed.length))
        return Batch(fill_tokens(placed, self._texts, self._second_starts), labels)

    def blank(self) -> Batch:
        length = self.data.row_length
        return Batch(blank_tokens(length, typed=True), np.zeros((1, places_in(length)), np.int32))

    def losses(self, model: Encoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        each = ops.cross_entropy(
            _logits(model, batch.tokens, name=self.name, key=key), batch.labels - 1
        )
        counted = batch.labels > 0
        return {"classification": Loss(jnp.where(counted, each, 0).sum(), counted.sum())}

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        return self.evaluate_split(predictor, open_labelled(self.data, split))

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`f1` is the second label's if there are two, and else `macro_f1`, the mean over labels."""
        records = list(split)
        truth = np.array(self._classes([record[-1] for record in records], split.name))
        log_probs = self._log_probabilities(predictor, [record[:-1] for record in records], 1)
        guesses, count = log_probs.argmax(axis=1), log_probs.shape[1]
        right = np.bincount(truth[truth == guesses], minlength=count)
        mentions = np.bincount(truth, minlength=count) + np.bincount(guesses, minlength=count)
        f1 = 2 * right / np.maximum(mentions, 1)
        macro_f1 = float(f1[mentions > 0].mean())
        return {
            "accuracy": float(right.sum() / len(truth)),
            "f1": float(f1[1]) if count == 2 else macro_f1,
            "macro_f1": macro_f1,
            "loss": float(-log_probs[np.arange(len(truth)), truth].mean()),
            "sentences": len(truth),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["accuracy"]

    def classify(
        self, predictor: Predictor, texts: Sequence[Any], *, first_line: int = 1
    ) -> list[Prediction]:
        labels, predictions = self.settings.labels, []
        for row in np.exp(self._log_probabilities(predictor, texts, first_line)) if texts else []:
            every = dict(zip(labels, row.tolist(), strict=True))
            predictions.append(Prediction(labels[row.argmax()], float(row.max()), every))
        return predictions

    def _log_probabilities(
        self, predictor: Predictor, texts: Sequence[Any], first_line: int
    ) -> np.ndarray:
        return per_text(predictor, texts, _log_softmax, first_line=first_line, name=self.name)

    def _classes(self, names: Sequence[str], source: str) -> list[int]:
        """A label may also be in another case, or be the number of its class."""
        labels = self.settings.labels
        numbered = not any(label.isdecimal() for label in labels)
        classes = {str(number): number for number in range(len(labels)) if numbered}
        for spell in (str.casefold, str):
            classes |= {spell(label): number for number, label in enumerate(labels)}
        found = [classes.get(name, classes.get(name.casefold(), -1)) for name in names]
        if not names:
            raise UserError(f"{source} has no examples.")
        if -1 in found:
            raise UserError(
                f"{source} has the label {names[found.index(-1)]!r}, which is not one of the model's: "
                f"{', '.join(labels[:20])}. Correct it, or list all labels in task.labels."
            )
        return found


def _labels(names: Iterable[str]) -> tuple[str, ...]:
    """Spellings that differ only in case are one label, named by the commonest."""
    counts = collections.Counter(names).most_common()
    labels = {name.casefold(): name for name, _ in reversed(counts)}.values()
    numbers = all(label.isdecimal() for label in labels)
    return tuple(sorted(sorted(labels), key=int if numbers else str))


def _logits(
    model: Encoder, tokens: Tokens, *, name: str, key: PRNGKeyArray | None = None
) -> Float[Array, "batch places classes"]:
    encoder_key, head_key = split_key(key, 2)
    x = model.encode(tokens, key=encoder_key)
    return model.heads[name](x, tokens, places_in(x.shape[1]), key=head_key)


def _log_softmax(
    model: Encoder, tokens: Tokens, *, name: str
) -> Float[Array, "batch places classes"]:
    return jax.nn.log_softmax(_logits(model, tokens, name=name))
