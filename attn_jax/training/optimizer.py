"""The update rule and its learning rate."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from attn_jax.config import Config, OptimizerConfig
from attn_jax.errors import UserError, suggestion
from attn_jax.models.weights import Axes
from attn_jax.ops import paper_schedule
from attn_jax.ops.device import current_device
from attn_jax.training import muon
from attn_jax.training.stacking import own_rank

_LONGEST_WARMUP = 0.25  # of a run


class Optimizer(NamedTuple):
    rule: optax.GradientTransformation
    scheduled: bool
    """If so, the rule gives directions, and the step multiplies them by minus the config's rate."""


def make_optimizer(config: OptimizerConfig, axes: Mapping[str, Axes]) -> Optimizer:
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.kind == "muon":
        direction = optax.partition(
            {"muon": muon.scale_by_muon(), "adam": direction},
            lambda weights: {
                name: "muon" if muon.takes(name, axes.get(name, ())) else "adam" for name in weights
            },
        )
    # Named, because the names of its state are those in a checkpoint.
    rule = optax.named_chain(
        (
            "clip",
            _clipped(config.clip_norm) if config.clip_norm else optax.identity(),
        ),
        (config.kind, direction),
        ("decay", optax.add_decayed_weights(config.weight_decay, _matrices)),
    )
    return Optimizer(rule, scheduled=True)


def learning_rate(
    config: Config, step: Float[Array, ""], steps: Float[Array, ""], time_used: Float[Array, ""]
) -> Float[Array, ""]:
    """The rate at `step`, from 1, of `steps`, once the share `time_used` of the minutes has passed."""
    settings, d_model = config.optimizer, config.model.d_model
    warmup_steps = settings.warmup_steps
    paper_peak = (d_model * warmup_steps) ** -0.5
    peak = settings.learning_rate or paper_peak
    if settings.schedule == "paper":
        return paper_schedule(step, d_model, warmup_steps=warmup_steps) * (peak / paper_peak)
    done = jnp.maximum(step / steps, time_used)
    rising = jnp.maximum(step / warmup_steps, done / _LONGEST_WARMUP)
    # The share of the run that the warm-up takes, at the pace so far.
    warmup_share = jnp.minimum(done * warmup_steps / step, _LONGEST_WARMUP)
    left = jnp.clip((1 - jnp.maximum((step - 1) / steps, time_used)) / (1 - warmup_share), 0, 1)
    falling: dict[str, ArrayLike] = {
        "linear": left,
        "cosine": (1 - jnp.cos(jnp.pi * left)) / 2,
        "constant": 1.0,
    }
    return peak * jnp.minimum(rising, falling[settings.schedule])


def trainable_names(names: Iterable[str], freeze: Sequence[str]) -> list[str]:
    """The weights that no pattern of `train.freeze` matches, whole or up to a dot."""
    names, frozen = list(names), set[str]()
    for pattern in freeze:
        matched = fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")
        if not matched:
            groups = {".".join(name.split(".")[:depth]) for name in names for depth in (1, 2, 3)}
            raise UserError(
                f"train.freeze: no weight matches {pattern}. {suggestion(pattern, groups)}"
            )
        frozen.update(matched)
    if len(frozen) == len(names):
        raise UserError("train.freeze leaves nothing to train.")
    return [name for name in names if name not in frozen]


def global_norm(gradients: optax.Updates) -> Float[Array, ""]:
    if current_device().flat_products and jax.sharding.get_abstract_mesh().size <= 1:
        # As products: for a sum, a CPU would write out every square.
        return jnp.sqrt(sum(jnp.vdot(each, each) for each in jax.tree.leaves(gradients)))
    leaves = jax.tree.leaves(gradients)
    if current_device().splits_update and (vectors := [each for each in leaves if each.ndim == 1]):
        # One kernel for all of them, since each is too small to repay the launch of its own.
        leaves = [jnp.concatenate(vectors), *(each for each in leaves if each.ndim != 1)]
    return optax.tree.norm(leaves)


def _clipped(most: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as one factor, which XLA fuses into the update."""
    return optax.stateless(
        lambda updates, _: optax.tree.scale(jnp.minimum(1, most / global_norm(updates)), updates)
    )


def _matrices(weights: Any) -> dict[str, bool]:
    return {name: own_rank(name, weight) > 1 for name, weight in weights.items()}
