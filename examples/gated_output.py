"""A gate on each head's output, computed from the layer's input (Qiu et al., 2025)."""

from typing import Any

import jax

import attn_jax as aj


@aj.models.register_attention("gated_output")
class GatedOutput(aj.models.MultiHeadAttention):
    def __init__(self, config: aj.config.ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.gate = aj.models.Linear(config.d_model, config.heads, rngs=options["rngs"])

    def finish(self, heads: jax.Array, x: jax.Array, context: aj.models.Context) -> jax.Array:
        return heads * context.tap("gate", jax.nn.sigmoid(self.gate(x)))[..., None]
