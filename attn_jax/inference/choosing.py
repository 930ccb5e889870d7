"""Minimum Bayes risk decoding (Eikema and Aziz, 2020): the sample that is most like the others."""

import collections
from collections.abc import Sequence


def expected_chrf(samples: Sequence[str]) -> dict[str, float]:
    """For each different sample, its mean chrF against all of them, itself too."""
    from sacrebleu.metrics import CHRF

    counts, found = collections.Counter(samples), dict.fromkeys(samples, 0.0)
    for reference, count in counts.items():
        metric = CHRF(references=[[reference]])
        for text in found:
            found[text] += metric.corpus_score([text], None).score * count / len(samples)
    return found
