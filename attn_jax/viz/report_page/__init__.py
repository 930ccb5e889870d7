"""A report as one HTML file: its verdicts, its table, and its charts."""

import html
import math
import re
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import TYPE_CHECKING

from attn_jax.viz.report_page import charts, differences, learning
from attn_jax.viz.rows import Row, one_line, title_of

if TYPE_CHECKING:
    from attn_jax.viz.report import Report


def render(report: "Report") -> str:
    verdicts = differences.plot(report.rows, report.measure)
    if verdicts:
        verdicts = f"<h2>Verdicts against {html.escape(one_line(report.baseline))}</h2>{verdicts}"
    return page(
        "Report",
        verdicts + grid(report),
        f"<h2>Scores and costs</h2>{table(report)}",
        f"<h2>Learning curves</h2>{curves(report)}",
    )


def page(title: str, *sections: str) -> str:
    style, script = (
        (resources.files(__name__) / name).read_text("utf-8")
        for name in ("report.css", "report.js")
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{html.escape(title)}</title>'
        f"<style>{style}</style><h1>{html.escape(title)}</h1>{''.join(sections)}"
        f'<div id="pointed" role="status" hidden></div><script>{script}</script></html>\n'
    )


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)


def table(report: "Report") -> str:
    # A wide table scrolls, and its headings may break after a task's name.
    head, body, rest = report.table("html").partition("<tbody>")
    cells = re.sub("(?<!<)/", "/<wbr>", head) + body + rest
    region = f'<div class="table" role="region" aria-label="Scores" tabindex="0">{cells}</div>'
    return region + paragraphs(report.notes())


def curves(report: "Report", name: str = "axis") -> str:
    return learning.section(report.rows, chosen=report.budget_unit, name=name)


def grid(report: "Report") -> str:
    """The measure against each key of the grid that is a number, and against the state if that varies."""
    figures = []
    for key in dict.fromkeys(key for row in report.rows for key in row.point):
        rows = [row for row in report.rows if type(row.point.get(key)) in (int, float)]
        figures.append(_along(rows, key, report.measure, key, lambda row, key=key: row.point[key]))  # type: ignore[misc]
        if key.startswith("model.") and len({row.state_bytes for row in rows}) > 1:
            sized = [row for row in rows if row.state_bytes]
            name = "bytes of decoding state"
            figures.append(
                _along(sized, key, report.measure, name, lambda row: row.state_bytes or 0)
            )
    return f'<div class="curves">{"".join(figures)}</div>' * any(figures)


def _along(
    rows: Sequence[Row], key: str, measure: str, x_name: str, x: Callable[[Row], float]
) -> str:
    """A curve for each variant, and each value of the grid's other keys."""
    lines = dict[str, list[charts.Band]]()
    for row in rows:
        others = (f"{k.rpartition('.')[2]}={value}" for k, value in row.point.items() if k != key)
        name = one_line(", ".join(filter(None, (row.group, *others)))) or title_of(measure)
        if values := list(filter(math.isfinite, row.values.get(measure, ()))):
            lines.setdefault(name, []).append(charts.Band.of(x(row), values))
    series = [charts.Series(name, sorted(points)) for name, points in lines.items()]
    return charts.figure(series, x_name, title_of(measure))
