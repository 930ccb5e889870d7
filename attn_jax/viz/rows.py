"""What a report knows of each variant, and how that is said in a sentence."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from attn_jax.metrics_file import Line

Verdict = Literal["better", "worse", "unclear"]
FAIR_WITHIN = 0.05
"""A row is marked if its parameters or its budget are further than this share from the baseline's."""
# In the order of the columns, with the digits after the point. Other measures come before the last.
MEASURES = {
    "perplexity": ("perplexity", 2),
    "bleu": ("BLEU", 2),
    "chrf": ("chrF", 2),
    "rouge1": ("ROUGE-1", 2),
    "rouge2": ("ROUGE-2", 2),
    "rougeL": ("ROUGE-L", 2),
    "tokens_per_second": ("tokens/s", 0),
}


class Sample(NamedTuple):
    """What a task was scored on."""

    task: str
    """Empty, unless the run has named tasks."""
    split: str
    sentences: int | None
    """None if the task does not count them."""

    def __str__(self) -> str:
        count = (
            f" ({self.sentences:,} sentence{'s' * (self.sentences != 1)})" if self.sentences else ""
        )
        return f"the {self.split} split{count}" + f" for {self.task}" * bool(self.task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """A row's mean over seeds, less that of the row that it is judged `against`."""

    verdict: Verdict
    against: str = ""
    mean: float | None = None
    low: float | None = None
    """With `high`: the 95% interval, widened for the number of rows. It takes two seeds a side."""
    high: float | None = None
    could_miss: float | None = None
    """A true difference of this size would have been found four times in five."""
    paired: bool = False
    obstacle: str = ""
    """Why the two cannot be compared, if so."""

    @property
    def digits(self) -> int:
        """After the point: enough for two of the interval's width."""
        size = (self.high or 0) - (self.low or 0) or abs(self.mean or 0)
        return min(6, max(0, 1 - math.floor(math.log10(size)))) if 0 < size < math.inf else 0

    def spelled(self, value: float | None, sign: str = "+") -> str:
        if value is None:
            return ""
        return f"{value:{sign}.2g}" if abs(value) >= 1e7 else f"{value:{sign}z.{self.digits}f}"

    @property
    def interval(self) -> str:
        return "" if self.low is None else f"{self.spelled(self.low)} to {self.spelled(self.high)}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """The runs of one config."""

    name: str
    runs: int
    """How many are finished and scored."""
    planned: int
    failed: int = 0
    """How many diverged, or ended with an error."""
    parameters: int | None
    values: Mapping[str, Sequence[float]]
    """Each measure, such as `bleu`, with a value for each run."""
    difference: Difference | None = None
    """In the report's `measure`. A baseline has none."""
    p_value: float | None = None
    """Of sacreBLEU's paired bootstrap, where two single models are compared, and not a study's rows."""
    published: Mapping[str, float]
    curves: Sequence[Sequence[Line]] = dataclasses.field(repr=False)
    """Each run's `metrics.jsonl`."""
    scored_on: Sequence[Sample] = ()
    """The `task`, the `split` and the number of `sentences` that the values are of."""
    flops_per_token: int | None = None
    """Of training's matrix products, forward and backward, for each token slot."""
    flops_per_step: int | None = None
    state_bytes: int | None = None
    """What decoding keeps of one text."""
    length: int | None = None
    """The tokens of a row, which the FLOPs and the state are for."""
    budget: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The `tokens`, `FLOPs` and `seconds` that a run was trained for, on average."""
    unequal: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Its `parameters` or its budget over the baseline's, where that is not within 5% of 1."""
    is_timed: bool = False
    """Whether `tokens_per_second` was measured by turns with the other rows, and is not its logs'."""
    tuned: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The values that `[tune]` chose."""
    at_edge: Sequence[str] = ()
    """The keys among those whose best value is the last that was tried."""
    group: str = ""
    """Its variant in the study file."""
    point: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Its values of the keys of `[grid]`."""
    allowed_to_fail: Sequence[str] = ()
    """The checks of the audit that `model.allow_failing` let through."""

    @property
    def verdict(self) -> Verdict | None:
        """`better`, `worse` or `unclear`; None for a baseline."""
        return None if self.difference is None else self.difference.verdict

    @property
    def label(self) -> str:
        """Its name in a table."""
        failed = ", ".join(self.allowed_to_fail)
        return self.name + f" (may fail the audit: {failed})" * bool(failed)

    @property
    def caveats(self) -> list[str]:
        """What a reader must know before trusting its verdict."""
        found = [f"{self.failed} of its {self.planned} runs failed."] * bool(self.failed)
        if self.difference and self.difference.obstacle:
            found.append(self.difference.obstacle)
        found += [
            f"It has {abs(ratio - 1):.0%} {'more' if ratio > 1 else 'fewer'} {what}"
            f"{' of training' * (what != 'parameters')} than its baseline."
            for what, ratio in self.unequal.items()
        ]
        return found + [
            f"Its best {key}, {self.tuned[key]}, is at the edge of the search."
            for key in self.at_edge
        ]


def title_of(measure: str) -> str:
    task, slash, own = measure.rpartition("/")
    return task + slash + MEASURES.get(own, (own,))[0]


def finding(difference: Difference, measure: str) -> str:
    """What was measured, and for an unclear row what that may hide."""
    if difference.mean is None:
        return ""
    if difference.low == difference.high == 0:
        return f"Each of its runs has the same {measure} as that of {difference.against}."
    text = f"Its {measure} differs by {difference.spelled(difference.mean)}"
    if difference.could_miss is None:
        return f"{text}, but a single seed could miss a difference of any size, or make one up."
    missed = (
        f" A difference of {difference.spelled(difference.could_miss, '')} could have been missed."
    )
    return f"{text} (95% interval {difference.interval})." + missed * (
        difference.verdict == "unclear"
    )


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)
