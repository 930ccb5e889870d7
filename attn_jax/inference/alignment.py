"""Which words of a translation answer to some words of its source: those that get unlikely without them.

That takes only a model's probabilities, so it serves any attention, and an ensemble.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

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
_NEIGHBOURS = 3  # source words on each side of a span, which may have the better claim to a word
_LEAST = 0.7  # nats that a word must lose
_SHARE = 0.3  # of what the best word loses, for the word beside it to belong to the span too


class Question(NamedTuple):
    source: str
    output: str
    spans: Sequence[Span]
    """Of the source."""


def aligned(
    predictor: Predictor, questions: Sequence[Question], request: Request
) -> list[list[Span]]:
    """Each span's words in the output. Where it has none, an empty span is about where they would be."""
    tokenizer = predictor.tokenizer
    predictor = dataclasses.replace(
        predictor, cuts=True
    )  # these texts have been through it already
    if not questions:
        return []
    gaps = [
        list(dict.fromkeys([(0, 0), *(g for s in q.spans for g in (s, *_beside(q.source, s)))]))
        for q in questions
    ]
    sources = [
        " ".join((q.source[:start] + q.source[end:]).split())
        for q, own in zip(questions, gaps, strict=True)
        for start, end in own
    ]
    targets = encode_side(
        predictor, [q.output for q in questions], tag=request.tags.target, target=True
    )
    read = encode_side(predictor, sources, prefix=request.prefix, tag=request.tags.source)
    repeated = [ids for ids, own in zip(targets, gaps, strict=True) for _ in own]
    losses, found = iter(_token_losses(predictor, read, repeated)), []
    for question, ids, own in zip(questions, targets, gaps, strict=True):
        words = word_spans(question.output)
        ends = [
            shared_start(tokenizer.decode(ids[: n + 1]), question.output) for n in range(len(ids))
        ]
        # A token of a space alone belongs to the word after it.
        owners = np.searchsorted([end for _, end in words], np.maximum.accumulate(ends))
        owners[-1] = len(words)  # the end token
        whole, *without = (
            np.bincount(owners, each, len(words) + 1)[:-1]
            for each in itertools.islice(losses, len(own))
        )
        lost = dict(zip(own, [whole * 0, *(each - whole for each in without)], strict=True))
        found.append([_words_of(question, span, words, lost) for span in question.spans])
    return found


def _beside(source: str, span: Span) -> list[Span]:
    words = word_spans(source)
    before, after = [w for w in words if w[1] <= span[0]], [w for w in words if w[0] >= span[1]]
    return before[-_NEIGHBOURS:] + after[:_NEIGHBOURS]


def _words_of(
    question: Question, span: Span, words: list[Span], lost: dict[Span, np.ndarray]
) -> Span:
    """The word that loses most, and those beside it that lose more without this span than without another."""
    source, output, _ = question
    own = lost[span] * [output[start].isalnum() for start, _ in words]
    if not words or own.max() < _LEAST:
        starts = [start for start, _ in words if output[start].isalnum()] or [0]
        at = min(starts, key=lambda start: abs(start / max(1, len(output)) - span[0] / len(source)))
        return at, at
    rivals = np.max([lost[0, 0], *(lost[gap] for gap in _beside(source, span))], axis=0)
    is_ours = (own > rivals) & (own >= _LEAST)
    first = last = int(np.argmax(own * is_ours if is_ours.any() else own))
    count = sum(start >= span[0] and end <= span[1] for start, end in word_spans(source))
    is_ours &= own >= _SHARE * own[first] / count
    reach = 1 + (count > 2)  # a longer span may hold a word that no source word accounts for
    while (more := np.flatnonzero(is_ours[last + 1 : last + 1 + reach])).size:
        last += 1 + int(more[0])
    while (more := np.flatnonzero(is_ours[max(0, first - reach) : first][::-1])).size:
        first -= 1 + int(more[0])
    return words[first][0], words[last][1]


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
