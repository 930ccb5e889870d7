"""Which words of a translation answer to some words of its source: those that get unlikely without them.

That takes only a model's probabilities, so it serves any attention, and an ensemble.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from attn_jax import ops
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.examples.glossary import word_spans
from attn_jax.data.tokenizers.base import shared_start, start_token
from attn_jax.inference.batches import computed_ahead, without_nan
from attn_jax.inference.generation import Request
from attn_jax.inference.likelihood import Batch, pair_batch
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.sides import encode_side
from attn_jax.models import Transformer

Span = tuple[int, int]
# Most languages have these. Into a mere gap, a model would guess the usual word again.
_FILLERS = ("radio", "taxi")
_NEIGHBOURS = 2  # source words on each side of a span, which may have the better claim to a word
_LEAST = 1.0  # nats that a word must lose; a quarter of that, where none loses more
_SHARE = 0.4  # of what the best word loses, for another to belong to the span too
_GUESSED = 3.0  # nats that a word such as an article costs at most, with no source at all


class Question(NamedTuple):
    source: str
    output: str
    spans: Sequence[Span]
    """Of the source."""

    @property
    def gaps(self) -> list[Span]:
        """What is taken out of the source in turn: nothing, everything, each span, and its neighbours."""
        own = (gap for span in self.spans for gap in (span, *self.beside(span)))
        return list(dict.fromkeys([(0, 0), (0, len(self.source)), *own]))

    def beside(self, span: Span) -> list[Span]:
        words = word_spans(self.source)
        before, after = [w for w in words if w[1] <= span[0]], [w for w in words if w[0] >= span[1]]
        return before[-_NEIGHBOURS:] + after[:_NEIGHBOURS]


def aligned(
    predictor: Predictor, questions: Sequence[Question], request: Request
) -> list[list[Span]]:
    """Each span's words in the output. Where it has none, an empty span is about where they would be."""
    if not questions:
        return []
    predictor = dataclasses.replace(predictor, cuts=True)  # a filler may be longer than its gap
    sources = [
        each.source[:start] + filler * (start < end) + each.source[end:]
        for each in questions
        for (start, end), filler in itertools.product(each.gaps, _FILLERS)
    ]
    read = encode_side(predictor, sources, prefix=request.prefix, tag=request.tags.source)
    targets = encode_side(
        predictor, [q.output for q in questions], tag=request.tags.target, target=True
    )
    counts = [len(each.gaps) * len(_FILLERS) for each in questions]
    repeated = [ids for ids, count in zip(targets, counts, strict=True) for _ in range(count)]
    losses, found = iter(_token_losses(predictor, read, repeated)), []
    for question, ids, count in zip(questions, targets, counts, strict=True):
        texts = (predictor.tokenizer.decode(ids[: n + 1]) for n in range(len(ids)))
        ends = np.maximum.accumulate([shared_start(text, question.output) for text in texts])
        words = word_spans(question.output)
        owners = np.searchsorted([end for _, end in words], ends)  # a space goes with the next word
        owners[-1] = len(words)  # the end token
        each = np.reshape([*itertools.islice(losses, count)], (-1, len(_FILLERS), len(ids))).mean(
            axis=1
        )
        by_word = (np.bincount(owners, row, len(words) + 1)[:-1] for row in each)
        costs = dict(zip(question.gaps, by_word, strict=True))
        found.append([_place_of(question, span, costs) for span in question.spans])
    return found


def _place_of(question: Question, span: Span, costs: dict[Span, np.ndarray]) -> Span:
    words = word_spans(question.output)
    if run := _run_of(question, span, costs):
        return words[run[0]][0], words[run[1]][1]
    for neighbour in sorted(
        question.beside(span), key=lambda w: max(span[0] - w[1], w[0] - span[1])
    ):
        if run := _run_of(question, neighbour, costs):
            return (words[run[1]][1] if neighbour < span else words[run[0]][0],) * 2
    return (len(question.output) if span[0] else 0,) * 2


def _run_of(question: Question, span: Span, costs: dict[Span, np.ndarray]) -> Span | None:
    """Its first and last word: that which loses most, and those beside it that no other accounts for."""
    source, output, _ = question
    is_word = np.array([output[start].isalnum() for start, _ in word_spans(output)], bool)
    lost = (costs[span] - costs[0, 0]) * is_word
    if lost.max(initial=0) < _LEAST / 4:
        return None
    others = (gap for gap in (*question.beside(span), *question.spans) if gap in costs)
    apart = (costs[gap] for gap in others if gap[1] <= span[0] or span[1] <= gap[0])
    rivals = np.max([costs[0, 0], *apart], axis=0)
    is_ours = (costs[span] > rivals) & (lost >= _LEAST)
    best = int(np.argmax(lost * is_ours if is_ours.any() else lost))
    count = len(word_spans(source[span[0] : span[1]]))
    is_ours &= lost >= _SHARE * lost[best] / count
    # An article agrees with its noun, and so loses too, or even more.
    is_guessed = costs[0, len(source)] < _GUESSED
    if count == 1 and is_guessed[best]:
        best += _reach(is_ours[best + 1 :], 3, once=True)
    gap = 1 + (count > 2)  # a longer span may hold a word that no source word accounts for
    first, last = best - _reach(is_ours[:best][::-1], gap), best + _reach(is_ours[best + 1 :], gap)
    while last - first >= count and is_guessed[first]:
        first += 1
    return first, last


def _reach(is_ours: Bool[np.ndarray, " words"], gap: int, *, once: bool = False) -> int:
    """How far a run goes on into these words, in steps of up to `gap`."""
    reached = 0
    while (ahead := np.flatnonzero(is_ours[reached : reached + gap])).size and not (
        once and reached
    ):
        reached += 1 + int(ahead[0])
    return reached


def _token_losses(
    predictor: Predictor, sources: list[list[int]], targets: list[list[int]]
) -> list[Float[np.ndarray, " tokens"]]:
    sides, found = [Sequences.of(sources), Sequences.of(targets)], dict[int, np.ndarray]()
    start = start_token(predictor.config.decode, predictor.tokenizer)
    batches = computed_ahead(
        sides, lambda rows: predictor.call(_losses, pair_batch(rows, sides, start)), predictor.mesh
    )
    for rows, losses in batches:
        real = without_nan(losses[rows.fill(sides[1])[1] != 0])
        ends = sides[1].lengths[rows.examples].cumsum()
        found.update(zip(rows.examples.tolist(), np.split(real, ends[:-1]), strict=True))
    return [found[number] for number in range(len(sources))]


def _losses(model: Transformer, batch: Batch) -> Float[Array, "batch length"]:
    return ops.cross_entropy(model(batch.source, batch.target), batch.labels)
