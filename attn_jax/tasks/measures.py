"""Measures that several tasks report."""

import collections
import re
import string
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def f1(right: ArrayLike, due: ArrayLike, given: ArrayLike) -> np.ndarray:
    """From counts of right answers, of those that were due, and of those given; 0 without any."""
    return 2 * np.asarray(right) / np.maximum(np.add(due, given), 1)


def correlations(guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Pearson's and Spearman's. With a side that never varies they are undefined, and given as 0."""
    return {
        "pearson": _pearson(guesses, truth),
        "spearman": _pearson(_ranks(guesses), _ranks(truth)),
    }


def _pearson(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, kinds, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[kinds]


def answer_scores(answer: str, accepted: Sequence[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1 of words, each against the accepted answer that it is best for.

    >>> answer_scores("The red fox!", ["red fox", "fox"]), answer_scores("", [])
    ((1.0, 1.0), (1.0, 1.0))
    """
    given, exact, best = _plain_words(answer), False, 0.0
    for due in list(filter(None, map(_plain_words, accepted))) or [[]]:
        shared = (collections.Counter(given) & collections.Counter(due)).total()
        exact, best = exact or given == due, max(best, float(f1(shared, len(due), len(given))))
    return float(exact), 1.0 if exact else best


def _plain_words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()
