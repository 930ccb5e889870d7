"""Which labels a classifier takes for which."""

import numpy as np

from attn_jax.storage import PathLike
from attn_jax.viz import canvas, report_page

_MOST = 20  # labels that are shown: those with the most mistakes


class Confusion(dict[str, dict[str, int]]):
    """For each true label, how often each label was given. It prints as a table, and draws itself."""

    def __str__(self) -> str:
        return self._table("simple")

    def plot(self, ax: canvas.Axes | None = None) -> canvas.Figure:
        """Each cell has its count, and as its colour its share of its row, so that a rare label shows."""
        labels, counts = self._shown()
        shares = counts / np.maximum([[sum(self.get(name, {}).values())] for name in labels], 1)
        side = max(2.4, 0.55 * len(labels))
        ax = canvas.axes(ax, side + 2.6, side + 1.4)
        image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        ax.figure.colorbar(image, ax=ax, aspect=30, label="share of the true label")
        ax.set(xlabel="given", ylabel="true")
        canvas.label_ticks(ax.xaxis, labels, side, rotation=90 * (len(labels) > 3))
        canvas.label_ticks(ax.yaxis, labels, side)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            ax.text(column, row, f"{count:,}", ha="center", va="center", fontsize=9, color=colour)
        return ax.figure

    def save(self, path: PathLike) -> None:
        """That picture as .png, .svg or .pdf, with the `viz` extra; or the table as .html."""
        canvas.save(
            path, lambda: report_page.page("Confusion matrix", self._table("html")), self.plot
        )

    def _shown(self) -> tuple[list[str], np.ndarray]:
        every = dict.fromkeys([*self, *(given for row in self.values() for given in row)], 0)
        for true, row in self.items():
            for given in row.keys() - {true}:
                every[true], every[given] = every[true] + row[given], every[given] + row[given]
        worst = set(sorted(every, key=lambda label: -every[label])[:_MOST])
        labels = [label for label in every if label in worst]
        return labels, np.array([[self.get(a, {}).get(b, 0) for b in labels] for a in labels])

    def _table(self, format: str) -> str:
        from tabulate import tabulate

        labels, counts = self._shown()
        names = list(map(canvas.one_line, labels))
        rows = [[name, *map(str, row)] for name, row in zip(names, counts, strict=True)]
        align = ("left", *["right"] * len(names))
        return tabulate(
            rows, ["true \\ given", *names], format, disable_numparse=True, colalign=align
        )
