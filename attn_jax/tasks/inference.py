"""Runs a model on its mesh. Every host brings the same input, and gets the whole result."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from attn_jax.config import Config
from attn_jax.data import Packing, Rows, Sequences, Tokenizer
from attn_jax.models import count_parameters
from attn_jax.models.left_kernels import with_left_kernels
from attn_jax.ops.products import true_float32
from attn_jax.parallel.compiling import compiler_options
from attn_jax.parallel.mesh import is_cpu, whole_rows
from attn_jax.parallel.rules import batch_sharding, place, replicated

_TOKENS_A_DEVICE = 2048
_LARGE = 10**7  # parameters


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A model with all that it needs to take text."""

    model: Any
    tokenizer: Tokenizer
    config: Config
    mesh: Mesh
    _shortlist: frozenset[int] | None = None
    """If given, the only tokens that a search may write."""

    @functools.cached_property
    def _model_for_steps(self) -> Any:
        """Laid out for decoding. That pays on a CPU, for weights that outgrow its cache."""
        whole = self.mesh.size == self.mesh.shape["data"]
        if not (whole and is_cpu(self.mesh) and count_parameters(self.model) >= _LARGE):
            return self.model
        return with_left_kernels(self.model, lambda rows: place(rows, replicated(self.mesh)))

    def call(self, function: Callable[..., Any], *batch: Any, **static: Any) -> Any:
        """`function(model, *batch, **static)`, compiled, from NumPy rows to NumPy rows."""
        count = len(jax.tree.leaves(batch)[0])
        results = self._run(
            _everywhere, self._put(batch), function=function, static=tuple(static.items())
        )
        return jax.tree.map(lambda array: array[:count], jax.device_get(results))

    def _put(self, batch: Any) -> Any:
        """NumPy rows on the mesh, with as many rows of zeros as it needs to divide them."""

        def padded(array: np.ndarray) -> np.ndarray:
            more = whole_rows(len(array), self.mesh) - len(array)
            return np.pad(array, [(0, more)] + [(0, 0)] * (array.ndim - 1))

        return place(jax.tree.map(padded, batch), batch_sharding(self.mesh))

    def _run(
        self, program: Callable[..., Any], state: Any, /, *, donate: bool = False, **static: Any
    ) -> Any:
        """`program(model, state, **static)`, compiled, for arrays that stay on the devices."""
        with jax.set_mesh(self.mesh), true_float32(self.config.model.dtype == "float32"):
            return _compiled(program, self.mesh, donate, tuple(static.items()))(self.model, state)

    def _per_example(
        self, sides: Sequence[Sequences], compute: Callable[[Rows], np.ndarray]
    ) -> np.ndarray:
        """Packs the examples, and unpacks `compute`'s `[row, place, ...]` into their order."""
        longest = max(int(side.lengths.max()) for side in sides)
        length = max(64 if len(sides[0]) > 4 else 16, bucket(longest))
        packing = Packing([side.lengths for side in sides], length, most=places_in(length))
        results = None
        for rows in self._batches(packing):
            computed = compute(rows)[rows.rows, rows.places]
            if results is None:
                results = np.zeros((len(sides[0]), *computed.shape[1:]), computed.dtype)
            results[rows.examples] = computed
        assert results is not None
        return results

    def _batches(self, packing: Packing, *, tokens: int = _TOKENS_A_DEVICE) -> Iterator[Rows]:
        """One epoch, in batches of one shape."""
        most = max(1, tokens // packing.row_length) * whole_rows(1, self.mesh)
        count = min(most, bucket(len(packing)))
        for start in range(0, len(packing), count):
            yield packing.rows(np.arange(start, min(start + count, len(packing))))._replace(
                height=count
            )


def warn_of_cut(line: int, tokens: int, limit: int) -> None:
    warnings.warn(
        f"line {line} has {tokens:,} tokens, and this model's limit is {limit:,}: the rest is "
        "left out. Split the line, or translate with --split-sentences.",
        stacklevel=4,
    )


def bucket(size: int) -> int:
    """The next power of two, so that few shapes are compiled."""
    return 1 << max(0, size - 1).bit_length()


def places_in(row_length: int) -> int:
    """The most examples that a row may hold, where each needs a result of its own."""
    return max(1, row_length // 4)


def on_every_device(arrays: Any) -> Any:
    """Under `jit`: results that every host can read."""
    return jax.lax.with_sharding_constraint(arrays, PartitionSpec())


def _everywhere(model: Any, batch: tuple, *, function: Callable[..., Any], static: tuple) -> Any:
    return on_every_device(function(model, *batch, **dict(static)))


@functools.lru_cache(maxsize=256)
def _compiled(
    program: Callable[..., Any], mesh: Mesh, donate: bool, static: tuple
) -> Callable[..., Any]:
    return jax.jit(
        functools.partial(program, **dict(static)),
        donate_argnums=1 if donate else (),
        compiler_options=compiler_options(mesh),
    )
