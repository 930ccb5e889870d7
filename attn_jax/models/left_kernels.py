"""A decoder for a CPU's small steps: x W computed as (Wᵀ xᵀ)ᵀ, with Wᵀ stored.

XLA repacks the right factor of every product. With a few rows of x, repacking W takes longer than
the product itself, and with W on the left only x is repacked.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from attn_jax.models.layers import Linear
from attn_jax.ops.products import left_product

_ONCE_A_SOURCE = ("cross_attention.key", "cross_attention.value")


class LeftLinear(nnx.Module):
    def __init__(self, rows: Float[Array, "outputs inputs"], bias: nnx.Param | None) -> None:
        self.rows, self.bias = nnx.Param(rows), bias

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = left_product(self.rows[...].astype(x.dtype), x).astype(x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


def with_left_kernels(model: Any, put: Callable[[np.ndarray], Array]) -> Any:
    """A copy that shares all weights but the kernels of a decoding step, which `put` places."""

    def convert(path: tuple, layer: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not isinstance(layer, Linear) or "decoder." not in name or name.endswith(_ONCE_A_SOURCE):
            return layer
        return LeftLinear(put(np.asarray(layer.kernel[...]).T), layer.bias)

    return jax.tree.map_with_path(convert, model, is_leaf=lambda layer: isinstance(layer, Linear))
