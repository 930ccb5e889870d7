"""The output projection and its cross-entropy in one, without ever holding all the logits.

This is `cross_entropy(x @ table.T + bias, labels)`, weighted and summed, and is tested against it.
Because the result is one number, each chunk's gradient can be taken while its logits are at hand.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Gradients = tuple[Array, Array, Array | None]


def projected_cross_entropy(
    x: Float[Array, "*batch width"],
    table: Float[Array, "vocab width"],
    bias: Float[Array, " vocab"] | None,
    labels: Int[Array, "*batch"],
    weights: Float[Array, "*batch"],
    *,
    smoothing: float = 0.0,
    chunk: int = 256,
) -> Float[Array, ""]:
    """Σ weights · cross-entropy, `chunk` tokens at a time. No gradient flows to the weights."""
    x, labels, weights = x.reshape(-1, x.shape[-1]), labels.ravel(), weights.ravel()
    weights = jax.lax.stop_gradient(jnp.where(labels < 0, 0, weights))
    x = jnp.where(weights[:, None] != 0, x, 0)
    # A smoothed target is (1 - smoothing) · one-hot + smoothing · uniform. Its expected logit is
    # linear in the table, so only the log of the softmax's sum needs all the logits.
    expected = (x * ((1 - smoothing) * table[labels] + smoothing * table.mean(axis=0))).sum(axis=-1)
    if bias is not None:
        expected += (1 - smoothing) * bias[labels] + smoothing * bias.mean()
    expected += jnp.where((labels >= len(table)) & (weights != 0), jnp.nan, 0)
    return _log_sums(x, table, bias, weights, chunk) - (weights * expected).sum()


def _log_sums_and_gradients(
    x: Array, table: Array, bias: Array | None, weights: Array, most: int
) -> tuple[Array, Gradients]:
    def one_chunk(sums: Gradients, chunk: tuple[Array, Array]) -> tuple[Gradients, Array]:
        (result, d_columns, d_bias), (x, weights) = sums, chunk
        logits = x @ columns if bias is None else x @ columns + bias
        largest = logits.max(axis=-1, keepdims=True)
        exponentials = jnp.exp(logits - largest)
        total = exponentials.sum(axis=-1, keepdims=True)
        # The softmax is exponentials / total: dividing the narrow factors saves a pass over it.
        share = weights / total
        result += (weights * (jnp.log(total) + largest)).sum()
        d_columns += (x * share).T @ exponentials
        d_bias = None if d_bias is None else d_bias + share[:, 0] @ exponentials
        return (result, d_columns, d_bias), (exponentials @ table) * share

    def chunks(rows: Array) -> Array:
        count = -(-len(rows) // most)
        return jnp.pad(rows, [(0, -len(rows) % count), (0, 0)]).reshape(count, -1, rows.shape[1])

    columns = table.T
    zeros = jax.tree.map(jnp.zeros_like, (x[0, 0], columns, bias))
    sums, d_x = jax.lax.scan(one_chunk, zeros, (chunks(x), chunks(weights[:, None])))
    return sums[0], (d_x.reshape(-1, x.shape[1])[: len(x)], sums[1].T, sums[2])


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _log_sums(x: Array, table: Array, bias: Array | None, weights: Array, most: int) -> Array:
    """Σ weights · logsumexp(x @ table.T + bias)."""
    return _log_sums_and_gradients(x, table, bias, weights, most)[0]


def _backward(most: int, gradients: Gradients, cotangent: Array) -> tuple[Array | None, ...]:
    return *jax.tree.map(functools.partial(jnp.multiply, cotangent), gradients), None


_log_sums.defvjp(_log_sums_and_gradients, _backward)
