"""While layers train as a scan, their weights and moments lie stacked on the devices.

The optimizer is then compiled once for all layers, and a step copies no weights into a stack. Whatever
leaves the loop, such as a checkpoint, has each weight under its own name.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from attn_jax.models.weights import Weights

_ALL = "*"  # in a stack's name, in place of a layer's number


def own_rank(name: str, weight: Any) -> int:
    """Of one layer's weight."""
    return weight.ndim - (_ALL in name)


@dataclasses.dataclass(frozen=True)
class Stacking:
    """Its methods take any tree in which dictionaries hold arrays by the names of weights."""

    groups: Mapping[str, list[str]]
    """For each stack, its weights in the order of their layers."""

    @classmethod
    def of(cls, weights: Weights, lists: Collection[str], apart: Collection[str]) -> "Stacking":
        """For the layers in these `lists`, such as `encoder.layers`. No stack mixes in those `apart`."""
        found = collections.defaultdict[str, dict[int, str]](dict)
        for name in weights:
            if (match := re.fullmatch(r"(.+?)\.(\d+)\.(.+)", name)) and match[1] in lists:
                found[f"{match[1]}.{_ALL}.{match[3]}"][int(match[2])] = name
        groups = {stack: [own[n] for n in sorted(own)] for stack, own in found.items()}
        return cls(
            {
                stack: names
                for stack, names in groups.items()
                if len({(weights[name].shape, name in apart) for name in names}) == 1
            }
        )

    def stacked(self, tree: Any) -> Any:
        """Of arrays, which it uses up one stack at a time, or of their shapes and shardings."""

        def convert(weights: Weights) -> Weights:
            for stack, names in self.groups.items():
                if names[0] in weights:
                    weights[stack] = _stack([weights.pop(name) for name in names])
            return weights

        return self._each_dictionary(convert, tree)

    def unstacked(self, tree: Any) -> Any:
        """The reverse, which uses its arrays up likewise."""
        return self._each_dictionary(functools.partial(self._parted, _unstack), tree)

    def named(self, weights: Weights) -> Weights:
        """Under `jit`, where XLA cancels this against the stacking of a scan over layers."""
        return self._parted(jnp.unstack, dict(weights))

    def _parted(self, unstack: Callable[[Any], Any], weights: Weights) -> Weights:
        for stack in filter(weights.__contains__, self.groups):
            weights.update(zip(self.groups[stack], unstack(weights.pop(stack)), strict=True))
        return weights

    def _each_dictionary(self, convert: Callable[[Weights], Weights], tree: Any) -> Any:
        names = {*self.groups, *(names[0] for names in self.groups.values())}

        def is_weights(part: Any) -> bool:
            return isinstance(part, dict) and not names.isdisjoint(part)

        return jax.tree.map(
            lambda part: convert(dict(part)) if is_weights(part) else part, tree, is_leaf=is_weights
        )


def _stack(arrays: list[Any]) -> Any:
    first = arrays[0]
    sharding = NamedSharding(first.sharding.mesh, PartitionSpec(None, *first.sharding.spec))
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((len(arrays), *first.shape), first.dtype, sharding=sharding)
    return _in_place_of(arrays, _compiled(jnp.stack, sharding)(arrays))


def _unstack(array: jax.Array) -> list[jax.Array]:
    sharding: Any = array.sharding
    each = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[1:]))
    return _in_place_of([array], _compiled(jnp.unstack, each)(array))


@functools.cache
def _compiled(function: Callable[[Any], Any], sharding: NamedSharding) -> Callable[[Any], Any]:
    return jax.jit(function, out_shardings=sharding)


def _in_place_of(old: list[jax.Array], new: Any) -> Any:
    """So that a device never holds the state twice."""
    jax.block_until_ready(new)
    for array in old:
        array.delete()
    return new
