"""Runs a model on its mesh. Every host brings the same input, and gets the whole result."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from attn_jax.config import Config
from attn_jax.data import Tokenizer
from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.errors import UserError
from attn_jax.inference.batches import computed_ahead, per_example, without_nan
from attn_jax.inference.encoding import Framed, encode_texts, fill_tokens
from attn_jax.ops.fast.products import true_float32
from attn_jax.parallel.compiling import compiler_options
from attn_jax.parallel.mesh import whole_rows
from attn_jax.parallel.rules import batch_sharding, place


class Rehearsed(Exception):
    """A predictor that only rehearses has come to where it would compute."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A model with all that it needs to take text. A task is given one to evaluate and to predict."""

    model: Any
    tokenizer: Tokenizer
    config: Config
    mesh: Mesh
    shortlist: frozenset[int] | None = None
    """If given, the only tokens that a search may write."""
    cuts: bool = False
    """Whether a text that is over its limit may be cut. Else `check_lengths` refuses it."""
    told_to_cut: bool = False
    """Whether the call itself asked for that, and not only the model's training."""
    numbers: Sequence[int] = range(1, sys.maxsize)
    """Of the texts that it is given, such as their lines in a file: for messages, and for sampling."""
    rehearses: bool = False
    """Whether to raise `Rehearsed` in place of computing, when all checks of the input have passed."""

    def check_lengths(
        self, lengths: Iterable[int], limit: int | None = None, *, what: str = "Text"
    ) -> None:
        """Comes before every cut. `lengths` are in tokens, and `limit` is the model's unless given."""
        limit = limit or self.config.model.max_length
        for number, length in zip(self.numbers, lengths, strict=False):
            if length > limit and not self.cuts:
                raise UserError(
                    f"{what} {number} has {length:,} tokens, and this model's limit is {limit:,}. "
                    'Shorten it, or have it cut with too_long="cut" or --too-long cut.'
                )

    def call(self, function: Callable[..., Any], *batch: Any, **static: Any) -> Any:
        """`function(model, *batch, **static)`, compiled, from NumPy rows to NumPy rows.

        Each `function` and each shape is compiled once, so define it outside the method that calls.
        """
        count, results = len(jax.tree.leaves(batch)[0]), self._start(function, batch, static)
        return jax.tree.map(lambda array: array[:count], jax.device_get(results))

    @contextlib.contextmanager
    def on_its_mesh(self) -> Iterator[None]:
        """What all computing with the model is done under."""
        if self.rehearses:
            raise Rehearsed
        with jax.set_mesh(self.mesh), true_float32(self.config.model.dtype == "float32"):
            yield

    def _start(self, function: Callable[..., Any], batch: tuple, static: dict[str, Any]) -> Any:
        """Returns before the devices are done."""
        return run(
            self,
            _everywhere,
            put(batch, self.mesh),
            function=function,
            static=tuple(static.items()),
        )

    def per_text(
        self, texts: Sequence[Any], function: Callable[..., Any], **static: Any
    ) -> np.ndarray:
        """One result for each text, or pair of texts, which are packed into rows for the encoder.

        Args:
            function: `function(model, tokens, **static)` gives `[row, place, ...]`, with
                `places_in(row length)` places: one for each text that a row may hold.
        """
        framed = encode_texts(self.tokenizer, texts, self.config.model.max_length)
        self.check_lengths(text.full_length for text in framed)
        return self.per_framed(framed, function, **static)

    def per_framed(
        self, texts: Sequence[Framed], function: Callable[..., Any], **static: Any
    ) -> np.ndarray:
        """As `per_text`, for texts that are tokenised and framed already."""
        sequences, compute = self._computing(texts, function, static)
        return per_example([sequences], compute, self.mesh)

    def per_token(
        self, texts: Sequence[Framed], function: Callable[..., Any], **static: Any
    ) -> list[np.ndarray]:
        """As `per_framed`, where `function` gives `[row, token, ...]`: a `[token, ...]` for each text."""
        sequences, compute = self._computing(texts, function, static)
        results = dict[int, np.ndarray]()
        for rows, computed in computed_ahead([sequences], compute, self.mesh) if texts else ():
            segments = rows.fill(sequences)[1]
            ends = np.cumsum([len(texts[example].ids) for example in rows.examples])
            results.update(
                zip(
                    rows.examples.tolist(),
                    np.split(without_nan(computed[: len(segments)][segments != 0]), ends[:-1]),
                    strict=True,
                )
            )
        return [results[example] for example in range(len(texts))]

    def _computing(
        self, texts: Sequence[Framed], function: Callable[..., Any], static: dict[str, Any]
    ) -> tuple[Sequences, Callable[[Rows], Any]]:
        sequences = Sequences.of([text.ids for text in texts])
        starts = np.array([text.second_start for text in texts])
        return sequences, lambda rows: self._start(
            function, (fill_tokens(rows, sequences, starts),), static
        )


def put(batch: Any, mesh: Mesh) -> Any:
    """NumPy rows on the mesh, with as many rows of zeros as it needs to divide them."""

    def padded(array: np.ndarray) -> np.ndarray:
        more = whole_rows(len(array), mesh) - len(array)
        return np.pad(array, [(0, more)] + [(0, 0)] * (array.ndim - 1))

    return place(jax.tree.map(padded, batch), batch_sharding(mesh))


def run(
    predictor: Predictor,
    program: Callable[..., Any],
    state: Any,
    /,
    *more: Any,
    donate: bool = False,
    **static: Any,
) -> Any:
    """`program(model, state, *more, **static)`, compiled, for arrays that stay on the devices."""
    with predictor.on_its_mesh():
        function = compiled(program, predictor.mesh, donate, tuple(static.items()))
        return function(predictor.model, state, *more)


def on_every_device(arrays: Any) -> Any:
    """Under `jit`: results that every host can read."""
    return jax.lax.with_sharding_constraint(arrays, PartitionSpec())


def _everywhere(model: Any, batch: tuple, *, function: Callable[..., Any], static: tuple) -> Any:
    return on_every_device(function(model, *batch, **dict(static)))


@functools.lru_cache(maxsize=256)
def compiled(
    program: Callable[..., Any], mesh: Mesh, donate: bool, static: tuple
) -> Callable[..., Any]:
    return jax.jit(
        functools.partial(program, **dict(static)),
        donate_argnums=1 if donate else (),
        compiler_options=compiler_options(mesh),
    )
