"""Axes for the report's plots: where round ticks go, and how they read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_MOST_STEPS = 6


class Scale(NamedTuple):
    ticks: list[float]
    low: float
    high: float
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """0 at the low end, and 1 at the high one."""
        if self.logarithmic:
            return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def covering(low: float, high: float) -> Scale:
    """From one tick to another.

    >>> covering(2.2, 4.9).ticks
    [2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0]
    """
    step = _round_step(max(high - low, abs(high) / 100, 1e-6))
    first = math.floor(low / step)
    ticks = [step * n for n in range(first, max(first + 3, math.ceil(high / step)) + 1)]
    return Scale(ticks, ticks[0], ticks[-1])


def by_powers(low: float, high: float) -> Scale:
    """Logarithmic, for numbers above 0.

    >>> by_powers(3, 4000).ticks
    [1.0, 10.0, 100.0, 1000.0, 10000.0]
    """
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    step = math.ceil((last - first) / _MOST_STEPS)
    ticks = [10.0**power for power in range(first, last + step, step)]
    return Scale(ticks, ticks[0], ticks[-1], logarithmic=True)


def through(values: Sequence[float]) -> Scale:
    """For a few settings, or a few hundred positions: logarithmic if they span a factor of four.

    >>> through([16, 32, 64]).ticks, through(range(1, 1025)).ticks
    ([16, 32, 64], [1, 4, 16, 64, 256, 1024])
    """
    low, high = min(values), max(values)
    if not 0 < 4 * low <= high:
        return covering(low, high)
    first, last = math.ceil(math.log2(low)), math.floor(math.log2(high))
    ticks = [2**n for n in range(first, last + 1, math.ceil((last - first + 1) / _MOST_STEPS))]
    return Scale(
        sorted(set(values)) if len(set(values)) <= 4 else ticks, low, high, logarithmic=True
    )


def counting_to(end: float) -> Scale:
    """From 0 to exactly `end`, so that a curve fills the width."""
    step = _round_step(end)
    return Scale([step * n for n in range(math.floor(end / step) + 1)], 0, end)


def label(value: float) -> str:
    """Short enough for a tick.

    >>> [label(value) for value in (0.1 + 0.2, 1024, 2500, 1.5e6, 1e20)]
    ['0.3', '1024', '2.5k', '1.5M', '1e+20']
    """
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15 and (abs(value) >= 1e4 or not value % 100):
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


def _round_step(span: float) -> float:
    """The least round number of which `_MOST_STEPS` cover the span."""
    power = 10.0 ** math.floor(math.log10(span / _MOST_STEPS))
    return next(n * power for n in (1, 2, 2.5, 5, 10, 20) if n * power >= span / _MOST_STEPS)
