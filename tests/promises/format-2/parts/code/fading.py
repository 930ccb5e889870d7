"""A decaying recurrence with a state of its own: h = rate * h + (1 - rate) * value(x)."""

from typing import Any

import jax
import jax.numpy as jnp

import attn_jax as aj


@aj.models.register_attention("fading")
class Fading(aj.models.Mixer):
    def __init__(self, config: aj.config.ModelConfig, *, rate: float = 0.9, **options: Any) -> None:
        super().__init__(config, **options)
        self.rate = rate  # the key model.options.rate
        self.value = aj.models.Linear(config.d_model, config.d_model, rngs=options["rngs"])

    def mix(self, x: jax.Array, context: aj.models.Context) -> jax.Array:
        def then(first: Any, second: Any) -> Any:  # each is h -> kept * h + added
            return first[0] * second[0], first[1] * second[0] + second[1]

        # Nothing is kept where a text starts, so no text of a packed row reaches the next.
        kept = jnp.where(context.positions == 0, 0.0, self.rate)[..., None]
        added = (1 - self.rate) * self.value(x).astype(jnp.float32)
        return jax.lax.associative_scan(then, (kept, added), axis=1)[1].astype(x.dtype)

    def empty_state(self, rows: int, length: int) -> jax.Array:
        return jnp.zeros((rows, 1, self.config.d_model), jnp.float32)

    def step(self, x: jax.Array, state: jax.Array, context: aj.models.Context) -> Any:
        state = self.rate * state + (1 - self.rate) * self.value(x)
        return state.astype(x.dtype), state
