"""A report as one HTML file: its table, and each row's learning curves beside the baseline's."""

import html
import math
from collections.abc import Iterator, Mapping, Sequence

from attn_jax.metrics_file import Line

Curves = Sequence[Sequence[Line]]
_LEFT, _TOP, _WIDTH, _HEIGHT = 34, 8, 240, 140
_MOST_POINTS = 300
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 90rem; margin: 2rem auto; padding: 0 1rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #8884; }
th { text-align: left; vertical-align: bottom; }
td { white-space: nowrap; }
p { opacity: .8; margin: .4rem 0; }
.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: 1rem; }
figure { margin: 1rem 0 0; }
figcaption { font-weight: 600; overflow-wrap: anywhere; }
text { fill: currentColor; font-size: 10px; opacity: .8; }
line { stroke: #8884; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.3; }
circle { fill: currentColor; }
.baseline { color: #999; opacity: .6; } .loss { color: #2f7fd1; } .val_loss { color: #e0701f; }
"""


def render(table: str, notes: Sequence[str], curves: Mapping[str, Curves], baseline: str) -> str:
    lines = [line for runs in curves.values() for run in runs for line in run]
    # All panels share their scale of losses. The steep start of a run would flatten the rest, so it is cut.
    losses = sorted(line[key] for line in lines for key in ("loss", "val_loss") if key in line)
    figures = []
    if losses:
        high = losses[int(0.85 * len(losses))]
        step = _round_step(high - losses[0])
        ticks = [step * n for n in range(math.floor(losses[0] / step), math.floor(high / step) + 2)]
        for name, runs in curves.items():
            end = max([1, *(run[-1]["target_tokens"] for run in (*runs, *curves[baseline]))])
            marks = [*_axes(ticks, end)]
            for key in ("loss", "val_loss"):
                behind = [] if name == baseline else curves[baseline]
                marks += [_curve(run, key, "baseline", ticks, end) for run in behind]
                marks += [_curve(run, key, key, ticks, end) for run in runs]
            figures.append(
                f"<figure><figcaption>{html.escape(name)}</figcaption>"
                f'<svg role="img" aria-label="Learning curves" viewBox="0 0 {_LEFT + _WIDTH + 8} '
                f'{_TOP + _HEIGHT + 18}">{"".join(marks)}</svg></figure>'
            )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><title>Report</title>'
        f'<style>{_STYLE}</style><h1>Report</h1><div class="table">{table}</div>'
        + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        + '<h2>Learning curves</h2><p>A line for each run: <b class="loss">training loss</b>, with '
        'dropout and label smoothing, and <b class="val_loss">validation loss</b>, without, if logged. '
        f'Grey is {html.escape(baseline)}.</p><div class="curves">{"".join(figures)}</div></html>\n'
    )


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, of which the span holds about four."""
    power = 10.0 ** math.floor(math.log10(max(span, 1e-3) / 4))
    return next(n * power for n in (1, 2, 5, 10) if n * power >= span / 4)


def _y(value: float, ticks: Sequence[float]) -> float:
    return _TOP + _HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0])


def _axes(ticks: Sequence[float], end: float) -> Iterator[str]:
    for tick in ticks:
        y = _y(tick, ticks)
        yield f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text x="{_LEFT - 5}" y="{y + 3:.1f}" text-anchor="end">{tick:.4g}</text>'
    y = _TOP + _HEIGHT + 14
    yield f'<text x="{_LEFT}" y="{y}">0</text>'
    yield f'<text x="{_LEFT + _WIDTH}" y="{y}" text-anchor="end">{end:,.0f} target tokens</text>'


def _curve(run: Sequence[Line], key: str, style: str, ticks: Sequence[float], end: float) -> str:
    lines = [line for line in run if key in line]
    points = [
        (f"{_LEFT + _WIDTH * line['target_tokens'] / end:.1f}", f"{_y(line[key], ticks):.1f}")
        for line in lines[:: -(1 + len(lines) // _MOST_POINTS)]
    ]
    dotted = len(points) < (2 if key == "loss" else 30)
    dots = "".join(f'<circle cx="{x}" cy="{y}" r="2.2"/>' for x, y in points if dotted)
    path = " ".join(map(",".join, points))
    return f'<g class="{style}"><polyline points="{path}"/>{dots}</g>'
