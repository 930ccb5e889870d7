"""The small layers. Weights are float32; each layer computes in the precision of its input."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models.context import Context
from attn_jax.models.parts import (
    Part,
    Role,
    make_part,
    part_class,
    register_feed_forward,
    register_norm,
)
from attn_jax.models.weights import Axes, weight
from attn_jax.ops.fast.products import affine, normalised
from attn_jax.ops.layout import constrain

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


class Linear(nnx.Module):
    """x W + b, with Glorot's initialisation times `gain`.

    `axes` names what the inputs and the outputs are, which decides how the weights are split over a
    mesh: "embed", "heads", "mlp", "vocab" or None.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        gain: float = 1.0,
        axes: Axes = ("embed", None),
        rngs: nnx.Rngs,
    ) -> None:
        deviation = gain * (2 / (inputs + outputs)) ** 0.5
        self.kernel = random_weights((inputs, outputs), deviation, axes, rngs)
        self.bias = weight(jnp.zeros(outputs), axes[1]) if bias else None

    @jax.named_scope("linear")
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return affine(x, self.kernel[...], None if self.bias is None else self.bias[...])


@register_norm("layer")
@register_norm("rms")
class Norm(Part):
    """LayerNorm or RMSNorm, as the config says."""

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.epsilon, self.centres = config.norm_epsilon, config.norm != "rms"
        self.scale = weight(jnp.ones(config.d_model), "embed")
        self.bias = (
            weight(jnp.zeros(config.d_model), "embed")
            if self.centres and config.norm_bias
            else None
        )

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        bias = None if self.bias is None else self.bias[...]
        return normalised(x, self.scale[...], bias, centre=self.centres, epsilon=self.epsilon)


def make_norm(
    config: ModelConfig, rngs: nnx.Rngs | None, role: Role = "encoder", layer: int = 0
) -> Any:
    """The one that `model.norm` names."""
    return make_part(part_class("norm", config), config, role, layer, rngs)


class AddAndNorm(nnx.Module):
    """The residual connection around a sub-layer: `add(x, sublayer(prepare(x)))`.

    That is LayerNorm(x + Dropout(Sublayer(x))) as in the paper, or with pre-norm,
    x + Dropout(Sublayer(LayerNorm(x))).
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        normed: bool = True,
        role: Role = "encoder",
        layer: int = 0,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.config = config
        self.norm = make_norm(config, rngs, role, layer) if normed else None

    def prepare(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch d_model"]:
        """The sub-layer's input."""
        return self.norm(x).astype(x.dtype) if self.norm and self.config.pre_norm else x

    @jax.named_scope("residual")
    def add(
        self,
        x: Float[Array, "*batch d_model"],
        update: Float[Array, "*batch d_model"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*batch d_model"]:
        """`x` with the sub-layer's output `update` added."""
        x = constrain(x + ops.dropout(update.astype(x.dtype), self.config.dropout, key))
        return self.norm(x).astype(x.dtype) if self.norm and not self.config.pre_norm else x


@register_feed_forward("dense")
class FeedForward(Part):
    """FFN(x) = max(0, x W1 + b1) W2 + b2 (section 3.3), or a variant of it."""

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        linear = functools.partial(Linear, bias=config.bias, rngs=options["rngs"])
        self.expand = linear(config.d_model, config.d_ff, axes=("embed", "mlp"))
        self.gate = (
            linear(config.d_model, config.d_ff, axes=("embed", "mlp")) if config.gated else None
        )
        self.contract = linear(config.d_ff, config.d_model, gain=OUTPUT_GAIN, axes=("mlp", "embed"))

    def __call__(
        self, x: Float[Array, "*batch d_model"], context: Context | None = None
    ) -> Float[Array, "*batch d_model"]:
        activation, key = ACTIVATIONS[self.config.activation], context.key if context else None
        hidden = constrain(self.expand(x), tensor_axis=-1)
        hidden = activation(hidden) if self.gate is None else activation(self.gate(x)) * hidden
        hidden = context.tap("hidden", hidden) if context else hidden
        return self.contract(ops.dropout(hidden, self.config.activation_dropout, key))


OUTPUT_GAIN = 0.5
"""Sub-layers start with small outputs, so that a token's own embedding survives a deep stack."""


def random_weights(
    shape: tuple[int, ...], deviation: float, axes: Axes, rngs: nnx.Rngs
) -> nnx.Param:
    """Uniform weights with mean 0 and this standard deviation."""
    return weight(_uniform(rngs.params(), shape, deviation * 3**0.5), *axes)


# Jitted, so that a shape is traced once, however many layers have it.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _uniform(key: PRNGKeyArray, shape: tuple[int, ...], limit: float) -> Array:
    return jax.random.uniform(key, shape, minval=-limit, maxval=limit)
