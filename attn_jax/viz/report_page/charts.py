"""Line charts as SVG: each curve is a mean over seeds, in a band from the lowest to the highest."""

import html
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from attn_jax.viz import scales
from attn_jax.viz.scales import Scale

_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 8, 252, 160
_MOST_POINTS, _MOST_DOTS, _COLOURS = 300, 30, 6


class Band(NamedTuple):
    x: float
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, x: float, values: Sequence[float]) -> "Band":
        return cls(x, statistics.fmean(values), min(values), max(values))


class Series(NamedTuple):
    name: str
    points: Sequence[Band]
    style: str = ""
    has_dots: bool = True


class Axis(NamedTuple):
    name: str
    scale: Scale


def chart(series: Iterable[Series], x: Axis, y: Axis, *, label: str, choice: str = "") -> str:
    """With a `choice`, it shows only while that is the chosen axis."""
    marks = [*_axes(x, y), *(_curve(each, x, y) for each in series if each.points)]
    return (
        f'<svg class="chart" role="img" aria-label="{html.escape(label)}"'
        + f' data-axis="{choice}"' * bool(choice)
        + f' viewBox="0 0 {_LEFT + _WIDTH + 16} {_TOP + _HEIGHT + 36}">{"".join(marks)}</svg>'
    )


def figure(series: Sequence[Series], x_name: str, y_name: str) -> str:
    """A few named curves in colours of their own, on scales that hold them all."""
    series = [each._replace(style=f"s{n % _COLOURS}") for n, each in enumerate(series)]
    points = [point for each in series for point in each.points]
    if not points:
        return ""
    x = Axis(x_name, scales.through([point.x for point in points]))
    y = Axis(y_name, scales.covering(min(p.low for p in points), max(p.high for p in points)))
    title = f"{y_name} by {x_name}"
    legend = (f'<span class="{each.style}">{html.escape(each.name)}</span> ' for each in series)
    return (
        f"<figure><figcaption>{html.escape(title)}</figcaption>{chart(series, x, y, label=title)}"
        f'<p class="legend">{"".join(legend)}</p></figure>'
    )


def _x(value: float, axis: Axis) -> str:
    return f"{_LEFT + _WIDTH * axis.scale.share(value):.1f}"


def _y(value: float, axis: Axis) -> str:
    # Browsers drop a line that has a huge coordinate.
    return f"{_TOP + _HEIGHT * (1 - min(axis.scale.share(value), 100)):.1f}"


def _axes(across: Axis, up: Axis) -> Iterator[str]:
    bottom = _TOP + _HEIGHT
    for tick in up.scale.ticks:
        y, text = _y(tick, up), scales.label(tick)
        yield f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y}" y2="{y}"/>'
        yield f'<text class="y" x="{_LEFT - 5}" y="{y}" dy="4" text-anchor="end">{text}</text>'
    for tick in across.scale.ticks:
        x, text = _x(tick, across), scales.label(tick)
        yield f'<line x1="{x}" x2="{x}" y1="{_TOP}" y2="{bottom + 4}"/>'
        yield f'<text class="x" x="{x}" y="{bottom + 16}" text-anchor="middle">{text}</text>'
    middle = f'x="{_LEFT + _WIDTH // 2}" y="{bottom + 31}"'
    yield f'<text {middle} text-anchor="middle">{html.escape(across.name)}</text>'
    turned = f"translate(10 {_TOP + _HEIGHT // 2}) rotate(-90)"
    yield f'<text transform="{turned}" text-anchor="middle">{html.escape(up.name)}</text>'


def _curve(series: Series, x: Axis, y: Axis) -> str:
    points = _thinned(series.points)

    def path(values: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{_x(across, x)},{_y(up, y)}" for across, up in values)

    marks = [f'<polyline points="{path((p.x, p.mean) for p in points)}"/>']
    if any(p.low < p.high for p in points):
        edge = [(p.x, p.high) for p in points] + [(p.x, p.low) for p in reversed(points)]
        marks.append(f'<polygon points="{path(edge)}"/>')
    if len(points) <= (_MOST_DOTS if series.has_dots else 1):
        marks += [f'<circle cx="{_x(p.x, x)}" cy="{_y(p.mean, y)}" r="2.2"/>' for p in points]
    values = "|".join(
        scales.label(p.mean)
        + f" ({scales.label(p.low)} to {scales.label(p.high)})" * (p.low < p.high)
        + f" at {scales.label(p.x)}"
        for p in points
    )
    about = f'data-name="{html.escape(series.name)}" data-values="{values}"'
    return f'<g class="{series.style}" {about}>{"".join(marks)}</g>'


def _thinned(points: Sequence[Band]) -> list[Band]:
    """The ends, and the extremes of each stretch, so that no spike is lost."""
    size, kept = 1 + 2 * len(points) // _MOST_POINTS, {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        kept |= {min(stretch, key=lambda p: p.low), max(stretch, key=lambda p: p.high)}
    return sorted(kept)
