"""A tag for each word: named entities, or plain tags such as parts of speech."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.cache import tokenised
from attn_jax.data.examples import TAGGED
from attn_jax.data.examples.labels import check_count, count_labels, known_classes, note_on_lone
from attn_jax.data.examples.spans import Located, locate
from attn_jax.data.examples.tagged import Sentence
from attn_jax.data.examples.windows import Window, windows
from attn_jax.data.files.cells import as_number
from attn_jax.data.files.splits import Split
from attn_jax.data.files.tags import entities, mark_entities
from attn_jax.errors import UserError
from attn_jax.inference.encoding import Framed
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.heads import TokenHead
from attn_jax.tasks.base import Heads, Metrics, blank_tokens, register_task
from attn_jax.tasks.encoder.base import (
    LABEL_KEYS,
    EncoderTask,
    label_names,
    token_heads,
    token_logits,
)
from attn_jax.tasks.metrics import measures
from attn_jax.training.gradients import Loss


class Batch(NamedTuple):
    tokens: Tokens
    labels: Int[AnyArray, "batch length"]
    """At a word's first piece, 1 more than the class of its tag; elsewhere 0."""


class Entity(NamedTuple):
    """`text[start:end]` of a string, or of a list of words. With plain tags, each word is one."""

    text: str
    label: str
    start: int
    end: int
    probability: float
    """The mean over its words."""


