"""Label-smoothed cross-entropy (section 5.4), and the divergence of two predictions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"], *, smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """Each position's loss in nats, in float32.

    The target has 1 - `smoothing` on the label, and `smoothing` spread evenly over all classes.
    A negative label, such as PyTorch's -100, is ignored: its loss is 0, with no gradient. A label
    past the last class gives NaN.

    >>> round(float(cross_entropy(jnp.zeros(4), jnp.array(2), smoothing=0.1)), 3)  # ln 4
    1.386
    """
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.floating):
        labels = labels.astype(jnp.int32)  # a narrower type could not hold the number of classes
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    logits = jnp.where(labels[..., None] < 0, 0, logits)
    # A comparison rather than a gather: it fuses, and splits over a sharded vocabulary.
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    expected = jnp.where(is_label, logits, 0).sum(axis=-1)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * logits.mean(axis=-1)
    is_class = (labels < logits.shape[-1]) & (labels % 1 == 0)
    losses = jax.nn.logsumexp(logits, axis=-1) - expected + jnp.where(is_class, 0, jnp.nan)
    return jnp.where(labels < 0, 0, losses)


def symmetric_divergence(
    first: Float[Array, "*batch classes"], second: Float[Array, "*batch classes"]
) -> Float[Array, "*batch"]:
    """(KL(p ‖ q) + KL(q ‖ p)) / 2, from the logits of p and q."""
    # The logs of the two normalisers are constants, and p - q sums to 0.
    return ((jax.nn.softmax(first) - jax.nn.softmax(second)) * (first - second)).sum(axis=-1) / 2
