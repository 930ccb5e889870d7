"""Multi-head attention with its four projections."""

import functools
from typing import NamedTuple

import jax
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models.layers import OUTPUT_GAIN, Linear
from attn_jax.ops.layout import constrain


class KeysAndValues(NamedTuple):
    """What is attended to. Heads come first, so that a decoding step transposes nothing."""

    keys: Float[Array, "*batch heads length d_k"]
    values: Float[Array, "*batch heads length d_v"]

    def write(self, new: "KeysAndValues", start: Int[Array, ""]) -> "KeysAndValues":
        """A copy with `new` in the slots from `start` on."""
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=-2)
        return KeysAndValues(put(self.keys, new.keys), put(self.values, new.values))


class MultiHeadAttention(nnx.Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O.

    `layer(x)` is self-attention and `layer(x, layer.project(memory))` is cross-attention. Keys and
    values are a step of their own so that a decoder can keep them.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Linear, bias=config.bias, rngs=rngs)
        keys, values = config.heads * config.key_width, config.heads * config.value_width
        self.config = config
        query_gain = 1.0 if config.scale_attention else config.key_width**-0.5
        self.query = linear(config.d_model, keys, gain=query_gain)
        self.key = linear(config.d_model, keys)
        self.value = linear(config.d_model, values)
        self.output = linear(values, config.d_model, gain=OUTPUT_GAIN)

    def project(
        self,
        x: Float[Array, "*batch length d_model"],
        *,
        positions: Int[Array, "*batch length"] | None = None,
    ) -> KeysAndValues:
        """The keys and values of `x`. Given `positions`, the keys are rotary."""
        k, v = self._heads(self.key(x), positions), self._heads(self.value(x), None)
        return KeysAndValues(k.swapaxes(-3, -2), v.swapaxes(-3, -2))

    def __call__(
        self,
        x: Float[Array, "*batch query d_model"],
        memory: KeysAndValues | None = None,
        mask: ops.Mask | ArrayLike | None = None,
        *,
        bias: Float[Array, "... query key"] | None = None,
        positions: Int[Array, "*batch query"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*batch query d_model"]:
        memory = self.project(x, positions=positions) if memory is None else memory
        heads = ops.attention(
            self._heads(self.query(x), positions),
            memory.keys.swapaxes(-3, -2),
            memory.values.swapaxes(-3, -2),
            mask,
            bias=bias,
            scale=None if self.config.scale_attention else 1.0,
            backend="auto" if key is None else self.config.backend,
            dropout_rate=self.config.attention_dropout,
            key=key,
        )
        return self.output(ops.join_heads(heads))

    def _heads(self, x: Array, positions: Array | None) -> Array:
        x = constrain(ops.split_heads(x, self.config.heads), tensor_axis=-2)
        return x if positions is None else ops.rotary_positions(x, positions)
