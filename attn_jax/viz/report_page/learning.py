"""Each row's learning curves beside its baseline's, against tokens, FLOPs or seconds."""

import html
import statistics
from collections.abc import Sequence

from attn_jax.viz import loss_panels, scales
from attn_jax.viz.loss_panels import Curve, Losses, Panel
from attn_jax.viz.report_page.charts import Axis, Band, Series, chart
from attn_jax.viz.rows import Row, one_line


def section(rows: Sequence[Row], *, chosen: str, name: str) -> str:
    """`chosen` is the axis that it opens with, and `name` tells it from other sections of its page."""
    axes = ["tokens", "FLOPs", "seconds"]
    if not all(row.flops_per_step for row in rows if row.curves):
        axes.remove("FLOPs")
    chosen = chosen if chosen in axes else axes[0]
    buttons = "".join(
        f'<label><input type="radio" name="{name}" value="{axis}"{" checked" * (axis == chosen)}> '
        f"{axis}</label>"
        for axis in axes
    )
    tasks = loss_panels.by_task(rows)
    groups = [[_figure(panel, task, axes) for panel in panels] for task, panels in tasks.items()]
    # A task starts a new line, unless it has no variants to compare.
    lone = [group[0] for group in groups if len(group) == 1]
    groups = [group for group in groups if len(group) > 1] + [lone] * bool(lone)
    return (
        '<div class="learning"><p><b class="loss">Training loss</b>, with dropout and label smoothing, '
        'and <b class="val_loss">validation loss</b>, without: the mean over seeds, in a band from the '
        f"lowest to the highest.{' Grey is the baseline.' * (len(rows) > 1)} A task's plots share one "
        "scale unless they say otherwise, and the steep start of a run may lie above it.</p>"
        f"<fieldset><legend>Against</legend>{buttons}</fieldset>"
        + "".join(f'<div class="curves">{"".join(group)}</div>' for group in groups)
        + "</div>"
    )


def _figure(panel: Panel, task: str, axes: Sequence[str]) -> str:
    name = one_line(panel.row.label) + f", task {task}" * bool(task)
    ends = [
        f'<span class="{style}">{kind} {scales.label(statistics.fmean(c[-1].loss for c in curves))}</span>'
        for kind, style, curves in _kinds(panel.losses)
        if curves
    ]
    heading = "Mean at the end" if len(panel.losses.training) > 1 else "At the end"
    return (
        f"<figure><figcaption>{html.escape(name)}</figcaption>"
        + "".join(_chart(panel, axis, task, name) for axis in axes)
        + "<div>"
        + f"<p>{heading}: {', '.join(ends)}</p>" * bool(ends)
        + "".join(f'<p class="warning">{warning}</p>' for warning in panel.warnings)
        + "</div></figure>"
    )


def _kinds(losses: Losses) -> list[tuple[str, str, list[Curve]]]:
    return [("training", "loss", losses.training), ("validation", "val_loss", losses.validation)]


def _chart(panel: Panel, axis: str, task: str, name: str) -> str:
    series = [
        Series(
            f"{one_line(row.name)}, {kind} loss",
            _bands(curves, axis, row),
            style if row is panel.row else "baseline",
            has_dots=kind == "validation",
        )
        for row, losses in ((panel.against, panel.baseline), (panel.row, panel.losses))
        for kind, style, curves in _kinds(losses)
        if row
    ]
    end = max((point.x for each in series for point in each.points), default=0) or 10
    title = "target tokens" + " of all tasks" * bool(task) if axis == "tokens" else axis
    x, y = Axis(title, scales.counting_to(end)), Axis("loss", panel.y)
    return chart(series, x, y, label=f"Learning curves of {name}", choice=axis)


def _bands(curves: Sequence[Curve], axis: str, row: Row) -> list[Band]:
    """Seeds meet at equal steps."""
    steps = dict[int, list[loss_panels.Point]]()
    for point in (point for curve in curves for point in curve):
        steps.setdefault(point.step, []).append(point)
    return [
        Band.of(
            step * (row.flops_per_step or 0)
            if axis == "FLOPs"
            else statistics.fmean(getattr(point, axis) for point in points),
            [point.loss for point in points],
        )
        for step, points in sorted(steps.items())
    ]
