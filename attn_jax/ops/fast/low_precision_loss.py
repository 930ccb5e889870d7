"""The output projection and its cross-entropy, with the logits in the activations' precision.

This is `cross_entropy(x @ table.T + bias, labels)`, and is tested against it. The logits are a
step's largest array, and are read several times. So they are stored narrow, and summed in float32.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attn_jax.ops import layout


def narrow_cross_entropy(
    x: Float[Array, "*batch width"],
    table: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"] | None,
    labels: Int[Array, "*batch"],
    *,
    smoothing: float = 0.0,
    tile: int = 128,
) -> Float[Array, "*batch"]:
    """Each position's loss. The vocabulary is padded to a multiple of `tile`, which changes none."""
    size, spare = len(table), -len(table) % tile
    stored = jnp.einsum("...d,vd->...v", x, jnp.pad(table.astype(x.dtype), [(0, spare), (0, 0)]))
    # Without the barrier, XLA would skip the rounding, and store these and their gradient wide.
    stored = jax.lax.optimization_barrier(layout.constrain(stored, tensor_axis=-1))
    logits, tokens = stored.astype(jnp.float32), jnp.arange(size + spare)
    if bias is not None:
        logits += jnp.pad(bias, (0, spare))
    target = jnp.where(tokens == labels[..., None], 1 - smoothing, 0) + smoothing / size
    expected = (logits * target).sum(axis=-1)  # the padding's logits are 0
    # The derivative of newer releases' `jax.nn.logsumexp` finds the largest and the sum once more.
    logits = jnp.where(tokens < size, logits, -jnp.inf)
    largest = jax.lax.stop_gradient(logits).max(axis=-1)
    losses = largest + jnp.log(jnp.exp(logits - largest[..., None]).sum(axis=-1)) - expected
    return jnp.where(labels < 0, 0, jnp.where(labels < size, losses, jnp.nan))
