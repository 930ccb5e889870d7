"""The layer of `model.convolution`, which comes before each mixer."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models.context import Context
from attn_jax.models.layers import random_weights
from attn_jax.models.parts import Mixer


class Convolution(Mixer):
    """x plus its causal convolution, so that one attention can look up what followed a token."""

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        shape = (config.convolution or 1, config.d_model)
        self.taps = random_weights(shape, shape[0] ** -0.5, (None, "embed"), options["rngs"])

    def mix(
        self, x: Float[Array, "rows length d_model"], context: Context
    ) -> Float[Array, "rows length d_model"]:
        return x + ops.causal_convolution(x, self.taps[...], context.positions)

    def empty_state(self, rows: int, length: int) -> Float[Array, "rows earlier d_model"]:
        return jnp.zeros((rows, self.taps.shape[0] - 1, self.config.d_model))

    def step(self, x: Array, state: Array, context: Context) -> tuple[Array, Array]:
        recent = jnp.concatenate([state.astype(x.dtype), x], axis=1)
        return x + ops.causal_convolution(recent, self.taps[...])[:, -1:], recent[:, 1:]
