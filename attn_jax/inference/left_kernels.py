"""A decoder for a CPU's small steps: x W computed as (Wᵀ xᵀ)ᵀ, with Wᵀ stored.

XLA repacks the right factor of every product. With a few rows of x, repacking W takes longer than
the product itself, and with W on the left only x is repacked.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from attn_jax.inference.predictor import Predictor
from attn_jax.models import Linear, count_parameters
from attn_jax.models.ensemble import Ensemble
from attn_jax.ops.device import device_of
from attn_jax.ops.fast.products import left_product
from attn_jax.parallel.rules import place, replicated

_laid_out = weakref.WeakKeyDictionary[nnx.Module, Any]()


class LeftLinear(nnx.Module):
    def __init__(self, rows: Float[Array, "outputs inputs"], bias: nnx.Param | None) -> None:
        self.rows, self.bias = nnx.Param(rows), bias

    @property
    def kernel(self) -> Float[Array, "inputs outputs"]:
        """For a part that reads it."""
        return self.rows[...].T

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = left_product(self.rows[...].astype(x.dtype), x).astype(x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


def for_steps(predictor: Predictor, rows: int) -> Predictor:
    """With its weights laid out for a job of so few rows, where they outgrow the cache and that pays."""
    mesh, model, device = predictor.mesh, predictor.model, device_of(predictor.mesh)
    few = mesh.size == mesh.shape["data"] and rows <= device.left_product_rows * mesh.size
    if not few or count_parameters(model) < device.left_kernels_from:
        return predictor
    if model not in _laid_out:
        _laid_out[model] = with_left_kernels(model, lambda rows: place(rows, replicated(mesh)))
    return dataclasses.replace(predictor, model=_laid_out[model])


def with_left_kernels(model: Any, put: Callable[[np.ndarray], Array]) -> Any:
    """A copy that shares all weights but the kernels of a decoding step, which `put` places."""
    copy = jax.tree.map(lambda array: array, model)
    for member in copy.members if isinstance(copy, Ensemble) else [copy]:
        for block in member.decoder.layers:
            # The source's keys and values are made once, from many rows.
            for layer, names in [
                (getattr(block, "cross_attention", None), ["query", "output"]),
                (block.self_attention, ["query", "key", "value", "output"]),
                (block.feed_forward, ["expand", "gate", "contract"]),
            ]:
                for name in names:
                    if type(linear := getattr(layer, name, None)) is Linear:
                        setattr(
                            layer,
                            name,
                            LeftLinear(put(np.asarray(linear.kernel[...]).T), linear.bias),
                        )
    return copy
