"""Extractive question answering: the span of a passage that answers a question, if any does."""

import bisect
import copy
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int, PRNGKeyArray

from attn_jax import notices
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.cache import tokenised
from attn_jax.data.examples import QUESTIONS
from attn_jax.data.examples.questions import Question
from attn_jax.data.examples.spans import Located, Word, locate
from attn_jax.data.examples.windows import windows
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference.batches import places_in
from attn_jax.inference.encoding import Framed, fill_tokens
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.heads import TokenHead
from attn_jax.storage import PathLike
from attn_jax.tasks.base import Heads, Metrics, blank_tokens, register_task
from attn_jax.tasks.encoder.base import EncoderTask, token_heads, token_logits
from attn_jax.tasks.lengths import check_within, grown, rows_grow
from attn_jax.tasks.metrics import measures
from attn_jax.training.gradients import Loss

_BERTS_WINDOW = 384
_NO_ANSWER = (0, 0)  # both ends point at the first token, [CLS]


class Batch(NamedTuple):
    tokens: Tokens
    ends: Int[AnyArray, "batch places 2"]
    """The positions of the first and the last token of each window's answer."""


class Answer(NamedTuple):
    """`context[start:end]`. "No answer" is an empty text, from 0 to 0."""

    text: str
    start: int
    end: int
    probability: float
    """That it starts there, times that it ends there, within its window."""


class _Reading(NamedTuple):
    """A question with one window on its passage."""

    framed: Framed
    tokens: range
    """Of the passage."""

    def position(self, token: int) -> int:
        return self.framed.second_start + token - self.tokens.start

    def ends(self, answer: range | None) -> tuple[int, int]:
        inside = answer and answer[0] in self.tokens and answer[-1] in self.tokens
        return (
            (self.position(answer[0]), self.position(answer[-1]))
            if answer and inside
            else _NO_ANSWER
        )


