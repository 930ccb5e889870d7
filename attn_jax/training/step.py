"""One step of training, as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from attn_jax.config import Config
from attn_jax.models.weights import Weights
from attn_jax.training.optimizer import learning_rate, make_optimizer, trainable_names


class Loss(NamedTuple):
    """A sum, and what to divide it by. The step divides once, over all devices and microbatches."""

    total: Float[Array, ""]
    weight: Float[Array, ""]


class Objective(NamedTuple):
    losses: Callable[[Weights, Any, PRNGKeyArray], dict[str, Loss]]
    """From the weights, a microbatch and a key for dropout."""
    factor: Callable[[str], float]
    """What the loss of each name counts for."""
    count_tokens: Callable[[Any], Int[Array, ""]]
    """In a batch, without its padding."""


class State(NamedTuple):
    weights: Weights
    optimizer: Any


class Signals(NamedTuple):
    """What the hosts tell a step, with one entry a device.

    The step takes the largest of each. That is how hosts agree on when to stop, with no exchange of
    their own. It also keeps the seed and the run's length out of the compiled program.
    """

    step: Int[Array, " devices"]
    steps: Float[Array, " devices"]
    time_used: Float[Array, " devices"]
    stop: Int[Array, " devices"]
    seed: UInt32[Array, " devices"]


class Report(NamedTuple):
    losses: dict[str, Loss]
    tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]
    signals: Signals


def initial_state(config: Config, weights: Weights) -> State:
    trainable = {name: weights[name] for name in trainable_names(weights, config.train.freeze)}
    return State(weights, make_optimizer(config.optimizer).init(trainable))


def train_step(
    config: Config, objective: Objective, state: State, batch: Any, signals: Signals
) -> tuple[State, Report]:
    """`batch` is a pytree of arrays with the axes `[microbatch, row, ...]`."""
    signals = jax.tree.map(jnp.max, signals)
    key = jax.random.fold_in(jax.random.key(signals.seed, impl="threefry2x32"), signals.step)
    names = trainable_names(state.weights, config.train.freeze)
    trainable = {name: state.weights[name] for name in names}

    def losses_of(trainable: Weights, index: Any) -> dict[str, Loss]:
        microbatch = jax.tree.map(lambda array: array[index], batch)
        losses = objective.losses(
            state.weights | trainable, microbatch, jax.random.fold_in(key, index)
        )
        return jax.tree.map(jnp.float32, losses)

    losses, gradients = _accumulate(
        losses_of, objective.factor, trainable, config.train.microbatches
    )
    rate = learning_rate(config, jnp.float32(signals.step), signals.steps, signals.time_used)
    directions, optimizer = make_optimizer(config.optimizer).update(
        gradients, state.optimizer, trainable
    )
    updated = {name: trainable[name] - rate * directions[name] for name in names}
    report = Report(
        losses, objective.count_tokens(batch), optax.tree.norm(gradients), rate, signals
    )
    return State(state.weights | updated, optimizer), report


def _accumulate(
    losses_of: Callable[[Weights, Any], dict[str, Loss]],
    factor: Callable[[str], float],
    weights: Weights,
    microbatches: int,
) -> tuple[dict[str, Loss], Weights]:
    """The whole batch's losses, and the gradient of the weighted sum of their means."""

    def gradient(index: Any, divisors: dict[str, Array] | None) -> tuple[dict[str, Loss], Weights]:
        def mean_loss(weights: Weights) -> tuple[Array, dict[str, Loss]]:
            losses, mean = losses_of(weights, index), jnp.float32(0)
            for name, loss in losses.items():
                divisor = jax.lax.stop_gradient(divisors[name] if divisors else loss.weight)
                mean += factor(name) * loss.total / jnp.where(divisor > 0, divisor, 1)
            return mean, losses

        return jax.grad(mean_loss, has_aux=True)(weights)[::-1]

    if microbatches == 1:
        return gradient(0, None)
    # Only the weights of this first pass are used, so XLA drops the model from it.
    indices = jnp.arange(microbatches)
    parts = jax.lax.map(
        lambda i: {n: loss.weight for n, loss in losses_of(weights, i).items()}, indices
    )
    divisors = jax.tree.map(jnp.sum, parts)

    def add(sums: Any, index: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, gradient(index, divisors)), None

    zeros = jax.tree.map(jnp.zeros_like, ({n: Loss(d, d) for n, d in divisors.items()}, weights))
    return jax.lax.scan(add, zeros, indices)[0]