@register_task("tagging")
class Tagging(EncoderTask):
    roles = TAGGED
    reads = ("task.window", "task.head_norm", "data.label", *LABEL_KEYS)
    huggingface_heads: ClassVar[Heads] = token_heads("ForTokenClassification", "classifier")

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        if not super().from_huggingface(config, head) or (bias := head("classifier.bias")) is None:
            return None
        return TaskConfig(
            labels=label_names(config, len(bias)), window=config.get("max_seq_length")
        )

    @classmethod
    def to_huggingface(cls, settings: TaskConfig) -> dict[str, Any]:
        return {"max_seq_length": settings.window}

    def texts(self) -> Iterable[str]:
        return (" ".join(words) for words, *_ in self.open(self.data.train))

    def prepare(self, tokenizer: Tokenizer) -> str:
        counts = count_labels(split := self.open_training(), self, field=1)
        labels = self.settings.labels or split.classes or _find_labels(counts, split.name)
        check_count(labels, split.name)
        self.say_once(note_on_lone(counts, labels, split.name))
        self.settings = dataclasses.replace(self.settings, labels=labels, window=self.row_window())
        classes, frame = known_classes(counts, labels, split.classes), tokenizer.encoder_frame
        if unknown := counts.keys() - classes.keys():
            where, tag = next((n, tag) for _, tags, n in split for tag in tags if tag in unknown)
            raise UserError(
                f"The sentence at {where}, has the tag {tag[:60]!r}, which is not "
                f"among {', '.join(labels[:20])}. Correct it, or list all tags in task.labels."
            )

        def encode(sentences: list[Any]) -> list[list[list[int]]]:
            ids, targets = [], []
            located = locate(tokenizer, [words for words, *_ in sentences])
            for text, (_, tags, _) in zip(located, sentences, strict=True):
                own = {
                    word.first: classes[tag] + 1 for word, tag in zip(text.words, tags, strict=True)
                }
                for window in self._windows(tokenizer, text):
                    ids.append(frame.around(text.ids[window.start : window.end]))
                    targets.append([0] * len(ids[-1]))
                    for place in own.keys() & range(window.own.start, window.own.stop):
                        targets[-1][len(frame.before) + place - window.start] = own[place]
            return [ids, targets]

        key = ("tagged", tokenizer.digest, self.settings.window, labels)
        (self._texts, self._labels), fingerprint = tokenised(split, encode, key, self)
        self.pack(
            split.name, [self._texts], self._texts.lengths, "sentences, or windows on long ones,"
        )
        notices.say(f"{len(labels):,} tags: {', '.join(labels[:20])}")
        return f"{fingerprint}:{labels}"

    def check_split(self, split: str) -> None:
        self.check_examples(opened := self.open(split))
        if self.settings.labels:
            self._classes(opened)

    def head(self, rngs: nnx.Rngs) -> TokenHead:
        classes = len(self.settings.labels) or 2  # a plan is made before the tags are known
        return TokenHead(self.config.model, self.settings, classes, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed = self.packing.rows(rows)
        return Batch(Tokens(*placed.fill(self._texts)), placed.fill(self._labels)[0])

    def blank(self) -> Batch:
        tokens = blank_tokens(self.data.row_length)
        return Batch(tokens, tokens.ids)

    def losses(self, model: Encoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        logits, counted = (
            token_logits(model, batch.tokens, name=self.name, key=key),
            batch.labels > 0,
        )
        each = jnp.where(counted, ops.cross_entropy(logits, batch.labels - 1), 0)
        return {"tagging": Loss(each.sum(), counted.sum())}

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`accuracy` over words; for entities also `precision`, `recall`, `f1` and each type's F1."""
        sentences: list[Sentence] = self.examples_of(split)
        labels, classes = self.settings.labels, self._classes(split)
        found = self._log_probabilities(
            predictor, locate(predictor.tokenizer, [s[0] for s in sentences])
        )
        guesses = [[labels[best] for best in each.argmax(axis=1)] for each in found]
        truth = [[labels[classes[t]] if t in classes else t for t in s[1]] for s in sentences]
        wanted = np.array([classes.get(tag, -1) for _, tags, _ in sentences for tag in tags])
        log_probs = np.concatenate(found)
        return (_entity_scores(truth, guesses) if mark_entities(labels) else {}) | {
            "accuracy": float(np.mean(log_probs.argmax(axis=1) == wanted)),
            "loss": float(-log_probs[wanted >= 0, wanted[wanted >= 0]].mean()),
            "sentences": len(sentences),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["f1" if "f1" in metrics else "accuracy"]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[list[Entity]]:
        return self.tag(predictor, texts)

    def tag(self, predictor: Predictor, texts: Sequence[str | Sequence[str]]) -> list[list[Entity]]:
        located = locate(predictor.tokenizer, texts)
        found = self._log_probabilities(predictor, located)
        return [list(self._entities(*each)) for each in zip(texts, located, found, strict=True)]

    def _entities(
        self,
        text: str | Sequence[str],
        located: Located,
        log_probs: Float[np.ndarray, "words tags"],
    ) -> Iterator[Entity]:
        labels, sureness = self.settings.labels, np.exp(log_probs.max(axis=1))
        tags = [labels[best] for best in log_probs.argmax(axis=1)]
        each_word = ((tag, place, place + 1) for place, tag in enumerate(tags))
        for label, first, last in entities(tags) if mark_entities(labels) else each_word:
            start, end = located.words[first].start, located.words[last - 1].end
            spelled = text[start:end] if isinstance(text, str) else " ".join(text[start:end])
            yield Entity(spelled, label, start, end, float(sureness[first:last].mean()))

    def _log_probabilities(
        self, predictor: Predictor, texts: Sequence[Located]
    ) -> list[Float[np.ndarray, "words tags"]]:
        """A word's are those of its first piece, in the window that it is nearest to the middle of."""
        frame = predictor.tokenizer.encoder_frame
        plans = [self._windows(predictor.tokenizer, text) for text in texts]
        rows = [
            frame.around(t.ids[w.start : w.end])
            for t, plan in zip(texts, plans, strict=True)
            for w in plan
        ]
        framed = [Framed(ids, len(ids), len(ids)) for ids in rows]
        computed, found = iter(predictor.per_token(framed, _log_softmax, name=self.name)), []
        for text, plan in zip(texts, plans, strict=True):
            parts = [
                next(computed)[len(frame.before) :][w.own.start - w.start : w.own.stop - w.start]
                for w in plan
            ]
            found.append(np.concatenate(parts)[[word.first for word in text.words]])
        return found

    def _windows(self, tokenizer: Tokenizer, text: Located) -> list[Window]:
        return windows(len(text.ids), self.window - len(tokenizer.encoder_frame.around([])))

    def _classes(self, split: Split) -> dict[str, int]:
        """A tag that the model lacks is scored all the same: its entity may be in another scheme."""
        labels, source, counts = (
            self.settings.labels,
            split.name,
            count_labels(split, self, field=1),
        )
        classes = known_classes(counts, labels, split.classes)
        if unknown := sorted(counts.keys() - classes.keys()):
            listing = f"{', '.join(unknown[:5])}{', ...' * (len(unknown) > 5)}"
            if unknown[0].isdecimal():
                raise UserError(
                    f"{source} has the tags {listing}, and the model {', '.join(labels[:20])}. Say "
                    "what 0, 1, ... stand for, in their order, with data.classes (--classes, to evaluate)."
                )
            if not classes:
                raise UserError(
                    f"{source} has the tags {listing}, and the model {', '.join(labels[:20])}. "
                    "Choose another column with data.label (--label, to evaluate)."
                )
            words = sum(counts[tag] for tag in unknown)
            self.say_once(
                [f"{source}: {words:,} word(s) have a tag that the model lacks: {listing}."]
            )
        return classes


def _find_labels(counts: Mapping[str, int], source: str) -> tuple[str, ...]:
    if counts and all(as_number(tag) is not None for tag in counts):
        raise UserError(
            f"The tags of {source} are numbers, which do not say where an entity begins. List what "
            "they stand for, from 0 on, as in task.labels=O,B-PER,I-PER."
        )
    return tuple(sorted(counts, key=lambda tag: (tag != "O", tag)))


def _entity_scores(truth: list[list[str]], guesses: list[list[str]]) -> Metrics:
    wanted, found = (
        {(*entity, number) for number, tags in enumerate(side) for entity in entities(tags)}
        for side in (truth, guesses)
    )
    right, due, given = (
        collections.Counter(e[0] for e in s) for s in (wanted & found, wanted, found)
    )
    return {
        "f1": float(measures.f1(right.total(), due.total(), given.total())),
        "precision": right.total() / max(1, given.total()),
        "recall": right.total() / max(1, due.total()),
    } | {f"f1_{k}": float(measures.f1(right[k], due[k], given[k])) for k in sorted(due | given)}


def _log_softmax(model: Encoder, tokens: Tokens, *, name: str) -> Float[Array, "batch length tags"]:
    return jax.nn.log_softmax(token_logits(model, tokens, name=name))
