"""One step of training, as a pure function."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, UInt32

from attn_jax.config import Config
from attn_jax.models.weights import Weights
from attn_jax.training import local_gradient
from attn_jax.training.gradients import Losses, Objective, batch_gradient, minimised
from attn_jax.training.optimizer import Optimizer, global_norm, learning_rate, trainable_names
from attn_jax.training.splitting import Splitting


class State(NamedTuple):
    weights: Weights
    optimizer: Any
    base: Weights = {}  # noqa: RUF012
    """The base weights, under adapters. No checkpoint holds them."""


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
    losses: Losses
    tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""] | None
    """None with an optimizer of the user's own."""
    signals: Signals


def initial_state(
    config: Config, optimizer: Optimizer, weights: Weights, base_names: Collection[str] = ()
) -> State:
    own = {name: weight for name, weight in weights.items() if name not in base_names}
    trainable = {name: own[name] for name in trainable_names(own, config.train.freeze)}
    return State(own, optimizer.rule.init(trainable), {name: weights[name] for name in base_names})


def train_step(
    config: Config,
    objective: Objective,
    optimizer: Optimizer,
    splitting: Splitting,
    state: State,
    batch: Any,
    signals: Signals,
) -> tuple[State, Report]:
    """`batch` is a pytree of arrays with the axes `[microbatch, row, ...]`."""
    signals = jax.tree.map(jnp.max, signals)
    key = jax.random.fold_in(jax.random.key(signals.seed, impl="threefry2x32"), signals.step)
    names = trainable_names(state.weights, config.train.freeze)
    trainable = {name: state.weights[name] for name in names}
    frozen = state.base | {name: w for name, w in state.weights.items() if name not in trainable}
    gradient: Callable[..., tuple[Losses, Weights]] = batch_gradient
    if local_gradient.applies(objective, asked := config.train.reduce_dtype):
        width, dtype = config.model.d_model, "float32" if asked == "auto" else asked
        gradient = functools.partial(local_gradient.batch_gradient, width=width, dtype=dtype)
    losses, gradients = gradient(objective, splitting.gathered(trainable), frozen, batch, key)
    value = sum(
        objective.factor(n) * loss.total / jnp.maximum(loss.weight, 1e-9)
        for n, loss in minimised(losses).items()
    )
    with jax.named_scope("optimizer"):
        gradients = splitting.scattered(gradients)
        updates, moments = optax.with_extra_args_support(optimizer.rule).update(
            gradients, state.optimizer, trainable, value=value
        )
        rate = None
        if optimizer.scheduled:
            rate = learning_rate(
                config, jnp.float32(signals.step), signals.steps, signals.time_used
            )
            updates = {name: -rate * updates[name] for name in names}
        updated = optax.apply_updates(trainable, updates)
        norm = global_norm(gradients)
    report = Report(losses, objective.count_tokens(batch), norm, rate, signals)
    return State(state.weights | updated, moments, state.base), report
