"""An array that knows what its axes are, and so can draw itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attn_jax.errors import UserError
from attn_jax.viz import canvas, words
from attn_jax.viz.canvas import Axes, Figure

_MOST_WRITTEN = 24  # positions, past which a cell has no room for its token


class NamedArray(np.ndarray):
    """A NumPy array with named `axes`. It shows as a picture in a notebook.

    Whatever is computed or sliced from it is a plain array.

    Attributes:
        axes: Such as `("layer", "head")`.
        title: What its numbers are.
        labels: For the axes whose places have names, such as the tokens of `position`.
        rest: For shares of a whole: what else adds to it, by name.
    """

    axes: tuple[str, ...] = ()
    title = ""
    labels: Mapping[str, Sequence[str]] = {}
    rest: Mapping[str, float] = {}

    def __new__(cls, values: ArrayLike, *axes: str, title: str, **more: Any) -> "NamedArray":
        made = np.asarray(values, np.float32).view(cls)
        vars(made).update(axes=axes, title=title, **more)
        return made

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __repr__(self) -> str:
        return f"{self.title} [{', '.join(self.axes)}]\n" * bool(self.axes) + repr(np.asarray(self))

    def top(self, count: int = 5) -> list[tuple[int, ...]]:
        """The places of the largest numbers, the largest first.

        >>> NamedArray([[0, 3], [2, 1]], "layer", "head", title="score").top(2)
        [(0, 1), (1, 0)]
        """
        order = np.argsort(-np.asarray(self), axis=None, kind="stable")[:count]
        return [tuple(map(int, np.unravel_index(place, self.shape))) for place in order]

    def plot(self, *, baseline: float | None = None, ax: Axes | None = None) -> Figure:
        """A heat map. Of logits, each cell has the likeliest token, and its probability as its colour.

        Args:
            baseline: The number that is white, with those below it red. By default that is the
                `rest["unpatched"]` of a patching, or 0.
        """
        if len(self.axes) not in (2, 3):
            raise UserError("Only an array as a method returned it can draw itself.")
        values, (rows, columns, *_), title = np.asarray(self), self.axes, self.title
        best = values.argmax(axis=-1)
        if values.ndim == 3:
            values = 1 / np.exp(values - values.max(axis=-1, keepdims=True)).sum(axis=-1)
            title = "probability of the likeliest token"
        is_written = self.ndim == 3 and values.shape[1] <= _MOST_WRITTEN
        width = min(15, values.shape[1] * (0.75 if is_written else 0.36))
        ax = canvas.axes(ax, max(2, width) + 2, min(10, max(1.2, 0.32 * len(values))) + 1.4)
        centre = self.rest.get("unpatched", 0.0) if baseline is None else baseline
        reach = float(np.nanmax(abs(values - centre), initial=1e-9))
        scale: dict[str, Any] = {"cmap": "RdBu", "vmin": centre - reach, "vmax": centre + reach}
        if centre == 0 and not (values < 0).any():
            scale = {"cmap": "Blues", "vmin": 0}
        image = ax.imshow(values, **scale, aspect="auto", interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, aspect=30, label=title)
        ax.set(xlabel=columns, ylabel=rows)
        canvas.label_ticks(ax.yaxis, list(map(str, range(len(values)))), 0.3 * len(values))
        names = self.labels.get(columns)
        names = words.read(names).labels if names else list(map(str, range(values.shape[1])))
        canvas.label_ticks(ax.xaxis, names, width, rotation=90 * (columns in self.labels))
        for place in np.ndindex(values.shape) if is_written else ():
            text = words.read([self.labels[self.axes[2]][best[place]]]).labels[0]
            text = canvas.one_line(text)[:10]
            colour = "white" if values[place] > 0.6 * values.max() else "black"
            style = {"ha": "center", "va": "center", "fontsize": 8, "color": colour}
            ax.text(*place[::-1], text, **style, **canvas.literal([text]))
        return ax.figure

    def _repr_png_(self) -> bytes | None:
        try:
            return bytes(self.plot()._repr_png_())
        except UserError:  # a view of it, or no Matplotlib: the notebook shows the numbers
            return None
