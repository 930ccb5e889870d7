"""Attention weights with their tokens, and what can be read from them."""

import dataclasses
import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from attn_jax.errors import UserError, suggestion
from attn_jax.storage import PathLike
from attn_jax.viz import canvas, heat_maps, page, words
from attn_jax.viz.canvas import Axes, Figure


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionMap:
    """One kind of attention on one text. A decoder's query is named by the token that it predicts."""

    weights: Float[np.ndarray, "layer head query key"]
    queries: Sequence[str]
    keys: Sequence[str]
    dependence: Sequence[int] = ()
    """Layers without weights. Each query's row is how much its output depends on each input."""
    second_text: tuple[int, int] | None = None
    """Of a pair: the first query, and the first key, that belong to the second text."""
    scores: Mapping[str, Float[np.ndarray, "layer head"]] = dataclasses.field(default_factory=dict)
    """What the page can sort the heads by, beside their entropy and distance."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", np.asarray(self.weights, np.float32))
        if self.weights.shape[2:] != (len(self.queries), len(self.keys)):
            raise ValueError(
                f"Weights [layer, head, query, key] of shape {self.weights.shape} do not fit "
                f"{len(self.queries)} queries and {len(self.keys)} keys."
            )

    def __repr__(self) -> str:
        return "AttentionMap({} layers, {} heads, {} queries, {} keys)".format(*self.weights.shape)

    def merge_words(self) -> "AttentionMap":
        """Weights to a word's subwords are summed, and from them averaged, so rows still sum to 1."""
        queries, keys = words.read(self.queries), words.read(self.keys)
        rows, columns = (np.eye(len(side.words))[side.word_of] for side in (queries, keys))
        second = self.second_text
        return dataclasses.replace(
            self,
            weights=(rows / rows.sum(axis=0)).T @ self.weights @ columns,
            queries=queries.words,
            keys=keys.words,
            second_text=second
            and (queries.word_of[second[0]], [*keys.word_of, len(keys.words)][second[1]]),
        )

    def entropy(self) -> Float[np.ndarray, "layer head"]:
        """In nats, averaged over the queries: 0 for a head that looks at one key at a time."""
        return (
            -(self.weights * np.log(np.where(self.weights > 0, self.weights, 1))).sum(-1).mean(-1)
        )

    def mean_distance(self) -> Float[np.ndarray, "layer head"]:
        """How many places away a head looks, on average."""
        queries, keys = np.indices(self.weights.shape[2:])
        return (self.weights * abs(queries - keys)).sum(-1).mean(-1)

    def plot(
        self, *, layer: int | None = None, head: int | None = None, ax: Axes | None = None
    ) -> Figure:
        """One head as a heat map; with the layer or the head left out, a grid of all of them."""
        layers, heads = _chosen(self.weights, layer, head)
        if layer is None or head is None:
            return heat_maps.plot_heads(
                *(self.weights, self.queries, self.keys),
                layers=layers,
                heads=heads,
                dependence=self.dependence,
                second_text=self.second_text,
                ax=ax,
            )
        return heat_maps.plot_head(
            *(self.weights[layer, head], self.queries, self.keys),
            title=f"layer {layers[0]}, head {heads[0]}",
            quantity=self._quantity(layers[0]),
            second_text=self.second_text,
            ax=ax,
        )

    def plot_query(self, query: int, *, layer: int, head: int, ax: Axes | None = None) -> Figure:
        """One query's weights as bars."""
        layers, heads = _chosen(self.weights, layer, head)
        title = f"{words.read(self.queries).labels[query]}: layer {layers[0]}, head {heads[0]}"
        found, quantity = self.weights[layer, head, query], self._quantity(layers[0])
        return heat_maps.plot_query(found, self.keys, title=title, quantity=quantity, ax=ax)

    def _quantity(self, layer: int) -> str:
        return "dependence on the input" if layer in self.dependence else "weight"


