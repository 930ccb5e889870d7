"""Attention with a short causal convolution before the keys."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import attn_jax as aj


@aj.models.register_attention("convolved_keys")
class ConvolvedKeys(aj.models.MultiHeadAttention):
    def __init__(self, config: aj.config.ModelConfig, *, width: int = 3, **options: Any) -> None:
        super().__init__(config, **options)
        self.taps = nnx.Param(jnp.zeros((width, config.d_model)).at[0].set(1))

    def qkv(self, x: jax.Array, context: aj.models.Context) -> tuple[Any, Any, Any]:
        mixed = jnp.zeros_like(x)
        for back, tap in enumerate(self.taps[...]):
            in_the_text = (context.positions >= back)[..., None]
            mixed += tap.astype(x.dtype) * jnp.where(in_the_text, jnp.roll(x, back, axis=1), 0)
        q, _, v = super().qkv(x, context)
        return q, super().qkv(mixed, context)[1], v
