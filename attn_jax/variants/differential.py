"""Differential attention (Ye et al., 2025, "Differential Transformer")."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from attn_jax import models, ops
from attn_jax.config import ModelConfig
from attn_jax.errors import UserError


@models.register_attention("differential")
class Differential(models.MultiHeadAttention):
    """(softmax(Q₁ K₁ᵀ) - λ softmax(Q₂ K₂ᵀ)) V, so that what both attend to cancels.

    The two are a head's even and odd channels, which keeps the pairs of rotary positions together.
    """

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        if config.key_width % (unit := 4 if config.positions == "rotary" else 2):
            raise UserError(
                f"model.attention=differential halves each head, so model.d_k={config.key_width} "
                f"must be a multiple of {unit}."
            )
        # An array, so that layers differ in no other way, and a scan can take them.
        self.start = nnx.Variable(jnp.float32(0.8 - 0.6 * math.exp(-0.3 * self.layer)))
        lambdas = 0.1 * jax.random.normal(options["rngs"].params(), (2 * config.key_width,))
        self.lambdas = models.weight(lambdas, None)
        self.scale = models.weight(jnp.ones(config.value_width), None)

    def attend(self, q: Array, k: Array, v: Array, mask: Any, **options: Any) -> Array:
        keys = [None, None] if options["key"] is None else jax.random.split(options["key"])
        options["scale"] *= 2**0.5 if self.config.scale_attention else 1
        attend = super().attend
        first, second = (
            attend(q[..., half::2], k[..., half::2], v, mask, **options | {"key": keys[half]})
            for half in (0, 1)
        )
        a, b, c, d = self.lambdas[...].reshape(4, -1)
        share = jnp.exp((a * b).sum()) - jnp.exp((c * d).sum()) + self.start[...]
        return first - share.astype(v.dtype) * second

    def finish(self, heads: Array, x: Array, context: models.Context) -> Array:
        scale = self.scale[...] * (1 - self.start[...])
        return ops.rms_norm(heads, scale, epsilon=self.config.norm_epsilon)
