"""Each layer's values, mixed with the first layer's (Zhou et al., 2024)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import attn_jax as aj


@aj.models.register_attention("value_residual")
class ValueResidual(aj.models.MultiHeadAttention):
    def __init__(self, config: aj.config.ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.share = nnx.Param(jnp.zeros(()))

    def qkv(self, x: jax.Array, context: aj.models.Context) -> tuple[Any, Any, Any]:
        q, k, v = super().qkv(x, context)
        first, share = context.shared.setdefault("values", v), jax.nn.sigmoid(self.share[...])
        context.log("share", share)
        return q, k, share * first + (1 - share) * v
