"""The gradient of a batch that is taken in parts, equal to that of the whole."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax.models.weights import Weights


class Loss(NamedTuple):
    """A sum, and what to divide it by. The step divides once, over all devices and microbatches."""

    total: Float[Array, ""]
    weight: Float[Array, ""]


Losses = dict[str, Loss]
ADDED, LOGGED = "added by ", "logged by "
"""How the names of a part's own losses start, and those of the numbers that it only logs."""


def minimised(losses: Mapping[str, Any]) -> dict[str, Any]:
    return {name: loss for name, loss in losses.items() if not name.startswith(LOGGED)}


class Objective(NamedTuple):
    losses: Callable[[Weights, Any, PRNGKeyArray], Losses]
    """From the weights, some rows of a batch, and a key for dropout."""
    factor: Callable[[str], float]
    """What the loss of each name counts for."""
    count_tokens: Callable[[Any], Int[Array, ""]]
    """In a batch, without its padding."""
    separable: bool
    """Whether no row's loss depends on another row."""


def batch_gradient(
    objective: Objective, trainable: Weights, frozen: Weights, batch: Any, key: PRNGKeyArray
) -> tuple[Losses, Weights]:
    """`batch` is a pytree of arrays with the axes `[microbatch, row, ...]`."""

    def losses_of(trainable: Weights, part: Any) -> Losses:
        rows, index = part
        return objective.losses(frozen | trainable, rows, jax.random.fold_in(key, index))

    indices = jnp.arange(len(jax.tree.leaves(batch)[0]))
    return accumulate(losses_of, objective.factor, trainable, (batch, indices))


def accumulate(
    losses_of: Callable[[Weights, Any], Losses],
    factor: Callable[[str], float],
    weights: Weights,
    parts: Any,
    *,
    across_devices: Callable[[Any], Any] = lambda sums: sums,
) -> tuple[Losses, Weights]:
    """The losses of the `parts` along axis 0, and the gradient of the weighted sum of their means.

    `across_devices` adds up the divisors, where other devices have other parts. The results are
    still those of this device alone.
    """
    count = len(jax.tree.leaves(parts)[0])

    def take(index: Any) -> Any:
        return jax.tree.map(lambda array: array[index % count], parts)

    def gradient(part: Any, divisors: dict[str, Array] | None) -> tuple[Losses, Weights]:
        def mean_loss(weights: Weights) -> tuple[Array, Losses]:
            losses, mean = losses_of(weights, part), jnp.float32(0)
            for name, loss in minimised(losses).items():
                divisor = (
                    divisors[name]
                    if divisors
                    else across_devices(jax.lax.stop_gradient(loss.weight))
                )
                mean += factor(name) * loss.total / jnp.where(divisor > 0, divisor, 1)
            return mean, losses

        return jax.grad(mean_loss, has_aux=True)(weights)[::-1]

    if count == 1:
        return gradient(take(0), None)
    # The divisors come first. Nothing else of this pass is used, so the model drops out of it.
    losses_of = jax.jit(losses_of, inline=True)
    each = jax.lax.map(
        lambda part: {n: loss.weight for n, loss in losses_of(weights, part).items()}, parts
    )
    divisors = across_devices(jax.tree.map(jnp.sum, each))

    def add(index: Array, carry: Any) -> Any:
        # A part is cut out one turn ahead. XLA would otherwise cut it anew in every operation.
        sums, part = carry
        return jax.tree.map(jnp.add, sums, gradient(part, divisors)), take(index + 1)

    zeros = jax.tree.map(jnp.zeros_like, ({n: Loss(d, d) for n, d in divisors.items()}, weights))
    return jax.lax.fori_loop(0, count, add, (zeros, take(0)))[0]
