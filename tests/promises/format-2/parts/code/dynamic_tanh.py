"""A norm without statistics: scale * tanh(slope * x) + bias (Zhu et al., 2025)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import attn_jax as aj


@aj.models.register_norm("tanh")
class DynamicTanh(aj.models.Part):
    def __init__(self, config: aj.config.ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.slope = nnx.Param(jnp.float32(0.5))
        self.scale = nnx.Param(jnp.ones(config.d_model))
        self.bias = nnx.Param(jnp.zeros(config.d_model))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.scale * jnp.tanh(self.slope * x) + self.bias
