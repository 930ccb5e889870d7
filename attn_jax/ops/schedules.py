"""The paper's learning rate (section 5.3)."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float


def paper_schedule(
    step: ArrayLike, d_model: int, *, warmup_steps: int = 4000
) -> Float[Array, "..."]:
    """d_model^-0.5 · min(step^-0.5, step · warmup_steps^-1.5). The first step is 1.

    Optax counts from 0, so give it `lambda count: paper_schedule(count + 1, d_model)`.

    >>> round(float(paper_schedule(4000, 512)), 6)
    0.000699
    """
    step = jnp.asarray(step, jnp.float32)
    return d_model**-0.5 * jnp.minimum(step**-0.5, step * warmup_steps**-1.5)
