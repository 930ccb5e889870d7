"""The two losses of embeddings, from vectors of length 1. Places that hold no text have a hash of 0."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attn_jax.ops.fast.products import einsum
from attn_jax.training.gradients import Loss


def among_the_batch(
    vectors: Float[Array, "sides pairs width"],
    hashes: Int[Array, "sides pairs 2"],
    temperature: float,
) -> Loss:
    """The cross-entropy of each first text's choice among all others (Henderson et al., 2017).

    The sides are the first texts, their partners, and any negatives.
    """
    firsts, seconds, others = hashes[0], hashes[1], hashes[1:].reshape(-1, 2)
    # Neither a text itself is its negative, nor its partner in any pair of the batch.
    partners = jnp.float32(_equal(firsts, firsts)) @ jnp.float32(_equal(seconds, others))
    related, own = (
        (partners > 0) | _equal(firsts, others),
        jnp.eye(len(firsts), len(others), dtype=bool),
    )
    real, offered = firsts.any(axis=-1), others.any(axis=-1)
    scores = einsum("ad,bd->ab", vectors[0], vectors[1:].reshape(len(offered), -1)) / temperature
    log_probs = jax.nn.log_softmax(jnp.where(own | (offered & ~related), scores, -jnp.inf))
    return Loss(-jnp.where(own & real[:, None], log_probs, 0).sum(), real.sum())


def in_order(
    vectors: Float[Array, "2 pairs width"],
    hashes: Int[Array, "2 pairs 2"],
    scores: Float[Array, " pairs"],
    temperature: float,
) -> Loss:
    """CoSENT (Su, 2022): of two pairs, that with the higher score should have the higher cosine."""
    cosines, real = (vectors[0] * vectors[1]).sum(axis=-1) / temperature, hashes[0].any(axis=-1)
    lower = (scores[:, None] < scores) & real[:, None] & real
    gaps = jnp.where(lower, cosines[:, None] - cosines, -jnp.inf).ravel()
    return Loss(jax.nn.logsumexp(jnp.append(gaps, 0)), jnp.float32(real.any()))


def _equal(these: Array, those: Array) -> Array:
    return (these[:, None] == those).all(axis=-1)