@register_task("answering")
class Answering(EncoderTask):
    roles = QUESTIONS
    reads = ("task.window", "task.no_answer", "task.longest_answer", "task.head_norm", "data.label")
    takes_pairs = True
    huggingface_heads: ClassVar[Heads] = token_heads("ForQuestionAnswering", "qa_outputs")

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        if not super().from_huggingface(config, head) or head("classifier.bias") is None:
            return None
        no_answer, name = config.get("no_answer"), str(config.get("_name_or_path"))
        # Transformers records nowhere whether a model was trained to give no answer.
        if no_answer is None and re.search(
            r"squad[-_]?v?2", name.rpartition("/")[2], re.IGNORECASE
        ):
            no_answer = True
            notices.say(
                f"By its name, {name} may give no answer. no_answer=False makes it give one."
            )
        return TaskConfig(window=config.get("max_seq_length", _BERTS_WINDOW), no_answer=no_answer)

    @classmethod
    def to_huggingface(cls, settings: TaskConfig) -> dict[str, Any]:
        return {"max_seq_length": settings.window, "no_answer": settings.no_answer}

    def texts(self) -> Iterable[str]:
        return dict.fromkeys(text for each in self.open(self.data.train) for text in each[:2])

    def examples_of(self, split: Split) -> list[Any]:
        asked: list[Question] = super().examples_of(split)
        if not any(each.span() or not each.answers for each in asked):
            raise UserError(f"No answer of {split.name} is in its context. Check data.columns.")
        return asked

    def notes_on(self, split: Split) -> list[str]:
        return list(_notes_on_offsets(self.examples_of(split), split.name))

    def prepare(self, tokenizer: Tokenizer) -> str:
        self.check_examples(split := self.open_training())
        total, unanswerable = self.once(
            split, "counts", lambda: (sum(1 for _ in split), sum(not each[2] for each in split))
        )
        no_answer = self.settings.no_answer
        no_answer = bool(unanswerable) if no_answer is None else no_answer
        while True:
            window = self.row_window()
            cut, lost, fingerprint = self._encode(tokenizer, split, window)
            if not (rows_grow(self.data) and (cut | lost).any()):
                break
            if self.settings.window or window >= self.longest:
                trained = [q for q in self.examples_of(split) if q.span() or not q.answers]
                raise UserError(
                    f"{trained[(cut | lost).argmax()].where}, has a question that fills over half of "
                    f"a window of {window} tokens, or an answer that no window holds whole. Set "
                    "data.too_long=cut to cut such questions, or data.too_long=skip to leave them out."
                )
            self.data = grown(self.data, self.config, window + 1)
        self.settings = dataclasses.replace(self.settings, window=window, no_answer=no_answer)
        notices.say(
            f"{split.name}: {total:,} questions, {unanswerable:,} of them without an answer."
            + f" {(cut & ~lost).sum():,} are cut to half a row." * bool((cut & ~lost).any())
            + f" Left out: {lost.sum():,} that no window holds whole." * bool(lost.any())
        )
        self.pack(split.name, [self._texts], self._texts.lengths, "windows")
        return fingerprint

    def _encode(
        self, tokenizer: Tokenizer, split: Split, window: int
    ) -> tuple[np.ndarray, np.ndarray, str]:
        """Makes the windows. Returns which questions are cut, which are left out, and a fingerprint."""
        skips = self.data.too_long == "skip" and self.data.edition > 1

        def encode(records: list[Any]) -> list[list[list[int]]]:
            records = [each for each in records if each.span() or not each.answers]
            ids, facts, troubles = [], [], []
            for each, (passage, readings, length) in zip(
                records, self._read(tokenizer, records, window, window), strict=True
            ):
                answer = _tokens_of(passage, each.span())
                ends = [reading.ends(answer) for reading in readings]
                cut = length > _question_limit(tokenizer, window)
                lost = (bool(each.answers) and set(ends) == {_NO_ANSWER}) or (cut and skips)
                troubles.append([int(cut), int(lost)])
                for reading, own in () if lost else zip(readings, ends, strict=True):
                    ids.append(reading.framed.ids)
                    facts.append([reading.framed.second_start, *own])
            return [ids, facts, troubles]

        key = ("questions", tokenizer.digest, window, skips)
        (self._texts, facts, troubles), fingerprint = tokenised(split, encode, key, self)
        self._facts = facts.ids.reshape(-1, 3)
        cut, lost = troubles.ids.reshape(-1, 2).T != 0
        return cut, lost, fingerprint

    def check_lengths(self, tokenizer: Tokenizer, split: str) -> None:
        asked, limit = self.open(split), _question_limit(tokenizer, self.config.model.max_length)

        def check() -> None:
            questions = tokenizer.encode([each[0] for each in asked])
            check_within(np.array(list(map(len, questions))), limit, asked.name, "questions")

        self.once(asked, ("lengths", tokenizer.digest, limit), check)

    def head(self, rngs: nnx.Rngs) -> TokenHead:
        return TokenHead(self.config.model, self.settings, 2, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed = self.packing.rows(rows)
        ends = [
            placed.table(end, places_in(placed.length))
            for end in self._facts[placed.examples, 1:].T
        ]
        return Batch(fill_tokens(placed, self._texts, self._facts[:, 0]), np.stack(ends, axis=-1))

    def blank(self) -> Batch:
        length = self.data.row_length
        return Batch(
            blank_tokens(length, typed=True), np.zeros((1, places_in(length), 2), np.int32)
        )

    def losses(self, model: Encoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        """The mean of two cross-entropies, each over the tokens of one window."""
        tokens, logits = batch.tokens, token_logits(model, batch.tokens, name=self.name, key=key)
        own = tokens.segments[:, None, :] == jnp.arange(1, batch.ends.shape[1] + 1)[:, None]
        log_probs = jax.nn.log_softmax(jnp.where(own[..., None], logits[:, None], -1e30), axis=2)
        chosen = own[..., None] & (tokens.positions[:, None, :, None] == batch.ends[:, :, None])
        return {
            "answering": Loss(-jnp.where(chosen, log_probs, 0).sum() / 2, own.any(axis=-1).sum())
        }

    def evaluate_file(self, predictor: Predictor, path: PathLike, **options: Any) -> Metrics:
        scorer, no_answer = copy.copy(self), options.pop("no_answer", self.settings.no_answer)
        scorer.settings = dataclasses.replace(self.settings, no_answer=no_answer)
        return super(Answering, scorer).evaluate_file(predictor, path, **options)

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`exact_match` and `f1` as SQuAD's script gives them, out of 100."""
        asked: list[Question] = self.examples_of(split)
        answerable = np.array([bool(each.answers) for each in asked])
        no_answer = bool(self.settings.no_answer)
        if not (no_answer or answerable.all()):
            note = (
                f"{split.name}: {(~answerable).sum():,} question(s) have no answer, and this model "
                "always gives one, unless it is told --may-abstain or no_answer=True."
            )
            self.say_once([note])
        scores, losses = [], []
        for each, (passage, windowed) in zip(asked, self._logits(predictor, asked), strict=True):
            found = self._best(each.context, passage, windowed, no_answer)
            scores.append(measures.answer_scores(found.text, each.answers))
            answer = _tokens_of(passage, each.span())
            for reading, logits in windowed if answer or not each.answers else ():
                losses.append(-_log_softmax(logits)[reading.ends(answer), (0, 1)].mean())
        metrics: Metrics = {}
        parts = {"": answerable | True, "answerable_": answerable, "unanswerable_": ~answerable}
        for part, chosen in list(parts.items())[: 3 if 0 < answerable.mean() < 1 else 1]:
            exact, f1 = 100 * np.array(scores)[chosen].mean(axis=0)
            metrics |= {f"{part}exact_match": float(exact), f"{part}f1": float(f1)}
        return metrics | {"loss": float(np.mean(losses)), "questions": len(asked)}

    def score(self, metrics: Metrics) -> float:
        return metrics["f1"]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[Answer]:
        if any(isinstance(text, str) or len(text) != 2 for text in texts):
            raise UserError(
                "Give each question with its context: a pair, or a line with a tab in it."
            )
        return self.answer(predictor, texts)

    def answer(
        self, predictor: Predictor, pairs: Sequence[Sequence[str]], *, no_answer: bool | None = None
    ) -> list[Answer]:
        allowed = bool(self.settings.no_answer if no_answer is None else no_answer)
        return [
            self._best(context, passage, windowed, allowed)
            for (_, context), (passage, windowed) in zip(
                pairs, self._logits(predictor, pairs), strict=True
            )
        ]

    def _read(
        self, tokenizer: Tokenizer, pairs: Sequence[Sequence[Any]], window: int, widest: int
    ) -> Iterator[tuple[Located, list[_Reading], int]]:
        """Each passage, its windows, and the tokens in its whole question.

        A question gets half of the room at most, so for a long one the window widens, up to `widest`.
        """
        frame, contexts = tokenizer.encoder_frame, list(dict.fromkeys(pair[1] for pair in pairs))
        passages = dict(zip(contexts, locate(tokenizer, contexts), strict=True))
        least, most = window - len(frame.around([], [])), _question_limit(tokenizer, widest)
        for pair, whole in zip(
            pairs, tokenizer.encode([pair[0].strip() for pair in pairs]), strict=True
        ):
            question, passage, readings = whole[:most], passages[pair[1]], []
            second_start = len(frame.before) + len(question) + len(frame.between)
            room = max(least - len(question), len(question))
            for start, end, _ in windows(len(passage.ids), room):
                ids = frame.around(question, passage.ids[start:end])
                readings.append(_Reading(Framed(ids, second_start, len(ids)), range(start, end)))
            yield passage, readings, len(whole)

    def _logits(
        self, predictor: Predictor, pairs: Sequence[Sequence[Any]]
    ) -> list[tuple[Located, list[tuple[_Reading, Float[np.ndarray, "tokens 2"]]]]]:
        tokenizer, widest = predictor.tokenizer, self.config.model.max_length
        read = list(self._read(tokenizer, pairs, self.window, widest))
        predictor.check_lengths(
            (length for *_, length in read), _question_limit(tokenizer, widest), what="Question"
        )
        framed = [reading.framed for _, readings, _ in read for reading in readings]
        computed = iter(predictor.per_token(framed, token_logits, name=self.name))
        return [
            (passage, [(each, next(computed)) for each in readings])
            for passage, readings, _ in read
        ]

    def _best(
        self,
        context: str,
        passage: Located,
        windowed: list[tuple[_Reading, np.ndarray]],
        no_answer: bool,
    ) -> Answer:
        """The highest sum of a start's and an end's logit. "No answer" must beat it in every window."""
        spans, nothing = [], []
        first_token = passage.words[0].first if passage.words else len(passage.ids)
        for reading, logits in windowed:
            tokens = np.arange(max(first_token, reading.tokens.start), reading.tokens.stop)
            allowed = logits[[0, *map(reading.position, tokens.tolist())]]
            (no_start, no_end), *_ = probabilities = np.exp(_log_softmax(allowed))
            nothing.append((allowed[0].sum(), Answer("", 0, 0, float(no_start * no_end))))
            if not len(tokens):
                continue
            lengths = tokens - tokens[:, None]
            fits = (lengths >= 0) & (lengths < self.settings.longest_answer)
            sums = np.where(fits, allowed[1:, :1] + allowed[1:, 1], -np.inf)
            first, last = np.unravel_index(sums.argmax(), sums.shape)
            start, end = _word_at(passage, tokens[first]).start, _word_at(passage, tokens[last]).end
            probability = float(probabilities[1 + first, 0] * probabilities[1 + last, 1])
            spans.append((sums.max(), Answer(context[start:end], start, end, probability)))
        return max(spans + [min(nothing)] * (no_answer or not spans))[1]


def _question_limit(tokenizer: Tokenizer, window: int) -> int:
    return (window - len(tokenizer.encoder_frame.around([], []))) // 2


def _word_at(passage: Located, token: int) -> Word:
    return passage.words[bisect.bisect_right(passage.words, token, key=lambda word: word.first) - 1]


def _tokens_of(passage: Located, span: tuple[int, int] | None) -> range | None:
    """Those of the words that these characters touch."""
    touched = [w for w in passage.words if span and w.start < span[1] and w.end > span[0]]
    return range(touched[0].first, touched[-1].last + 1) if touched else None


def _log_softmax(logits: Float[np.ndarray, "tokens 2"]) -> Float[np.ndarray, "tokens 2"]:
    return logits - np.logaddexp.reduce(logits, axis=0)


def _notes_on_offsets(asked: Sequence[Question], source: str) -> Iterator[str]:
    wrong = [each for each in asked if each.answers and not each.stated_span()]
    moved, absent = (
        [each for each in wrong if bool(each.span()) == found] for found in (True, False)
    )
    if moved:
        yield (
            f"{source}: {len(moved):,} answer(s) have no answer_start that matches their text, and are "
            f"taken from the nearest place that has it. The first is at {moved[0].where}."
        )
    if absent:
        yield (
            f"{source}: {len(absent):,} answer(s) are nowhere in their context. They are scored, and "
            f"not trained on. The first is at {absent[0].where}."
        )
