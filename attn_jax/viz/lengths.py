"""A causal model's loss on one text at several lengths of context, and at each position."""

import dataclasses
import itertools
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from tabulate import tabulate

from attn_jax.storage import PathLike
from attn_jax.viz import canvas, report_page
from attn_jax.viz.report_page import charts

_BAR = 40  # characters
_STRETCHES_A_DOUBLING = 4


@dataclasses.dataclass(frozen=True)
class LengthScores:
    """What `evaluate_lengths` returns. It prints as a table."""

    loss: Mapping[int, float]
    """For each length, over the same tokens."""
    tokens: int
    by_position: Float[np.ndarray, " longest"] = dataclasses.field(repr=False)
    """The mean loss of each position's prediction, at the longest length."""
    trained_length: int

    @property
    def perplexity(self) -> dict[int, float]:
        return {length: math.exp(min(loss, 80)) for length, loss in self.loss.items()}

    def __str__(self) -> str:
        rows = [(n, f"{loss:.4f}", f"{self.perplexity[n]:.2f}") for n, loss in self.loss.items()]
        table = tabulate(
            rows, ("length", "loss", "perplexity"), disable_numparse=True, colalign=("right",) * 3
        )
        return (
            f"{table}\n\nThe same {self.tokens:,} tokens at each length. "
            f"The model was trained at {self.trained_length:,}."
        )

    def stretches(self, per_doubling: int = _STRETCHES_A_DOUBLING) -> list[tuple[int, int, float]]:
        """The first and last position of each, from 1, and its mean loss. Later ones are longer."""
        length = len(self.by_position)
        powers = np.arange(math.ceil(per_doubling * math.log2(length))) / per_doubling
        edges = np.unique([0, *np.round(2**powers).astype(int), length]).tolist()
        return [
            (a + 1, b, float(self.by_position[a:b].mean())) for a, b in itertools.pairwise(edges)
        ]

    def bars(self) -> str:
        """The loss against the position, drawn in text."""
        found = self.stretches(1)
        most = max(loss for *_, loss in found) or 1
        rows = [
            (f"{a}-{b}" if a < b else str(a), f"{loss:.4f}", "#" * round(_BAR * loss / most))
            for a, b, loss in found
        ]
        align = ("right", "right", "left")
        return tabulate(rows, ("positions", "loss", ""), disable_numparse=True, colalign=align)

    def plot(self, ax: canvas.Axes | None = None) -> canvas.Figure:
        """The loss against the position."""
        ax = canvas.axes(ax, 6.4, 3.6)
        ax.plot(*zip(*((last, loss) for _, last, loss in self.stretches()), strict=True), ".-")
        if self.trained_length < len(self.by_position):
            ax.axvline(self.trained_length, color="grey", linestyle="--", label="trained length")
            ax.legend(frameon=False)
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.set(xlabel="position", ylabel="loss")
        ax.spines[["top", "right"]].set_visible(False)
        return ax.figure

    def save(self, path: PathLike) -> None:
        """That picture, as .html, or with the `viz` extra as .png, .svg or .pdf."""
        canvas.save(path, self._page, self.plot)

    def _page(self) -> str:
        points = [charts.Band.of(last, [loss]) for _, last, loss in self.stretches()]
        figure = charts.figure([charts.Series("loss", points)], "position", "loss")
        note = report_page.paragraphs(str(self).splitlines()[-1:])
        return report_page.page("Loss by position", note, figure)