def _chosen(weights: np.ndarray, layer: int | None, head: int | None) -> list[Sequence[int]]:
    chosen: list[Sequence[int]] = []
    for name, index, count in zip(("layer", "head"), (layer, head), weights.shape, strict=False):
        if index is not None and not -count <= index < count:
            raise UserError(f"There is no {name} {index}: they go from 0 to {count - 1}.")
        chosen.append(range(count) if index is None else [index % count])
    return chosen


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """A model's attention on one text. In a notebook it shows as an interactive page."""

    encoder: AttentionMap | None = None
    decoder: AttentionMap | None = None
    cross: AttentionMap | None = None
    output: str | None = None
    """The translation that the decoder's weights are of."""
    text: str | tuple[str, str] | None = None
    """The input, or a pair of them."""
    model_name: str | None = None
    """For the page's heading."""
    segments: tuple[str, str] = ("first text", "second text")
    """What the page calls the two texts of a pair."""

    def merge_words(self) -> "Attention":
        """The same maps between whole words, and not subwords."""
        merged: dict[str, Any] = {kind: each.merge_words() for kind, each in self._maps().items()}
        return dataclasses.replace(self, **merged)

    def alignment(
        self, *, layer: int | None = None, head: int | None = None
    ) -> list[tuple[str, str]]:
        """Each output word, with the source word that it attends to most.

        By default that is over all heads of the last layer but one. A weight counts by its share of
        all that its source word gets, since idle heads rest on a few. Special tokens are left out.
        """
        merged = self._map("cross").merge_words()
        layers, heads = _chosen(
            merged.weights, max(0, len(merged.weights) - 2) if layer is None else layer, head
        )
        weights = merged.weights[layers[0], list(heads)].mean(axis=0)
        weights = weights**2 / np.maximum(weights.sum(axis=0), 1e-9)
        best = np.where([words.is_special(key) for key in merged.keys], -1, weights).argmax(axis=1)
        pairs = zip(merged.queries, best, strict=True)
        return [(word, merged.keys[key]) for word, key in pairs if not words.is_special(word)]

    def plot(
        self,
        kind: str | None = None,
        *,
        layer: int | None = None,
        head: int | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """`AttentionMap.plot` of one kind: by default "cross", or else "encoder"."""
        return self._map(kind).plot(layer=layer, head=head, ax=ax)

    def to_html(
        self, *, kind: str | None = None, layer: int | None = None, head: int | None = None
    ) -> str:
        """The interactive page: one file that makes no network request.

        It holds every head, and opens on this kind, layer and head.
        """
        maps, (layers, heads) = self._maps(), _chosen(self._map(kind).weights, layer, head)
        return page.render(
            maps,
            start={
                "kind": kind or next(iter(maps)),
                "layer": int(layers[0]),
                "head": None if head is None else int(heads[0]),
            },
            model=self.model_name,
            texts=self._texts(),
            segments=self.segments,
        )

    def save(
        self,
        path: PathLike,
        *,
        kind: str | None = None,
        layer: int | None = None,
        head: int | None = None,
    ) -> None:
        """The page as .html, or the plot as .png, .svg or .pdf."""
        place: dict[str, Any] = {"kind": kind, "layer": layer, "head": head}
        canvas.save(path, lambda: self.to_html(**place), lambda: self.plot(**place))

    def _repr_html_(self) -> str:
        tokens = max(max(each.weights.shape[2:]) for each in self._maps().values())
        style = f"width:100%;height:{min(800, max(480, 320 + 22 * tokens))}px;border:0"
        frame = f'title="Attention" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'

    def _texts(self) -> list[tuple[str, str]]:
        first, second = self.text if isinstance(self.text, tuple) else (self.text, None)
        texts = {"Input": first, "Paired with": second, "Output": self.output}
        return [(heading, text) for heading, text in texts.items() if text]

    def _maps(self) -> dict[str, AttentionMap]:
        maps = {"cross": self.cross, "encoder": self.encoder, "decoder": self.decoder}
        return {kind: each for kind, each in maps.items() if each is not None}

    def _map(self, kind: str | None) -> AttentionMap:
        maps = self._maps()
        if (kind := kind or next(iter(maps), "")) not in maps:
            raise UserError(f"There is no {kind} attention here. {suggestion(kind, maps)}")
        return maps[kind]
