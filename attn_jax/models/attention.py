"""Multi-head attention with its four projections."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.errors import UserError, suggestion
from attn_jax.models.layers import OUTPUT_GAIN, Linear
from attn_jax.ops.layout import constrain

Function = TypeVar("Function", bound=Callable[..., Array])
_FUNCTIONS: dict[str, Callable[..., Array]] = {}


def register_attention(name: str) -> Callable[[Function], Function]:
    """A decorator for `function(q, k, v, mask, *, bias, scale)`, with the shapes of `attention`.

    With `model.attention = "<name>"`, every layer then calls it, in training and in decoding.
    """

    def register(function: Function) -> Function:
        if name in _FUNCTIONS:  # a notebook's cell was run again, and compiled code has the old one
            jax.clear_caches()
        _FUNCTIONS[name] = function
        return function

    return register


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
        if config.attention not in (known := ["softmax", *_FUNCTIONS]):
            raise UserError(
                f"Unknown model.attention {config.attention!r}. {suggestion(config.attention, known)} "
                "If it is your own, first import the code that registers it: in a command, "
                "with --import FILE."
            )
        linear = functools.partial(Linear, bias=config.bias, axes=("embed", "heads"), rngs=rngs)
        keys, values = config.heads * config.key_width, config.heads * config.value_width
        self.config = config
        query_gain = 1.0 if config.scale_attention else config.key_width**-0.5
        self.query = linear(config.d_model, keys, gain=query_gain)
        self.key = linear(config.d_model, keys)
        self.value = linear(config.d_model, values)
        self.output = linear(values, config.d_model, gain=OUTPUT_GAIN, axes=("heads", "embed"))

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
        q, k, v = self._inputs(x, memory, positions)
        config = self.config
        if config.attention in _FUNCTIONS:
            heads = _FUNCTIONS[config.attention](q, k, v, mask, bias=bias, scale=self._scale())
        else:
            backend = "auto" if key is None else config.backend
            heads = ops.attention(
                q,
                k,
                v,
                mask,
                bias=bias,
                scale=self._scale(),
                backend=backend,
                dropout_rate=config.attention_dropout,
                key=key,
            )
        return self.output(ops.join_heads(heads))

    def weights(
        self,
        x: Float[Array, "*batch query d_model"],
        memory: KeysAndValues | None = None,
        mask: ops.Mask | ArrayLike | None = None,
        *,
        bias: Float[Array, "... query key"] | None = None,
        positions: Int[Array, "*batch query"] | None = None,
    ) -> Float[Array, "*batch heads query key"]:
        """Those of the same call, before dropout."""
        q, k, _ = self._inputs(x, memory, positions)
        if self.config.attention not in _FUNCTIONS:
            return ops.attention_weights(q, k, mask, bias=bias, scale=self._scale())
        # With one-hot values, a function's output is its weights.
        one_hot = jnp.broadcast_to(
            jnp.eye(k.shape[-3], dtype=k.dtype)[:, None], (*k.shape[:-1], k.shape[-3])
        )
        return _FUNCTIONS[self.config.attention](
            q, k, one_hot, mask, bias=bias, scale=self._scale()
        ).swapaxes(-3, -2)

    def _inputs(
        self, x: Array, memory: KeysAndValues | None, positions: Array | None
    ) -> tuple[Array, Array, Array]:
        keys, values = self.project(x, positions=positions) if memory is None else memory
        return self._heads(self.query(x), positions), keys.swapaxes(-3, -2), values.swapaxes(-3, -2)

    def _scale(self) -> float:
        return self.config.key_width**-0.5 if self.config.scale_attention else 1.0

    def _heads(self, x: Array, positions: Array | None) -> Array:
        x = constrain(ops.split_heads(x, self.config.heads), tensor_axis=-2)
        return x if positions is None else ops.rotary_positions(x, positions)
