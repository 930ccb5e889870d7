"""A feed-forward layer with an auxiliary loss, which drives its hidden units towards 0."""

from typing import Any

import jax
import jax.numpy as jnp

import attn_jax as aj


@aj.models.register_feed_forward("sparse")
class Sparse(aj.models.Part):
    def __init__(
        self, config: aj.config.ModelConfig, *, penalty: float = 0.1, **options: Any
    ) -> None:
        super().__init__(config, **options)
        self.penalty, rngs = penalty, options["rngs"]
        self.expand = aj.models.Linear(
            config.d_model, config.d_ff, axes=("embed", "mlp"), rngs=rngs
        )
        self.contract = aj.models.Linear(
            config.d_ff, config.d_model, axes=("mlp", "embed"), rngs=rngs
        )

    def __call__(self, x: jax.Array, context: aj.models.Context) -> jax.Array:
        hidden, real = jax.nn.relu(self.expand(x)), (context.segments != 0)[..., None]
        context.add_loss("size", self.penalty * hidden.astype(jnp.float32).mean(where=real))
        context.log("active", (hidden > 0).mean(where=real))
        return self.contract(hidden)
