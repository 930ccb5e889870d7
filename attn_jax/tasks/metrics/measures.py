"""Measures that several tasks report."""

import collections
import re
import string
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from attn_jax.data.tokenizers.unicode_forms import canonical

_HAN = re.compile("[\u3005\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]")


def f1(right: ArrayLike, due: ArrayLike, given: ArrayLike) -> np.ndarray:
    """From counts of right answers, of those that were due, and of those given; 0 without any."""
    return 2 * np.asarray(right) / np.maximum(np.add(due, given), 1)


def correlations(guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Pearson's and Spearman's. They are 0 for guesses that never vary, and absent for such a truth."""
    if not np.ptp(truth):
        return {}
    return {
        "pearson": _pearson(guesses, truth),
        "spearman": _pearson(_ranks(guesses), _ranks(truth)),
    }


def _pearson(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) else 0.0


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
    bare = canonical(text).lower().translate(str.maketrans("", "", string.punctuation))
    if _HAN.search(bare):  # as MLQA's script: Chinese has no spaces, and its own punctuation
        bare = "".join(c for c in bare if not unicodedata.category(c).startswith("P"))
        bare = _HAN.sub(r" \g<0> ", bare)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()
