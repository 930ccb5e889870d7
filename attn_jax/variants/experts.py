"""A mixture of experts (Shazeer et al., 2017), with the balancing loss of Fedus et al. (2022).

No token is dropped. As in MegaBlocks (Gale et al., 2023), an expert gets as many blocks as it needs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attn_jax import models
from attn_jax.config import ModelConfig
from attn_jax.errors import UserError

_BLOCKS = 4  # for an expert with its even share of the tokens. One more is left for rounding up.


@models.register_feed_forward("experts")
class Experts(models.Part):
    """Each token goes to its `top_k` of so many feed-forward layers, each of width `model.d_ff`."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        experts: int = 8,
        top_k: int = 2,
        balance: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(config, **options)
        if not (type(top_k) is type(experts) is int and 1 <= top_k <= experts):
            raise UserError(
                f"model.options.top_k={top_k} must be a whole number from 1 up to "
                f"model.options.experts={experts}."
            )
        if not isinstance(balance, int | float) or balance < 0:
            raise UserError(f"model.options.balance must be a number from 0, not {balance!r}.")
        self.top_k, self.balance = top_k, balance
        self.router = models.Linear(config.d_model, experts, bias=False, rngs=options["rngs"])
        self.experts = nnx.List([models.FeedForward(config, **options) for _ in range(experts)])

    def __call__(self, x: Array, context: models.Context) -> Array:
        tokens, real = x.reshape(-1, x.shape[-1]), context.segments.reshape(-1, 1) != 0
        chances = jax.nn.softmax(self.router(jnp.float32(tokens)))
        if context.is_tapped("chances"):
            chances = context.tap("chances", chances.reshape(*x.shape[:-1], -1)).reshape(
                chances.shape
            )
        shares, chosen = jax.lax.top_k(chances, self.top_k)
        if self.top_k > 1:  # a single share would always be 1, and the router would learn nothing
            shares /= shares.sum(axis=-1, keepdims=True)

        count = len(self.experts)
        load = jax.nn.one_hot(chosen, count).mean(axis=1).mean(axis=0, where=real)
        context.add_loss(
            "balance", self.balance * count * (load * chances.mean(0, where=real)).sum()
        )
        context.log("busiest", load.max())
        y = self._by_experts(tokens, chosen, context) * shares[..., None].astype(x.dtype)
        return y.sum(axis=1).reshape(x.shape)

    def _by_experts(
        self, tokens: Array, chosen: Int[Array, "tokens top_k"], context: models.Context
    ) -> Float[Array, "tokens top_k d_model"]:
        count, wanted = len(self.experts), chosen.ravel()
        size = -(-chosen.size // (count * _BLOCKS))
        blocks = (chosen.size + count * (size - 1)) // size  # enough, however uneven the choices

        queues = jnp.cumsum(jax.nn.one_hot(wanted, count, dtype=jnp.int32), axis=0)
        needed = -(-queues[-1] // size)
        ends = jnp.cumsum(needed)
        places = (ends - needed)[wanted] * size + queues[jnp.arange(chosen.size), wanted] - 1
        owners = jnp.minimum((jnp.arange(blocks)[:, None] >= ends).sum(axis=1), count - 1)
        sources = (
            jnp.zeros(blocks * size, int).at[places].set(jnp.arange(chosen.size) // self.top_k)
        )

        experts = jax.tree.map(lambda *weights: jnp.stack(weights)[owners], *self.experts)
        keys = None if context.key is None else jax.random.split(context.key, blocks)
        y = jax.vmap(lambda expert, x, key: expert(x, context.replace(key=key, watcher=None)))(
            experts, tokens[sources].reshape(blocks, size, -1), keys
        )
        return y.reshape(blocks * size, -1)[places.reshape(chosen.shape)]
