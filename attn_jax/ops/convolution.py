"""The short convolution that many recent models put before attention."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int


def causal_convolution(
    x: Float[Array, "*batch length width"],
    kernel: Float[Array, "size width"],
    positions: Int[ArrayLike, "*#batch length"] | None = None,
) -> Float[Array, "*batch length width"]:
    """y[t] = Σ kernel[i] · x[t - i], channel by channel. It reaches back to a text's start at most.

    Args:
        positions: Each token's place in its own text, where a row holds several.

    >>> causal_convolution(jnp.ones((4, 1)), jnp.ones((2, 1)), jnp.array([0, 1, 0, 1])).T.tolist()
    [[1.0, 2.0, 1.0, 2.0]]
    """
    length, kernel = x.shape[-2], kernel.astype(x.dtype)
    places = jnp.arange(length) if positions is None else jnp.asarray(positions)
    y = kernel[0] * x
    for back in range(1, min(len(kernel), length)):
        earlier = jnp.pad(x[..., :-back, :], [(0, 0)] * (x.ndim - 2) + [(back, 0), (0, 0)])
        y += kernel[back] * jnp.where(places[..., None] >= back, earlier, 0)
    return y
