"""Gated linear attention (Yang et al., 2024, "Gated Linear Attention Transformers")."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attn_jax import models, ops
from attn_jax.config import ModelConfig

_DECAY_RANK = 16
_SLOWDOWN = 16  # of the decay, so that a new model remembers tens of tokens


@models.register_attention("linear")
class GatedLinear(models.Mixer):
    """Adds each key times its value to a matrix, whose rows decay at rates that the token sets."""

    causal_only = True

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        keys, values = config.heads * config.key_width, config.heads * config.value_width
        linear = functools.partial(
            models.Linear, bias=False, axes=("embed", "heads"), rngs=options["rngs"]
        )
        self.query = linear(config.d_model, keys)
        self.key = linear(config.d_model, config.key_heads * config.key_width)
        self.value = linear(config.d_model, config.key_heads * config.value_width)
        self.decay_down = linear(config.d_model, _DECAY_RANK, axes=("embed", None))
        self.decay_up = linear(_DECAY_RANK, keys, bias=True, axes=(None, "heads"))
        self.scale = models.weight(jnp.ones(config.value_width), None)
        self.gate = linear(config.d_model, values)
        self.output = linear(values, config.d_model, gain=0.5, axes=("heads", "embed"))

    def mix(self, x: Array, context: models.Context) -> Array:
        return self.step(x, None, context)[0]

    def empty_state(self, rows: int, length: int) -> Float[Array, "rows heads d_k d_v"]:
        return jnp.zeros((rows, self.config.heads, self.config.key_width, self.config.value_width))

    def step(self, x: Array, state: Array | None, context: models.Context) -> tuple[Array, Array]:
        config = self.config
        q = ops.split_heads(self.query(x), config.heads)
        k, v = (ops.split_heads(each(x), config.key_heads) for each in (self.key, self.value))
        q, k, v = map(context.tap, ("queries", "keys", "values"), (q, k, v))
        rates = ops.split_heads(jnp.float32(self.decay_up(self.decay_down(x))), config.heads)
        decay = jax.nn.log_sigmoid(rates) / _SLOWDOWN
        heads, state = ops.linear_attention(
            q, k, v, decay, segments=context.segments, state=state, return_state=True
        )
        heads = ops.rms_norm(heads, self.scale[...], epsilon=config.norm_epsilon)
        heads *= ops.split_heads(jax.nn.silu(self.gate(x)), config.heads)
        return self.output(ops.join_heads(context.tap("heads", heads))), state
