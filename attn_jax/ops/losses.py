"""Label-smoothed cross-entropy (section 5.4), and the divergence of two predictions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"], *, smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """Each position's loss in nats, in float32.

    The target has 1 - `smoothing` on the label, and `smoothing` spread evenly over all classes.

    >>> round(float(cross_entropy(jnp.zeros(4), jnp.array(2), smoothing=0.1)), 3)  # ln 4
    1.386
    """
    logits = jnp.asarray(logits, jnp.promote_types(logits.dtype, jnp.float32))
    # A comparison rather than a gather: it fuses, and splits over a sharded vocabulary.
    is_label = jnp.asarray(labels)[..., None] == jnp.arange(logits.shape[-1])
    expected = jnp.where(is_label, logits, 0).sum(axis=-1)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * logits.mean(axis=-1)
    return jax.nn.logsumexp(logits, axis=-1) - expected


def symmetric_divergence(
    first: Float[Array, "*batch classes"], second: Float[Array, "*batch classes"]
) -> Float[Array, "*batch"]:
    """(KL(p ‖ q) + KL(q ‖ p)) / 2, from the logits of p and q."""
    # The logs of the two normalisers are constants, and p - q sums to 0.
    return ((jax.nn.softmax(first) - jax.nn.softmax(second)) * (first - second)).sum(axis=-1) / 2
