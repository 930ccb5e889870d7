"""Muon (Jordan et al., 2024): momentum, orthogonalised, for the matrices inside the layers."""

import collections

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from attn_jax.models.weights import Axes, Weights
from attn_jax.ops.layout import activation_spec

_MOMENTUM = 0.95
# The root mean square of a typical Adam update. With it, one learning rate serves both (Liu et al., 2025).
_ADAM_RMS = 0.2


def takes(name: str, axes: Axes) -> bool:
    """The matrices of attention and feed-forward layers. The rest is left to Adam."""
    if name.startswith("heads."):  # in a task's head, format 1 stores the state of these
        return ".layers." in name and name.endswith(".kernel")
    return len(axes) == 2 and "embed" in axes and not {"heads", "mlp"}.isdisjoint(axes)


def scale_by_muon() -> optax.GradientTransformation:
    return optax.named_chain(
        ("momentum", optax.trace(_MOMENTUM, nesterov=True)),
        ("orthogonal", optax.stateless(lambda updates, _: _orthogonalised(updates))),
    )


def _orthogonalised(updates: Weights) -> Weights:
    """Matrices of one shape are stacked, so that XLA compiles one loop for all of them."""
    groups = collections.defaultdict(list)
    for name, update in updates.items():
        if not isinstance(update, optax.MaskedNode):
            groups[update.shape].append(name)
    result = dict(updates)
    for shape, names in groups.items():
        stack = _shared_out(jnp.stack([updates[name] for name in names]))
        result |= zip(names, stack * (_ADAM_RMS * max(shape) ** 0.5), strict=True)
    return result


def _shared_out(stack: Float[Array, "n rows columns"]) -> Float[Array, "n rows columns"]:
    """Each device takes some of the matrices, rather than all repeating the same work."""
    spec = activation_spec(stack.shape)
    if spec is None:
        return _newton_schulz(stack)
    result = _newton_schulz(jax.lax.with_sharding_constraint(stack, spec))
    return jax.lax.with_sharding_constraint(
        jax.lax.with_sharding_constraint(result, spec), PartitionSpec()
    )


def _newton_schulz(stack: Float[Array, "n rows columns"]) -> Float[Array, "n rows columns"]:
    # Without momentum of its own, Optax's Muon is its orthogonalisation alone.
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=axes)
    return muon.update(stack, muon.init(stack))[0]
