"""Plots of weights, masks and positions. Each takes an `ax` to draw on, and returns the figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attn_jax.ops import Mask
from attn_jax.viz import canvas, words
from attn_jax.viz.canvas import Axes, Figure

Labels = Sequence[str] | None
_COLOURS = "Blues"


def plot_head(
    weights: ArrayLike,
    queries: Labels = None,
    keys: Labels = None,
    *,
    title: str | None = None,
    quantity: str = "weight",
    second_text: tuple[int, int] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """One head's `[query, key]` weights. The keys of a square array are by default its queries.

    Lines mark the query and the key at which a pair's `second_text` starts.
    """
    array = _array(weights, "query key")
    ax = canvas.axes(ax, _inches(array.shape[1]) + 2.2, _inches(array.shape[0]) + 1.5)
    image = ax.imshow(array, **_scale(array), interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, shrink=0.7, aspect=30, label=quantity)
    _mark_border(ax, second_text)
    return _finish(ax, array.shape, queries, keys, title)


def plot_heads(
    weights: ArrayLike,
    queries: Labels = None,
    keys: Labels = None,
    *,
    layers: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    dependence: Sequence[int] = (),
    second_text: tuple[int, int] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """A grid of `[layer, head, query, key]` weights, or of some `layers` and `heads`.

    Each head is scaled to its own largest weight. Tokens are shown where there is room. The layers in
    `dependence` are labelled as showing that, and not weights.
    """
    array = np.asarray(weights)
    array = _array(array[None] if array.ndim == 3 else array, "layer head query key")
    layers, heads = (
        range(n) if chosen is None else chosen
        for chosen, n in zip((layers, heads), array.shape, strict=False)
    )
    width = min(_inches(array.shape[3], cell=0.17), 13 / len(heads))
    height = width * min(3, max(1 / 3, array.shape[2] / array.shape[3]))
    if ax is None:
        figure = canvas.new_figure(width * len(heads) + 1.3, height * len(layers) + 1.3)
        grid = figure.add_gridspec(len(layers), len(heads))
    else:
        figure, grid = ax.figure, ax.get_subplotspec().subgridspec(len(layers), len(heads))
        width, height = np.array(_size(ax)) / (len(heads), len(layers))
        ax.remove()
    roomy = min(width / array.shape[3], height / array.shape[2]) > 0.075
    rows, columns = _labels(array.shape[2:], queries, keys)
    for row, column in np.ndindex(len(layers), len(heads)):
        cell = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
        cell.imshow(head := array[layers[row], heads[column]], **_scale(head), aspect="auto")
        cell.spines[:].set_color("0.8")
        _mark_border(cell, second_text)
        if row == 0:
            cell.set_title(f"head {heads[column]}", fontsize=9)
        if column == len(heads) - 1:
            cell.set_ylabel(
                f"layer {layers[row]}" + "\n(dependence)" * (layers[row] in dependence), fontsize=9
            )
            cell.yaxis.set_label_position("right")
        if roomy and rows and column == 0:
            canvas.label_ticks(cell.yaxis, rows, 0.9 * height)
        if roomy and columns and row == len(layers) - 1:
            canvas.label_ticks(cell.xaxis, columns, 0.9 * width, rotation=_rotation(columns))
    return figure


def plot_query(
    weights: ArrayLike,
    keys: Labels = None,
    *,
    title: str | None = None,
    quantity: str = "weight",
    ax: Axes | None = None,
) -> Figure:
    """One query's `[key]` weights, as bars."""
    array = _array(weights, "key")
    ax = canvas.axes(ax, _inches(len(array), cell=0.4) + 1.5, 2.8)
    ax.bar(range(len(array)), array)
    ax.set(ylabel=quantity, xlim=(-0.7, len(array) - 0.3))
    ax.spines[["top", "right"]].set_visible(False)
    if labels := _labels((0, len(array)), None, keys)[1]:
        canvas.label_ticks(ax.xaxis, labels, _size(ax)[0], rotation=_rotation(labels))
    return _titled(ax, title)


