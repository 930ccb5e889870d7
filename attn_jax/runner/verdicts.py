"""Whether a row is better than its baseline: a t-test over seeds, which allows for the other rows."""

import dataclasses
import math
import statistics
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from attn_jax.viz.rows import Difference, Verdict

LEVEL = 0.05
"""The chance that a study of variants that do not differ names any winner or loser."""
POWER = 0.8
"""A difference counts as one that could have been missed unless it would be found this often."""


class Seeds(NamedTuple):
    """What a row's runs gave."""

    values: Sequence[float]
    failed: int = 0
    unfinished: int = 0
    """Runs that began and have no score. They may have been stopped because they went badly."""


def judge(
    row: Seeds,
    baseline: Seeds,
    *,
    paired: bool,
    rows: int = 1,
    higher_is_better: bool = True,
    resolution: float = 0.0,
) -> Difference:
    """The row's mean less the baseline's, with an interval and a verdict.

    Args:
        paired: Whether their runs, in order, had the same data in the same order.
        rows: How many are judged together. Each gets that share of `LEVEL` (Bonferroni).
        resolution: The step between two scores, such as one example's share of an accuracy.
    """
    found = Difference(verdict="unclear", paired=paired)
    if row.values and baseline.values:
        mean = statistics.fmean(row.values) - statistics.fmean(baseline.values)
        found = dataclasses.replace(found, mean=mean)
    if min(len(row.values), len(baseline.values)) > 1 and math.isfinite(found.mean or 0):
        found = _tested(found, row.values, baseline.values, LEVEL / rows, resolution)
    verdict: Verdict = "unclear"
    if found.low is not None and found.high is not None and not found.low <= 0 <= found.high:
        verdict = "better" if (found.low > 0) == higher_is_better else "worse"
    return dataclasses.replace(found, verdict=_with_failures(verdict, row, baseline))


def _tested(
    found: Difference, row: Sequence[float], base: Sequence[float], level: float, resolution: float
) -> Difference:
    from scipy import stats  # slow to import

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of runs that all scored alike
        test = (
            stats.ttest_rel(row, base)
            if found.paired
            else stats.ttest_ind(row, base, equal_var=False)
        )
        interval = test.confidence_interval(1 - level)
    critical, mean = float(stats.t.isf(level / 2, test.df)), found.mean or 0.0
    error = float(interval.high - interval.low) / (2 * critical)
    # Coarse scores often agree by chance, which must not pass for having no spread.
    error = max(0.0 if math.isnan(error) else error, resolution / math.sqrt(6 * len(row)))
    return dataclasses.replace(
        found,
        low=mean - critical * error,
        high=mean + critical * error,
        could_miss=(critical + float(stats.t.ppf(POWER, test.df))) * error,
    )


def _with_failures(verdict: Verdict, row: Seeds, baseline: Seeds) -> Verdict:
    """A side cannot win with only its survivors, and loses if it has none where the other has all."""

    def is_beaten(one: Seeds, other: Seeds) -> bool:
        is_whole = len(other.values) > 1 and not (other.failed or other.unfinished)
        return one.failed > 1 and not (one.values or one.unfinished) and is_whole

    if is_beaten(row, baseline) or is_beaten(baseline, row):
        return "better" if row.values else "worse"
    winner = row if verdict == "better" else baseline
    return "unclear" if winner.failed or winner.unfinished else verdict
