"""Multi-head latent attention (DeepSeek-AI, 2024, "DeepSeek-V2")."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from attn_jax import models, ops
from attn_jax.config import ModelConfig
from attn_jax.errors import UserError


@models.register_attention("latent")
class Latent(models.Mixer):
    """Makes all heads' keys and values from one short vector, which is all that decoding keeps.

    With rotary positions, that vector ends in one more key, of half a head's width, for all heads.
    """

    def __init__(self, config: ModelConfig, *, rank: int | None = None, **options: Any) -> None:
        super().__init__(config, **options)
        if config.positions == "alibi" or config.score_cap:
            raise UserError("model.attention=latent takes neither ALiBi nor model.score_cap.")
        self.rank = max(1, config.d_model // 4) if rank is None else rank
        if type(self.rank) is not int or self.rank < 1:
            raise UserError(f"model.options.rank must be a whole number from 1, not {rank!r}.")
        heads, d_k, d_v = config.heads, config.key_width, config.value_width
        self.turned = 2 * max(1, d_k // 4) if config.positions == "rotary" else 0
        linear = functools.partial(models.Linear, bias=False, rngs=options["rngs"])
        self.query = linear(config.d_model, heads * (d_k + self.turned), axes=("embed", "heads"))
        self.compress = linear(config.d_model, self.rank + self.turned, bias=config.bias)
        self.scale = models.weight(jnp.ones(self.rank), None)
        self.key = linear(self.rank, heads * d_k, axes=(None, "heads"))
        self.value = linear(self.rank, heads * d_v, axes=(None, "heads"))
        self.output = linear(
            heads * d_v, config.d_model, bias=config.bias, gain=0.5, axes=("heads", "embed")
        )

    def mix(self, x: Array, context: models.Context) -> Array:
        q, q_turned, latent, k_turned = self._projected(x, context)
        k, v = (ops.split_heads(up(latent), self.config.heads) for up in (self.key, self.value))
        q = jnp.concatenate([q, q_turned], axis=-1)
        k = jnp.concatenate([k, jnp.broadcast_to(k_turned, q_turned.shape)], axis=-1)
        q, k, v = map(context.tap, ("queries", "keys", "values"), (q, k, v))
        if context.is_tapped("weights"):
            weights = ops.attention_weights(q, k, context.mask, **self._scoring(context))
            weights = context.tap("weights", weights).astype(v.dtype)
            heads = jnp.einsum("...hqk,...khd->...qhd", weights, v, precision="highest")
        else:
            heads = self._attend(q, k, v, context)
        return self.output(ops.join_heads(context.tap("heads", heads)))

    def empty_state(self, rows: int, length: int) -> Float[Array, "rows slots 1 width"]:
        return self.empty_slots(rows, length, 1, self.rank + self.turned)

    def step(self, x: Array, state: Array, context: models.Context) -> tuple[Array, Array]:
        """No key or value is made: their matrices are applied to the query and to the result instead."""
        q, q_turned, latent, k_turned = self._projected(x, context)
        state, context = context.append(
            state, jnp.concatenate([latent[:, None], k_turned], axis=-1)
        )
        to_keys, to_values = (
            ops.split_heads(up(jnp.eye(self.rank, dtype=x.dtype)), self.config.heads)
            for up in (self.key, self.value)
        )
        q = jnp.einsum("...hd,rhd->...hr", q, to_keys, precision="highest")
        mean = self._attend(jnp.concatenate([q, q_turned], axis=-1), state, state, context)
        heads = jnp.einsum(
            "...hr,rhd->...hd", mean[..., : self.rank], to_values, precision="highest"
        )
        return self.output(ops.join_heads(context.tap("heads", heads))), state

    def _projected(self, x: Array, context: models.Context) -> tuple[Array, Array, Array, Array]:
        queries = ops.split_heads(self.query(x), self.config.heads)
        q, q_turned = jnp.split(queries, [self.config.key_width], axis=-1)
        latent, k_turned = jnp.split(self.compress(x), [self.rank], axis=-1)
        q_turned, k_turned = (
            self.rotate(a, context.rotary) for a in (q_turned, k_turned[..., None, :])
        )
        latent = ops.rms_norm(latent, self.scale[...], epsilon=self.config.norm_epsilon)
        return q, q_turned, latent, k_turned

    def _attend(self, q: Array, k: Array, v: Array, context: models.Context) -> Array:
        return ops.attention(
            *(q, k, v, context.mask),
            **self._scoring(context),
            backend="auto" if context.key is None else self.config.backend,
            dropout_rate=self.config.attention_dropout,
            key=context.key,
        )

    def _scoring(self, context: models.Context) -> dict[str, Any]:
        width = self.config.key_width + self.turned
        return {"bias": context.bias, "scale": width**-0.5 if self.config.scale_attention else 1.0}