def plot_mask(
    mask: Mask | ArrayLike,
    queries: Labels | int = None,
    keys: Labels | int = None,
    *,
    title: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Dark where a query may attend. Give tokens or lengths. Of a batch, the first is drawn."""
    sides = [
        side if side is None or isinstance(side, int) else list(side) for side in (queries, keys)
    ]
    if isinstance(mask, Mask):
        mask = mask.dense(*(len(side) if isinstance(side, list) else side for side in sides))
    array = np.asarray(mask, bool)
    array = _array(array.reshape(-1, *array.shape[-2:])[0], "query key")
    ax = canvas.axes(ax, _inches(array.shape[1]) + 1.2, _inches(array.shape[0]) + 1.3)
    ax.imshow(array, cmap=_COLOURS, vmin=-0.1, vmax=1.3, interpolation="nearest")
    if max(array.shape) <= 40:
        ax.hlines(np.arange(1, array.shape[0]) - 0.5, -0.5, array.shape[1] - 0.5, "white")
        ax.vlines(np.arange(1, array.shape[1]) - 0.5, -0.5, array.shape[0] - 0.5, "white")
    rows, columns = (side if isinstance(side, list) else None for side in sides)
    return _finish(ax, array.shape, rows, columns, title)


def plot_positions(table: ArrayLike, *, title: str | None = None, ax: Axes | None = None) -> Figure:
    """A `[position, channel]` table."""
    array, ax = _array(table, "position channel"), canvas.axes(ax, 7, 3.6)
    limit = abs(array).max()
    image = ax.imshow(
        array, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest"
    )
    ax.figure.colorbar(image, ax=ax, aspect=30)
    ax.set(xlabel="channel", ylabel="position")
    return _titled(ax, title)


def _mark_border(ax: Axes, starts: tuple[int, int] | None) -> None:
    for line, start in zip((ax.axhline, ax.axvline), starts or (), strict=False):
        line(start - 0.5, color="darkorange", linewidth=0.8)


def _scale(weights: np.ndarray) -> dict[str, Any]:
    """Negative weights, as differential attention has, are red."""
    if (weights < -1e-6).any():
        return {"cmap": "RdBu", "vmin": -abs(weights).max(), "vmax": abs(weights).max()}
    return {"cmap": _COLOURS, "vmin": 0}


def _array(values: ArrayLike, axes: str) -> np.ndarray:
    array = np.asarray(values, np.float32)
    if array.ndim != len(axes.split()) or not array.size:
        raise ValueError(f"This plot takes an array [{axes}], not one of shape {array.shape}.")
    return array


def _labels(shape: Sequence[int], queries: Labels, keys: Labels) -> list[list[str]]:
    sides = queries, queries if keys is None and shape[0] == shape[1] else keys
    for side, size in zip(sides, shape, strict=True):
        if side is not None and len(side) != size:
            raise ValueError(f"There are {len(side)} tokens for an axis of length {size}.")
    return [[] if side is None else words.read(side).labels for side in sides]


def _finish(
    ax: Axes, shape: Sequence[int], queries: Labels, keys: Labels, title: str | None
) -> Figure:
    rows, columns = _labels(shape, queries, keys)
    cell = min(np.array(_size(ax)) / shape[::-1])
    ax.locator_params(integer=True)
    if rows:
        canvas.label_ticks(ax.yaxis, rows, cell * len(rows))
    if columns:
        canvas.label_ticks(ax.xaxis, columns, cell * len(columns), rotation=_rotation(columns))
    ax.set(xlabel="key", ylabel="query")
    return _titled(ax, title)


def _titled(ax: Axes, title: str | None) -> Figure:
    if title:
        ax.set_title(title, fontsize=11, **canvas.literal([title]))
    return ax.figure


def _rotation(labels: Sequence[str]) -> int:
    return 0 if max(map(len, labels)) <= 1 else 90


def _inches(tokens: int, *, cell: float = 0.26) -> float:
    return min(13, max(1.8, cell * tokens))


def _size(ax: Axes) -> tuple[float, float]:
    return tuple(ax.get_position(original=True).size * ax.figure.get_size_inches())
