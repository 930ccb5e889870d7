"""The norms of `ops/norms.py` for bfloat16, in fewer passes over memory. Tested against those."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def narrow_norm(
    x: Float[Array, "*batch width"],
    scale: Array,
    bias: Array | float,
    *,
    centre: bool,
    epsilon: float,
) -> Float[Array, "*batch width"]:
    """LayerNorm or, without `centre`, RMSNorm."""
    precise = x.astype(jnp.float32)
    square = jnp.square(precise).mean(axis=-1, keepdims=True)
    if centre:
        # Both moments come from one pass. What the difference loses, bfloat16 never had.
        mean = precise.mean(axis=-1, keepdims=True)
        variance = jnp.maximum(square - mean**2, 0)
        mean, factor = _kept_for_the_gradient((mean, jax.lax.rsqrt(variance + epsilon)))
        precise -= mean
    else:  # with no mean of 0: JAX 0.12 cannot transpose a barrier that holds a constant
        (factor,) = _kept_for_the_gradient((jax.lax.rsqrt(square + epsilon),))
    return (precise * factor * scale + bias).astype(x.dtype)


@jax.custom_jvp
def _kept_for_the_gradient(moments: tuple[Array, ...]) -> tuple[Array, ...]:
    """So that its kernels normalise as they read. XLA would else store that result in float32."""
    return moments


_kept_for_the_gradient.defjvp(lambda *both: jax.jvp(jax.lax.optimization_barrier, *both))
