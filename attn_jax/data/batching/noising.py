"""T5's span corruption and BART's denoising: from a text's tokens to a source and a target."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from attn_jax.data.batching.sampling import uniform

Ids = Int[np.ndarray, " tokens"]


class Noised(NamedTuple):
    source: Ids
    target: Ids
    hidden: Bool[np.ndarray, " target"]
    """The target's tokens that are text which the source lacks."""


def span_counts(length: int, rate: float, mean: float) -> tuple[int, int]:
    """How many of a text's tokens span corruption hides, and in how many spans.

    >>> span_counts(568, 0.15, 3)
    (85, 28)
    """
    hidden = max(1, round(length * rate))
    return hidden, max(1, min(round(hidden / mean), length - hidden + 1))


def corrupt_spans(
    text: Ids, sentinels: Sequence[int], rate: float, mean: float, seed: Sequence[int]
) -> Noised:
    """Each span gives way to a sentinel. The target has each sentinel and its span, and one sentinel more.

    That is figure 2 of Raffel et al., 2020. Every way to place so many spans is equally likely.
    """
    hidden, spans = span_counts(len(text), rate, mean)
    draws = uniform(seed, len(text) + 1)
    lengths = np.diff([0, *(1 + _chosen(draws[: hidden - 1], spans - 1)), hidden])
    gaps = _chosen(draws[hidden:], spans)
    is_hidden, before = _hidden(len(text), gaps, lengths), lengths.cumsum() - lengths
    marks = np.array(sentinels[: spans + 1])
    return Noised(
        np.insert(text[~is_hidden], gaps, marks[:-1]),
        np.insert(text[is_hidden], [*before, hidden], marks),
        np.insert(np.ones(hidden, bool), [*before, hidden], False),
    )


def infill(
    text: Ids,
    mask: int,
    rate: float,
    mean: float,
    seed: Sequence[int],
    *,
    ends_sentence: Bool[np.ndarray, " vocab"] | None = None,
) -> Noised:
    """Spans of Poisson's lengths, 0 among them, give way to one mask each. The target is the text.

    That is text infilling (Lewis et al., 2020). With `ends_sentence`, sentences are shuffled first.
    The source is never longer than the text.
    """
    ordering, sizing, placing = uniform(seed, 3 * (len(text) + 1)).reshape(3, -1)
    order = np.arange(len(text))
    if ends_sentence is not None:
        ends = ends_sentence[text]
        sentences = np.cumsum(np.append(False, ends[:-1] & ~ends[1:]))
        order = np.argsort(ordering[sentences], kind="stable")
    # Rounded at random, so that short texts too get the rate on average.
    hidden = int(rate * len(text) + sizing[0])
    totals = np.minimum(_poisson(mean).searchsorted(sizing[1:]).cumsum(), hidden)
    totals = totals[: min(hidden, len(text) - hidden + 1, 1 + totals.searchsorted(hidden))]
    lengths = np.diff([0, *totals[:-1], hidden][: len(totals) + 1])
    gaps = _chosen(placing[hidden:], len(lengths))
    is_hidden = _hidden(len(text), gaps, lengths)
    source = np.insert(text[order][~is_hidden], gaps, mask)
    return Noised(source, text, is_hidden[order.argsort()])


def _chosen(draws: np.ndarray, count: int) -> Int[np.ndarray, " count"]:
    """So many different places, in order."""
    return np.sort(draws.argsort(kind="stable")[:count])


def _hidden(length: int, gaps: np.ndarray, lengths: np.ndarray) -> Bool[np.ndarray, " length"]:
    """Span n has `lengths[n]` tokens, and `gaps[n]` visible ones before it."""
    hidden = np.zeros(length, bool)
    hidden[np.repeat(gaps, lengths) + np.arange(lengths.sum())] = True
    return hidden


def _poisson(mean: float) -> np.ndarray:
    """The chance of at most 0, 1, 2 and so on."""
    terms = itertools.accumulate(
        range(1, int(8 * mean) + 16), lambda term, k: term * mean / k, initial=math.exp(-mean)
    )
    return np.cumsum(list(terms))
