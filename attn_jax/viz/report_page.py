"""A report as one HTML file: its table, and each row's learning curves beside the baseline's."""

import html
import re
import statistics
from collections.abc import Iterator, Sequence

from attn_jax.viz import loss_panels, scales
from attn_jax.viz.loss_panels import Curve, Panel, Variant

_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 8, 252, 160
_MOST_POINTS = 300
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 90rem; margin: 1.5rem auto; padding: 0 1rem; }
h1, h2 { margin: 1.5rem 0 .5rem; }
p, figcaption { overflow-wrap: anywhere; }
/* A shadow at the right edge, until scrolling brings its cover there, shows that more columns follow. */
.table {
  margin-bottom: 1rem; overflow-x: auto;
  background: linear-gradient(Canvas, Canvas) right / 1.5rem 100% no-repeat local,
    linear-gradient(to left, #8887, #8880) right / 1.5rem 100% no-repeat;
}
table { border-collapse: separate; border-spacing: 0; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #8884; }
th { text-align: left; vertical-align: bottom; }
td { white-space: nowrap; }
tr > :first-child {
  position: sticky; left: 0; min-width: min(10rem, 25vw); background: Canvas;
  white-space: normal; overflow-wrap: anywhere;
}
p { color: light-dark(#4a525d, #b4bcc8); margin: .4rem 0; }
.curves {
  display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); gap: .5rem 1.5rem;
}
figure {
  display: grid; grid-row: span 3; grid-template-rows: subgrid; gap: .2rem;
  max-width: 30rem; margin: 1rem 0 0;
}
figcaption { font-weight: 600; }
figure p { margin: 0; font-size: .85rem; }
text { fill: currentColor; font-size: 11px; opacity: .8; }
line { stroke: #8884; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.3; stroke-linejoin: round; }
circle { fill: currentColor; }
.baseline { color: #999; opacity: .6; }
.loss { color: light-dark(#1f6cbd, #62a8f0); } .val_loss { color: light-dark(#bd560b, #f0924a); }
.warning { color: light-dark(#b3261e, #ff9c94); }
"""


def render(table: str, notes: Sequence[str], variants: Sequence[Variant]) -> str:
    # A wide table scrolls, and its headings may break after a task's name.
    head, body, rest = table.partition("<tbody>")
    table = re.sub("(?<!<)/", "/<wbr>", head) + body + rest
    grey = "".join(f" Grey is {html.escape(v.name)}." for v in variants if v.is_baseline)
    tasks = loss_panels.by_task(variants)
    groups = [[_figure(panel, task) for panel in panels] for task, panels in tasks.items()]
    # A task starts a new line, unless it has no variants to compare.
    lone = [group[0] for group in groups if len(group) == 1]
    groups = [group for group in groups if len(group) > 1] + [lone] * bool(lone)
    sections = (f'<div class="curves">{"".join(group)}</div>' for group in groups)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><title>Report</title>'
        f"<style>{_STYLE}</style><h1>Report</h1>"
        f'<div class="table" role="region" aria-label="Scores" tabindex="0">{table}</div>'
        + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        + '<h2>Learning curves</h2><p>A line for each run: <b class="loss">training loss</b>, with '
        'dropout and label smoothing, and <b class="val_loss">validation loss</b>, without, if logged.'
        f"{grey * (len(variants) > 1)} A task's plots share one scale unless they say otherwise, and "
        f"the steep start of a run may lie above it.</p>{''.join(sections)}</html>\n"
    )


def _figure(panel: Panel, task: str) -> str:
    own = {"loss": panel.losses.training, "val_loss": panel.losses.validation}
    marks = [*_axes(panel, "target tokens" + " of all tasks" * bool(task))]
    for losses, styles in ((panel.baseline, ["baseline"] * 2), (panel.losses, list(own))):
        marks += [_curve(curve, panel, styles[0], dots=1) for curve in losses.training]
        marks += [_curve(curve, panel, styles[1], dots=30) for curve in losses.validation]
    ends = [
        f'<span class="{style}">{name} {_last(curves)}</span>'
        for name, (style, curves) in zip(("training", "validation"), own.items(), strict=True)
        if curves
    ]
    heading = "Mean at the end" if len(panel.losses.training) > 1 else "At the end"
    name = html.escape(f"{panel.name}, task {task}" if task else panel.name)
    return (
        f"<figure><figcaption>{name}</figcaption>"
        f'<svg role="img" aria-label="Learning curves of {name}" '
        f'viewBox="0 0 {_LEFT + _WIDTH + 16} {_TOP + _HEIGHT + 36}">{"".join(marks)}</svg><div>'
        + f"<p>{heading}: {', '.join(ends)}</p>" * bool(ends)
        + "".join(f'<p class="warning">{warning}</p>' for warning in panel.warnings)
        + "</div></figure>"
    )


def _last(curves: list[Curve]) -> str:
    return scales.label(statistics.fmean(curve[-1][1] for curve in curves))


def _x(tokens: float, panel: Panel) -> str:
    return f"{_LEFT + _WIDTH * panel.x.share(tokens):.1f}"


def _y(loss: float, panel: Panel) -> str:
    # Browsers drop a line that has a huge coordinate.
    return f"{_TOP + _HEIGHT * (1 - min(panel.y.share(loss), 100)):.1f}"


def _axes(panel: Panel, across: str) -> Iterator[str]:
    bottom = _TOP + _HEIGHT
    for tick in panel.y.ticks:
        y, text = _y(tick, panel), scales.label(tick)
        yield f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y}" y2="{y}"/>'
        yield f'<text class="y" x="{_LEFT - 5}" y="{y}" dy="4" text-anchor="end">{text}</text>'
    for tick in panel.x.ticks:
        x, text = _x(tick, panel), scales.label(tick)
        yield f'<line x1="{x}" x2="{x}" y1="{_TOP}" y2="{bottom + 4}"/>'
        yield f'<text class="x" x="{x}" y="{bottom + 16}" text-anchor="middle">{text}</text>'
    yield f'<text x="{_LEFT + _WIDTH // 2}" y="{bottom + 31}" text-anchor="middle">{across}</text>'
    turned = f"translate(10 {_TOP + _HEIGHT // 2}) rotate(-90)"
    yield f'<text transform="{turned}" text-anchor="middle">loss</text>'


def _curve(curve: Curve, panel: Panel, style: str, *, dots: int) -> str:
    """Its points are marked if there are no more than `dots`."""
    points = [(_x(tokens, panel), _y(loss, panel)) for tokens, loss in _thinned(curve)]
    marks = "".join(f'<circle cx="{x}" cy="{y}" r="2.2"/>' for x, y in points if len(curve) <= dots)
    path = " ".join(map(",".join, points))
    return f'<g class="{style}"><polyline points="{path}"/>{marks}</g>'


def _thinned(curve: Curve) -> Curve:
    """The ends, and the extremes of each stretch, so that no spike is lost."""
    size, kept = 1 + 2 * len(curve) // _MOST_POINTS, {curve[0], curve[-1]}
    for start in range(0, len(curve), size):
        stretch = sorted(curve[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)
