"""The plan of the GPU kernel, and its arrays: padded to whole blocks, and otherwise as they came."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from attn_jax.ops.backends.pallas.recipe import Operand, Recipe
from attn_jax.ops.backends.pallas.shapes import Kind, Sizes, round_up

BLOCK = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """All that is fixed when the kernel is compiled. Layers that do the same have equal plans."""

    recipe: Recipe
    sizes: Sizes
    occupied: Bool[np.ndarray, "query_blocks key_blocks"]
    """Those that any row may need."""
    dropout_rate: float
    capability: int
    interpret: bool

    @functools.cached_property
    def _facts(self) -> tuple[Any, ...]:
        programs = self.recipe.forward.spelled(), self.recipe.backward.spelled()
        kinds = tuple(operand.kind for operand in self.recipe.operands)
        how = self.dropout_rate, self.capability, self.interpret
        return (*programs, kinds, self.sizes, self.occupied.tobytes(), *how)

    def __hash__(self) -> int:
        return hash(self._facts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._facts == other._facts


def padded(x: Float[Array, "rows length heads width"], width: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % BLOCK), (0, 0), (0, width - x.shape[3])])


def laid_out(values: Array, operand: Operand, sizes: Sizes) -> Array:
    """From `values_of`, to `[#rows, #heads]` and then nothing, a query, a key, both, or a diagonal's tile."""
    keeps = operand.kind is Kind.PAIRS and values.dtype == jnp.bfloat16
    values = values if keeps else values.astype(jnp.float32 if operand.is_float else jnp.int32)
    queries, keys = round_up(sizes.queries, BLOCK), round_up(sizes.keys, BLOCK)
    if operand.kind is Kind.DISTANCES:
        ends = keys - sizes.keys, queries - sizes.queries + 1
        return _diagonal_tiles(jnp.pad(values[..., 0], [(0, 0), (0, 0), ends]))
    if operand.kind is Kind.PAIRS:
        return jnp.pad(
            values, [(0, 0), (0, 0), (0, queries - sizes.queries), (0, keys - sizes.keys)]
        )
    line = values.reshape(*values.shape[:2], -1)
    return (
        line[..., 0]
        if line.shape[2] == 1
        else jnp.pad(line, [(0, 0), (0, 0), (0, -line.shape[2] % BLOCK)])
    )


def _diagonal_tiles(
    line: Float[Array, "*leading distance"],
) -> Float[Array, "*leading tile query key"]:
    """Tile t has `line[64 t + 63 + query - key]`. Neither it nor its gradient needs a gather.

    >>> _diagonal_tiles(jnp.arange(192.0))[:, 0, :2].tolist()
    [[63.0, 62.0], [127.0, 126.0]]
    """
    blocks = line.reshape(*line.shape[:-1], -1, BLOCK)
    strips = jnp.concatenate([blocks[..., :-1, :], blocks[..., 1:, :]], axis=-1)
    # Copies of a strip, end to end, are read in rows of one more: each row starts one further on.
    copies = jnp.tile(strips, BLOCK + 1)[..., : BLOCK * (2 * BLOCK + 1)]
    return copies.reshape(*strips.shape[:-1], BLOCK, -1)[..., BLOCK - 1 :: -1]
