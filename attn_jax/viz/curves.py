"""Learning curves."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from attn_jax.errors import UserError, suggestion
from attn_jax.metrics_file import Line, read_metrics
from attn_jax.storage import as_path
from attn_jax.viz import canvas
from attn_jax.viz.canvas import Axes, Figure


def plot_curves(
    runs: Any, metric: str = "loss", *, x: str = "step", ax: Axes | None = None
) -> Figure:
    """One number of `metrics.jsonl` over the `step`, `seconds` or `target_tokens`.

    `runs` is a run, a list of them, or a dictionary from names to them. A run is its folder, what
    `train` returned, or its list of lines. Its `val_` number of the same name is drawn dashed,
    for each task if it has several.
    """
    ax, named = canvas.axes(ax, 6.4, 3.6), _named(runs)
    for name, run in named.items():
        lines: Sequence[Line] = run if isinstance(run, list) else read_metrics(as_path(run))
        known = {key for line in lines for key in line}
        for key in {metric, x} - known:
            raise UserError(
                f"{name} has no {key}. {suggestion(key, known) if known else 'It has no log.'}"
            )
        colour, series = None, [(metric, "-", name)]
        for key in sorted(key for key in known if key.rpartition("/")[2] == f"val_{metric}"):
            parts = name, key.rpartition("/")[0], "validation"
            series.append((key, "--", ", ".join(filter(None, parts))))
        for key, style, label in series:
            if points := [(line[x], line[key]) for line in lines if key in line]:
                marker = "o" if len(points) < 10 or style == "--" else None
                (curve,) = ax.plot(
                    *zip(*points, strict=True),
                    style,
                    color=None if "/" in key else colour,
                    marker=marker,
                    ms=4,
                    label=label,
                )
                colour = curve.get_color()
    ax.set(xlabel=x.replace("_", " "), ylabel=metric.replace("_", " "))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    for text in ax.legend(frameon=False).get_texts():
        text.set(**canvas.literal([text.get_text()]))
    return ax.figure


def _named(runs: Any) -> Mapping[str, Any]:
    if isinstance(runs, Mapping):
        return runs
    alone = isinstance(runs, str | os.PathLike) or isinstance(next(iter(runs), None), Mapping)
    runs = [runs] if alone else list(runs)
    names = ["run" if isinstance(run, list) else as_path(run).name for run in runs]
    unique = len(set(names)) == len(names)
    return {
        name if unique else f"{name} {n}": run
        for n, (name, run) in enumerate(zip(names, runs, strict=True), 1)
    }
