import numpy as np
import pytest
from scipy import stats

from attn_jax.runner.verdicts import Seeds, judge
from attn_jax.viz.rows import finding

LOW, HIGH = Seeds([1.0, 1.1, 0.9]), Seeds([5.0, 5.2, 4.8])


def share_of_studies(seeds, rows, studies, *, paired, gap=0.0, rounded=0.0):
    """In which any row is named a winner or a loser."""
    scores = np.random.default_rng([seeds, rows]).normal(size=(studies, 1 + rows, seeds))
    scores[:, 1] += gap
    scores = np.round(scores / rounded) * rounded if rounded else scores
    options = {"paired": paired, "rows": rows, "resolution": rounded}
    return np.mean(
        [
            any(
                judge(Seeds([*row]), Seeds([*base]), **options).verdict != "unclear"
                for row in others
            )
            for base, *others in scores
        ]
    )


@pytest.mark.long
@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("seeds", [2, 3, 4, 5])
@pytest.mark.parametrize("rows", [1, 3, 10])
def test_variants_that_do_not_differ_are_seldom_told_apart(seeds, rows, paired):
    share = share_of_studies(seeds, rows, 6000 // rows + 1400, paired=paired)
    print(f"{share:.1%} of studies with {seeds} seeds and {rows} rows")
    assert share <= 0.06


def test_coarse_scores_that_agree_by_chance_are_not_taken_for_certain():
    assert share_of_studies(2, 1, 300, paired=True, rounded=1.0) <= 0.06


@pytest.mark.parametrize("paired", [True, False])
def test_a_gap_of_four_deviations_is_found_with_three_seeds(paired):
    share = share_of_studies(3, 1, 300, paired=paired, gap=4.0)
    print(f"found in {share:.0%}")
    assert share >= 0.6


def test_the_interval_is_students_and_widens_with_the_rows():
    differences = np.subtract(HIGH.values, LOW.values)
    error = differences.std(ddof=1) / 3**0.5
    for rows, critical in ((1, 4.303), (5, 9.925)):  # from a table of t, with 2 degrees of freedom
        found = judge(HIGH, LOW, paired=True, rows=rows)
        assert (found.mean, found.high - found.mean) == pytest.approx(
            (4, critical * error), rel=1e-3
        )
    assert found.verdict == "better"
    assert judge(HIGH, LOW, paired=True, higher_is_better=False).verdict == "worse"


def test_what_could_have_been_missed_would_be_found_four_times_in_five():
    row, base = Seeds([1.0, 1.3, 0.8, 1.1]), Seeds([1.1, 1.0, 1.0, 0.9])
    found, error = judge(row, base, paired=True), stats.sem(np.subtract(row.values, base.values))
    assert found.verdict == "unclear"
    power = stats.nct.sf(stats.t.isf(0.025, 3), 3, found.could_miss / error)
    assert power == pytest.approx(0.8, abs=0.03)
    assert "could have been missed" in finding(found, "loss")


@pytest.mark.parametrize(
    ("row", "baseline", "verdict"),
    [
        (Seeds([100.0]), LOW, "unclear"),
        (HIGH, Seeds([0.0]), "unclear"),
        (LOW, LOW, "unclear"),
        (HIGH._replace(failed=1), LOW, "unclear"),
        (HIGH._replace(unfinished=1), LOW, "unclear"),
        (HIGH, LOW._replace(failed=1), "better"),
        (LOW._replace(failed=1), HIGH, "worse"),
        (LOW, HIGH._replace(failed=1), "unclear"),
        (Seeds([], failed=3), LOW, "worse"),
        (Seeds([], failed=1), LOW, "unclear"),
        (LOW, Seeds([], failed=2), "better"),
        (Seeds([], failed=2), Seeds([], failed=2), "unclear"),
        (Seeds([float("inf"), 1.0]), LOW, "unclear"),
    ],
)
def test_one_seed_decides_nothing_and_a_failed_run_counts_against_its_side(row, baseline, verdict):
    assert judge(row, baseline, paired=False).verdict == verdict
