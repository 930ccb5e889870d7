"""A label for a text, or for a pair of texts."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import Config, TaskConfig
from attn_jax.data import Packing, Tokenizer, unicode_forms
from attn_jax.data.labelled import file_labelled, open_labelled
from attn_jax.data.labels import (
    Counts,
    check_count,
    classes_of,
    find_labels,
    note_on_lone,
    notes_on,
)
from attn_jax.data.sequences import tokenised
from attn_jax.data.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference.batches import places_in
from attn_jax.inference.encoding import encode_texts, fill_tokens
from attn_jax.inference.predictor import Predictor
from attn_jax.models import ClassificationHead, Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.ops.dropout import split_key
from attn_jax.storage import PathLike
from attn_jax.tasks.base import (
    Heads,
    Metrics,
    Task,
    blank_tokens,
    register_task,
    report_packing,
    table_settings,
)
from attn_jax.training.gradients import Loss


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
    evaluates_unprepared = True
    huggingface_heads: ClassVar[Heads] = {
        "bert": (
            "BertForSequenceClassification",
            {"pooler": "~pooler.dense", "classifier": "classifier"},
        ),
        "roberta": (
            "RobertaForSequenceClassification",
            {"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
        ),
        "distilbert": (
            "DistilBertForSequenceClassification",
            {"pooler": "pre_classifier", "classifier": "classifier"},
        ),
    }

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        named = not config.get("architectures") or super().from_huggingface(config, head)
        single = config.get("problem_type") in (None, "single_label_classification")
        bias, names = head("classifier.bias"), config.get("id2label") or {}
        if not (named and single and bias is not None and len(bias) > 1):
            return None
        return TaskConfig(
            labels=tuple(str(names.get(str(n), f"LABEL_{n}")) for n in range(len(bias)))
        )

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._said = set[str]()

    def texts(self) -> Iterable[str]:
        return (text for *texts, _ in self._training[0] for text in texts)

    def digest(self, split: str) -> str:
        return open_labelled(self.data, split, self.settings.labels).digest

    def prepare(self, tokenizer: Tokenizer) -> str:
        (split, counts, labels), length = self._training, self.data.row_length
        self.settings = dataclasses.replace(self.settings, labels=labels)
        classes = self._classes(counts, split)
        unicode_forms.check_training(tokenizer, split, fields=-1)

        def encode(records: list[tuple[str, ...]]) -> list[list[list[int]]]:
            records = [record for record in records if record[-1] in classes]
            texts = encode_texts(tokenizer, [record[:-1] for record in records], length)
            facts = [
                [text.second_start, text.full_length, classes[record[-1]]]
                for text, record in zip(texts, records, strict=True)
            ]
            return [[text.ids for text in texts], facts]

        (self._texts, facts), fingerprint = tokenised(
            split, encode, ("labelled", tokenizer.digest, length, labels)
        )
        self._second_starts, full_lengths, self._labels = facts.ids.reshape(-1, 3).T
        skips = self.data.too_long == "skip"
        self.packing = Packing(
            [full_lengths if skips else self._texts.lengths],
            length,
            seed=self.config.train.seed,
            most=places_in(length),
        )
        report_packing(self.packing, split.name, len(self._texts), "examples")
        notices.say(f"{len(labels):,} labels: {', '.join(labels[:20])}")
        frame = tokenizer.encoder_frame
        bare = len(frame.around([], [] if len(next(iter(split))) > 2 else None))
        if blank := int((full_lengths == bare).sum()):
            notices.say(f"{blank:,} of the examples have no text.")
        if not skips and (cut := int((full_lengths > length).sum())):
            notices.say(f"{cut:,} of the examples are cut to data.row_length={length} tokens.")
        return f"{fingerprint}:{labels}"

    def rows_per_epoch(self) -> int:
        return len(self.packing)

    def check_split(self, split: str) -> None:
        records = open_labelled(self.data, split, self.settings.labels)
        if self.settings.labels:
            self._examples(records)
        elif not list(records):
            raise UserError(f"{records.name} has no examples.")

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
        return self.evaluate_split(predictor, open_labelled(self.data, split, self.settings.labels))

    def evaluate_file(self, predictor: Predictor, path: PathLike, **options: Any) -> Metrics:
        data, trained_on = table_settings(self, options)
        split = file_labelled(path, data, self.settings.labels, trained_on=trained_on)
        return self.evaluate_split(predictor, split)

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`f1` is the second label's if there are two, and else `macro_f1`, the mean over labels."""
        texts, truth = self._examples(split)
        unicode_forms.check_inputs(predictor.tokenizer, list(map(" ".join, texts)), split.name)
        log_probs = self._log_probabilities(predictor, texts, 1)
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

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[str]:
        return [prediction.label for prediction in self.classify(predictor, texts)]

    def classify(
        self, predictor: Predictor, texts: Sequence[Any], *, first_line: int = 1
    ) -> list[Prediction]:
        labels, predictions = self.settings.labels, []
        for row in np.exp(self._log_probabilities(predictor, texts, first_line)) if texts else []:
            every = dict(zip(labels, row.tolist(), strict=True))
            predictions.append(Prediction(labels[row.argmax()], float(row.max()), every))
        joined = [text if isinstance(text, str) else " ".join(text) for text in texts]
        unicode_forms.check_inputs(predictor.tokenizer, joined, first_line=first_line)
        return predictions

    def _log_probabilities(
        self, predictor: Predictor, texts: Sequence[Any], first_line: int
    ) -> np.ndarray:
        return predictor.per_text(texts, _log_softmax, first_line=first_line, name=self.name)

    @functools.cached_property
    def _training(self) -> tuple[Split, Counts, tuple[str, ...]]:
        """The split, how often it has each spelling of a label, and the classes."""
        split = open_labelled(self.data, self.data.train, self.settings.labels)
        self._say_once(split.notes)
        counts = collections.Counter(record[-1] for record in split)
        guessed = self.data.label is None
        labels = self.settings.labels or find_labels(counts, split.name, guessed=guessed)
        check_count(labels, split.name)
        self._say_once(note_on_lone(counts, labels, split.name))
        return split, counts, labels

    def _examples(self, split: Split) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """The texts that have a label, and their classes."""
        records = list(split)
        classes = self._classes(collections.Counter(record[-1] for record in records), split)
        records = [record for record in records if record[-1] in classes]
        return [record[:-1] for record in records], np.array([classes[r[-1]] for r in records])

    def _classes(self, counts: Counts, split: Split) -> dict[str, int]:
        self._say_once(split.notes)
        classes = classes_of(counts, self.settings.labels, split.name)
        self._say_once(notes_on(counts, classes, self.settings.labels, split.name))
        return classes

    def _say_once(self, notes: Sequence[str]) -> None:
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                notices.say(note)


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
