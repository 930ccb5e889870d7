"""Softmax attention with a forget gate (Lin et al., 2025, "Forgetting Transformer")."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attn_jax import models, ops
from attn_jax.config import ModelConfig

State = tuple[Array, Array, Array]
"""Keys, values, and the log of the product of the gates since each."""


@models.register_attention("forgetting")
class Forgetting(models.MultiHeadAttention):
    """Each token has a gate for each head. A key's weight is multiplied by all the gates after it."""

    causal_only = True

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        if self.role != "cross":
            self.forget = models.Linear(config.d_model, config.heads, rngs=options["rngs"])
            # The heads start with memories of about 100 down to 5 tokens.
            self.forget.bias = models.weight(jnp.log(jnp.geomspace(100, 5, config.heads)), None)

    def mix(self, x: Array, context: models.Context) -> Array:
        totals = jnp.cumsum(self._log_gates(x), axis=-2).reshape(-1, x.shape[-2], self.config.heads)

        def score(scores: Array, at: ops.At) -> Array:
            here, there = (totals[at.batch, n, at.head] for n in (at.query_index, at.key_index))
            return scores + (here - there)

        return super().mix(x, context.replace(score=score))

    def empty_state(self, rows: int, length: int) -> State:
        config = self.config
        return (
            self.empty_slots(rows, length, config.key_heads, config.key_width),
            self.empty_slots(rows, length, config.key_heads, config.value_width),
            jnp.float32(self.empty_slots(rows, length, config.heads)),
        )

    def step(self, x: Array, state: State, context: models.Context) -> tuple[Array, State]:
        k, v = (each.swapaxes(1, 2) for each in self.project(x, positions=context.rotary))
        gates = self._log_gates(x)
        state, context = context.append((*state[:2], state[2] + gates), (k, v, 0 * gates))
        keys, values, since = (each.swapaxes(1, 2) for each in state)
        bias = since[:, :, None] + (0 if context.bias is None else context.bias)
        return self.across(x, models.KeysAndValues(keys, values), context.replace(bias=bias)), state

    def _log_gates(self, x: Array) -> Float[Array, "rows length heads"]:
        return jax.nn.log_sigmoid(jnp.float32(self.forget(x)))
