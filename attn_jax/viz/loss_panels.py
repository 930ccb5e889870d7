"""Decides what a report's plots show: which curves, on which scale, and what to say of them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attn_jax.metrics_file import Line
from attn_jax.viz import scales
from attn_jax.viz.rows import Row
from attn_jax.viz.scales import Scale

_START = 0.15  # the share of a run whose fall may lie above the scale, or it would flatten the rest
_FAR = 3  # a variant that needs so many times the best one's height gets a scale of its own


class Point(NamedTuple):
    step: int
    tokens: float
    seconds: float
    loss: float


Curve = list[Point]


class Losses(NamedTuple):
    """A variant's curves on one task: one of each kind for each run."""

    training: list[Curve]
    validation: list[Curve]
    broken_at: int | None
    """The first step whose loss is not a finite number."""

    @property
    def curves(self) -> list[Curve]:
        return self.training + self.validation


class Panel(NamedTuple):
    row: Row
    losses: Losses
    against: Row | None
    baseline: Losses
    y: Scale
    warnings: list[str]


_NO_LOSSES = Losses([], [], None)


def by_task(variants: Sequence[Row]) -> dict[str, list[Panel]]:
    """A panel for each variant that has the task. Runs with no named tasks come under ""."""
    tasks = [_tasks(variant) for variant in variants]
    return {
        task: list(
            _panels([v for v, its in zip(variants, tasks, strict=True) if task in its], task)
        )
        for task in sorted(set[str]().union(*tasks))
    }


def _tasks(variant: Row) -> set[str]:
    keys = {key for log in variant.curves for line in log for key in line}
    return {key.partition("/")[0] for key in keys if "/" in key and key.endswith("_loss")} or {""}


def _panels(variants: list[Row], task: str) -> Iterator[Panel]:
    found = [_losses(variant.curves, task) for variant in variants]
    by_name = {v.name: (v, f) for v, f in zip(variants, found, strict=True)}
    shared = _shared_scale([_span(losses.curves) for losses in found if losses.curves])
    for variant, losses in zip(variants, found, strict=True):
        name = variant.difference.against if variant.difference else ""
        against, behind = by_name.get(name, (None, _NO_LOSSES))
        both, y, warnings = losses.curves + behind.curves, shared, []
        if losses.curves and not fits(losses.curves, shared):
            peak = _span(losses.curves)[1]
            low, high = _span(both)
            y = (scales.by_powers if 0 < 100 * low < high else scales.covering)(low, high)
            kind = "logarithmic " * y.logarithmic
            warnings.append(
                f"Its loss reaches {scales.label(peak)}, so it has a {kind}scale of its own."
            )
        if behind.curves and not fits(behind.curves, y):
            warnings.append("The baseline leaves this scale.")
        if losses.broken_at is not None:
            warnings.append(f"A loss is NaN or infinite at step {losses.broken_at:,}.")
        elif not losses.curves:
            warnings.append("No step is logged.")
        if count := variant.planned - variant.runs - variant.failed:
            warnings.append(
                f"{count} {'run is' if count == 1 else 'runs are'} unfinished or unscored."
            )
        if variant.failed:
            warnings.append(f"{variant.failed} of its {variant.planned} runs failed.")
        yield Panel(variant, losses, against, behind, y, warnings)


def _losses(logs: Sequence[Sequence[Line]], task: str) -> Losses:
    kinds, broken = (list[Curve](), list[Curve]()), []
    for log in logs:
        run = Curve(), Curve()
        for line in log:
            for curve, loss in zip(run, _read(line, task), strict=True):
                if loss is not None and math.isfinite(loss):
                    place = int(line["step"]), line["target_tokens"], line.get("seconds", 0)
                    curve.append(Point(*place, loss))
                elif loss is not None:
                    broken.append(int(line["step"]))
        for curves, curve in zip(kinds, run, strict=True):
            curves += [curve] if curve else []
    return Losses(*kinds, min(broken, default=None))


def _read(line: Line, task: str) -> tuple[float | None, float | None]:
    """A task's training loss, which is the sum of its parts, and its validation loss."""
    prefix = f"{task}/" * bool(task)
    parts = [
        value
        for key, value in line.items()
        if task and key.startswith(prefix) and key.endswith("_loss") and "/val_" not in key
    ]
    return sum(parts) if parts else line.get("loss"), line.get(f"{prefix}val_loss")


def _span(curves: list[Curve]) -> tuple[float, float]:
    """The losses that must be in view: all but those of a start that only falls."""
    kept = [
        loss
        for curve in curves
        for step, *_, loss in curve
        if step >= _START * curve[-1].step or loss > curve[0].loss + abs(curve[0].loss) / 10
    ]
    return min(loss for curve in curves for *_, loss in curve), max(kept)


def fits(curves: list[Curve], scale: Scale) -> bool:
    return all(-1e-9 <= scale.share(loss) <= 1 + 1e-9 for loss in _span(curves))


def _shared_scale(spans: list[tuple[float, float]]) -> Scale:
    """It leaves out variants far above the rest, which would flatten every other curve."""
    if not spans:
        return scales.covering(0, 1)
    floor, best = min(spans, key=lambda span: span[1])
    ceiling = floor + _FAR * max(best - floor, abs(floor) / 4)
    lows, highs = zip(*(span for span in spans if span[1] <= ceiling), strict=True)
    return scales.covering(min(lows), max(highs))
