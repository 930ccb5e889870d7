"""Normalisation of each token's vector, computed in float32 whatever the input's precision."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def layer_norm(
    x: Float[Array, "*batch width"],
    scale: Float[Array, " width"] | float = 1.0,
    bias: Float[Array, " width"] | float = 0.0,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """Mean 0 and variance 1 along the last axis, then `scale` and `bias` (Ba et al., 2016).

    >>> layer_norm(jnp.array([1.0, 3.0]), epsilon=0).tolist()
    [-1.0, 1.0]
    """
    precise = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    centred = precise - precise.mean(axis=-1, keepdims=True)
    return (rms_norm(centred, scale, epsilon=epsilon) + bias).astype(x.dtype)


def rms_norm(
    x: Float[Array, "*batch width"],
    scale: Float[Array, " width"] | float = 1.0,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """Root mean square 1 along the last axis, then `scale` (Zhang and Sennrich, 2019).

    >>> rms_norm(jnp.array([2.0, -2.0]), epsilon=0).tolist()
    [1.0, -1.0]
    """
    precise = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean_square = jnp.square(precise).mean(axis=-1, keepdims=True)
    return (precise * jax.lax.rsqrt(mean_square + epsilon) * scale).astype(x.dtype)
