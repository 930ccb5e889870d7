"""Low-rank adapters (Hu et al., 2021), put around a model's layers from outside."""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from attn_jax.config import LoraConfig
from attn_jax.errors import UserError, suggestion
from attn_jax.models.layers import Linear, random_weights
from attn_jax.models.weights import Weights, weight
from attn_jax.ops.fast.products import affine

DOWN, UP = ".lora_down", ".lora_up"
"""How the names of an adapter's two matrices end."""


class Adapted(Linear):
    """x W + b + scale · x A B. B starts at 0, and W and b keep their names."""

    def __init__(self, layer: Linear, rank: int, scale: float, *, rngs: nnx.Rngs) -> None:
        self.kernel, self.bias, self.scale = layer.kernel, layer.bias, scale
        (inputs, outputs), axes = layer.kernel.shape, layer.kernel.logical_axes
        self.lora_down = random_weights((inputs, rank), (3 * inputs) ** -0.5, (axes[0], None), rngs)
        self.lora_up = weight(jnp.zeros((rank, outputs)), None, axes[1])

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        with jax.named_scope("adapter"):
            narrow = affine(x, self.lora_down[...], None) * self.scale
            update = affine(narrow, self.lora_up[...], None)
        return super().__call__(x) + update


def adapt(model: Any, config: LoraConfig, *, rngs: nnx.Rngs) -> None:
    """Replaces the linear layers of the model's blocks that `config.targets` names."""
    layers = {name: place for name, place in _linear_layers(model) if not name.startswith("heads.")}
    chosen = set[str]()
    for pattern in config.targets or [""]:
        found = fnmatch.filter(layers, pattern) + fnmatch.filter(layers, f"*.{pattern}")
        # A user's mixer may have only one of the layers that are adapted by default.
        may_lack = config.targets == LoraConfig().targets and (
            chosen or pattern != config.targets[-1]
        )
        if not (found or may_lack):
            names = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(
                f"lora.targets: no layer is named {pattern!r}. {suggestion(pattern, names)}"
            )
        chosen.update(found)
    for owner, attribute in (layers[name] for name in sorted(chosen)):
        layer = getattr(owner, attribute)
        setattr(owner, attribute, Adapted(layer, config.rank or 0, config.scale, rngs=rngs))


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def merged(weights: Mapping[str, Any], scale: float) -> Weights:
    """NumPy weights for the same function without adapters: each W becomes W + scale · A B."""
    plain = {name: array for name, array in weights.items() if not is_adapter(name)}
    for layer in (name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)):
        update = scale * weights[layer + DOWN] @ weights[layer + UP]
        plain[f"{layer}.kernel"] = plain[f"{layer}.kernel"] + update
    return plain


def _linear_layers(model: Any) -> Iterator[tuple[str, tuple[Any, str]]]:
    """Each one's name, with the module that holds it and its attribute there."""
    for path, module in nnx.iter_modules(model):
        for attribute, part in vars(module).items():
            if type(part) is Linear:
                yield ".".join(map(str, (*path, attribute))), (module, attribute)
