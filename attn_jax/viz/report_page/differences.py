"""The verdicts, each beside its difference from the baseline and that one's interval."""

import html
import math
from collections.abc import Sequence

from attn_jax.viz import scales
from attn_jax.viz.rows import Difference, Row, finding, one_line, title_of
from attn_jax.viz.scales import Scale

_MARGIN = 5  # percent of the width, for the outer ticks' labels
_FAR = 20  # a difference of so many times the median runs off the scale, or it would hide the rest


def plot(rows: Sequence[Row], measure: str) -> str:
    judged = [(row, row.difference) for row in rows if row.difference]
    if not judged:
        return ""
    scale, title = _scale([each for _, each in judged]), title_of(measure)
    lines = []
    for row, found in judged:
        text = " ".join(filter(None, [finding(found, title), *row.caveats]))
        lines.append(
            f'<div><p><span class="name">{html.escape(one_line(row.label))}: '
            f'<b class="{found.verdict}">{found.verdict}</b></span><br>{html.escape(text)}</p>'
            f'<svg class="bar {found.verdict}" aria-hidden="true">{_bar(found, scale)}</svg></div>'
        )
    ticks = "".join(
        f'<text x="{_x(tick, scale)}" y="14" text-anchor="middle">{scales.label(tick)}</text>'
        for tick in scale.ticks
    )
    ticks += f'<text x="50%" y="30" text-anchor="middle">{html.escape(title)}, less the baseline’s</text>'
    axis = f'<div><span></span><svg class="bar" aria-hidden="true">{ticks}</svg></div>'
    return f'<div class="differences">{"".join(lines)}{axis}</div>'


def _scale(found: Sequence[Difference]) -> Scale:
    ends = [v for each in found for v in (each.mean, each.low, each.high) if v and math.isfinite(v)]
    typical = sorted(map(abs, ends))[(len(ends) - 1) // 2] if ends else 0
    ends = [value for value in ends if abs(value) <= _FAR * typical] or [-1, 1]
    return scales.covering(min(0, *ends), max(0, *ends))


def _x(value: float, scale: Scale) -> str:
    share = (100 - 2 * _MARGIN) * scale.share(value) + _MARGIN
    return f"{min(100, max(0, share)):.1f}%"


def _bar(found: Difference, scale: Scale) -> str:
    marks = f'<line class="zero" x1="{_x(0, scale)}" x2="{_x(0, scale)}" y1="0" y2="100%"/>'
    if found.low is not None and found.high is not None:
        ends = f'x1="{_x(found.low, scale)}" x2="{_x(found.high, scale)}"'
        marks += f'<line class="interval" {ends} y1="50%" y2="50%"/>'
    if found.mean is not None and not math.isnan(found.mean):
        marks += f'<circle cx="{_x(found.mean, scale)}" cy="50%" r="5"/>'
    return marks
