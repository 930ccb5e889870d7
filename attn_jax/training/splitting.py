"""The update, split over the devices of `data` so that none repeats another's (Xu et al., 2020).

Each keeps a part of the weights and of their moments. A step gathers the weights once, and scatters
the sums of their gradients, which together sends as much as one all-reduce.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from attn_jax.models.weights import Weights
from attn_jax.parallel.rules import WORTH_SHARING

# These are rounded to the activations' precision wherever they are used, so they may travel in it.
_ROUNDED = re.compile(
    r"(en|de)coder\.layers\..*\.(query|key|value|output|expand|gate|contract)\.kernel"
)


def split(leaf: Any, sharding: NamedSharding) -> NamedSharding:
    """With `data` too along the first axis that divides, if the array is large enough to repay that."""
    sizes, spec = sharding.mesh.shape, [*sharding.spec, *[None] * (leaf.ndim - len(sharding.spec))]
    for axis, size in enumerate(
        sharding.shard_shape(leaf.shape) if leaf.size >= WORTH_SHARING else ()
    ):
        if size % sizes["data"] == 0:
            spec[axis] = (*jax.tree.leaves(spec[axis]), "data")
            return NamedSharding(sharding.mesh, PartitionSpec(*spec))
    return sharding


def whole(sharding: NamedSharding) -> NamedSharding:
    """The reverse of `split`."""
    spec = (
        tuple(name for name in jax.tree.leaves(axes) if name != "data") for axes in sharding.spec
    )
    return NamedSharding(sharding.mesh, PartitionSpec(*(axes or None for axes in spec)))


def share_kept(sharding: NamedSharding) -> float:
    """Of an array, on one device."""
    return 1 / math.prod(
        sharding.mesh.shape[name] for name in jax.tree.leaves(tuple(sharding.spec))
    )


class Splitting(NamedTuple):
    shardings: Mapping[str, NamedSharding] = {}
    """Of the weights that are split."""
    activations: DTypeLike = "float32"

    def travels_as(self, name: str) -> DTypeLike:
        return self.activations if _ROUNDED.fullmatch(name) else "float32"

    def gathered_bytes(self, shapes: Mapping[str, Any]) -> int:
        """Of the copies that a device holds during a step, beside its own parts."""
        return sum(
            math.prod(whole(sharding).shard_shape(shapes[name].shape))
            * jax.numpy.dtype(self.travels_as(name)).itemsize
            for name, sharding in self.shardings.items()
        )

    def gathered(self, weights: Weights) -> Weights:
        def gather(name: str, weight: jax.Array) -> jax.Array:
            with jax.named_scope("optimizer"):
                sent = weight.astype(self.travels_as(name))
                sent = jax.lax.with_sharding_constraint(sent, self.shardings[name])
            return jax.lax.with_sharding_constraint(sent, whole(self.shardings[name])).astype(
                weight.dtype
            )

        return weights | {name: gather(name, weights[name]) for name in self.shardings}

    def scattered(self, gradients: Weights) -> Weights:
        own = {name: gradients[name] for name in self.shardings}
        return gradients | jax.lax.with_sharding_constraint(own, dict(self.shardings))
