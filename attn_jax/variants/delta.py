"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2025, "Gated Delta Networks")."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attn_jax import models, ops
from attn_jax.config import ModelConfig

_TAPS = 4
State = tuple[Array, Array]
"""The last projections, for the convolution, and each head's matrix."""


@models.register_attention("delta")
class GatedDelta(models.Mixer):
    """Keeps a decaying matrix from keys to values, and replaces a key's value where others add to it."""

    causal_only = True

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        heads, rngs = config.heads, options["rngs"]
        linear = functools.partial(models.Linear, bias=False, axes=("embed", "heads"), rngs=rngs)
        keys, values = config.key_heads * config.key_width, config.key_heads * config.value_width
        queries, joined = heads * config.key_width, heads * config.value_width
        self.query, self.key, self.value = (
            linear(config.d_model, n) for n in (queries, keys, values)
        )
        self.borders = queries, queries + keys
        taps = jax.random.uniform(rngs.params(), (_TAPS, queries + keys + values)) - 0.5
        self.taps = models.weight(taps, None, None)
        self.rates = linear(config.d_model, 2 * heads, axes=("embed", None))
        # The heads start with memories of 1,000 down to 10 tokens.
        self.decay_bias = models.weight(jnp.log(jnp.geomspace(0.001, 0.1, heads)), None)
        self.log_speed = models.weight(jnp.zeros(heads), None)
        self.scale = models.weight(jnp.ones(config.value_width), None)
        self.gate = linear(config.d_model, joined)
        self.output = linear(joined, config.d_model, gain=0.5, axes=("heads", "embed"))

    def mix(self, x: Array, context: models.Context) -> Array:
        qkv = ops.causal_convolution(self._projected(x), self.taps[...], context.positions)
        return self._recall(x, qkv, None, context)[0]

    def empty_state(self, rows: int, length: int) -> State:
        matrix = (rows, self.config.heads, self.config.key_width, self.config.value_width)
        return jnp.zeros((rows, _TAPS - 1, self.taps.shape[1])), jnp.zeros(matrix)

    def step(self, x: Array, state: State, context: models.Context) -> tuple[Array, State]:
        recent = jnp.concatenate([state[0].astype(x.dtype), self._projected(x)], axis=1)
        qkv = ops.causal_convolution(recent, self.taps[...])[:, -1:]
        y, matrix = self._recall(x, qkv, state[1], context)
        return y, (recent[:, 1:], matrix)

    def _projected(self, x: Array) -> Array:
        return jnp.concatenate([self.query(x), self.key(x), self.value(x)], axis=-1)

    def _recall(self, x: Array, qkv: Array, matrix: Array | None, context: models.Context) -> State:
        config = self.config
        q, k, v = jnp.split(jax.nn.silu(qkv), self.borders, axis=-1)
        q, k, v = map(
            ops.split_heads, (q, k, v), (config.heads, config.key_heads, config.key_heads)
        )
        q, k, v = map(context.tap, ("queries", "keys", "values"), (q, k, v))
        # Keys of length 1 keep the delta rule stable.
        q, k = (ops.rms_norm(each, config.key_width**-0.5, epsilon=1e-6) for each in (q, k))
        forget, write = jnp.split(jnp.float32(self.rates(x)), 2, axis=-1)
        decay = -jnp.exp(self.log_speed[...]) * jax.nn.softplus(forget + self.decay_bias[...])
        heads, last = ops.linear_attention(
            q, k, v, decay, jax.nn.sigmoid(write), context.segments, state=matrix, return_state=True
        )
        heads = ops.rms_norm(heads, self.scale[...], epsilon=config.norm_epsilon)
        heads *= ops.split_heads(jax.nn.silu(self.gate(x)), config.heads)
        return self.output(ops.join_heads(context.tap("heads", heads))), last
