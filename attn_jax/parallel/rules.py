"""All sharding rules: which axis of the mesh splits which axis of which weight."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from attn_jax.ops.device import device_of
from attn_jax.ops.layout import BATCH_AXES

# `fsdp` splits d_model. `tensor` splits the heads, the feed-forward width and the vocabulary, so
# that each sub-layer needs one sum across it.
RULES = {"embed": "fsdp", "heads": "tensor", "mlp": "tensor", "vocab": "tensor"}
WORTH_SHARING = 2**18  # numbers
# A dictionary of named weights has lost its axes. Where none are given, these stand in for them.
_AXES_BY_NAME = {
    r"\.(query|key|value|expand|gate)\.kernel$": ("embed", "mlp"),
    r"\.(query|key|value|expand|gate)\.bias$": ("mlp",),
    r"\.(output|contract)\.kernel$|embedding\.table$": ("mlp", "embed"),
    r"(position|type)_table$": (None, "embed"),
}


def weight_shardings(
    weights: Any, mesh: Mesh, *, axes: Mapping[str, tuple[str | None, ...]] | None = None
) -> Any:
    """A sharding for each array of a model, of named weights, or of an optimizer's state.

    A weight's logical axes decide. A matrix without any is split over `fsdp` along its longest axis
    that divides. An axis that does not divide is copied to every device.

    Args:
        axes: For named weights, and an optimizer's state for them: the model's `weight_axes`.

    Returns:
        A tree like `weights`, of `NamedSharding`s.
    """

    def shardings(path: tuple, part: Any) -> Any:
        logical, name = (
            getattr(part, "logical_axes", None),
            getattr(path[-1], "key", "") if path else "",
        )
        if logical is None and axes is not None:
            logical = next(
                filter(None, (axes.get(getattr(step, "key", "")) for step in path)), None
            )
        elif logical is None and isinstance(name, str):
            logical = next(
                (found for end, found in _AXES_BY_NAME.items() if re.search(end, name)), None
            )
        return jax.tree.map(
            lambda leaf: NamedSharding(mesh, _spec(logical, leaf.shape, mesh)), part
        )

    return jax.tree.map_with_path(shardings, weights, is_leaf=lambda p: isinstance(p, nnx.Variable))


def _spec(
    logical: tuple[str | None, ...] | None, shape: tuple[int, ...], mesh: Mesh
) -> PartitionSpec:
    if logical is None or len(logical) != len(shape):
        dividing = [axis for axis, size in enumerate(shape) if size % mesh.shape["fsdp"] == 0]
        longest = max(dividing, key=shape.__getitem__, default=None)
        logical = tuple("embed" if axis == longest else None for axis in range(len(shape)))
    spec: list[str | None] = []
    for name, size in zip(logical, shape, strict=True):
        axis = RULES.get(name or "")
        # Gathering a vector would cost more than keeping it.
        wanted = axis and axis not in spec and (len(shape) > 1 or axis != "fsdp")
        spec.append(axis if wanted and size % mesh.shape[axis] == 0 else None)
    return PartitionSpec(*spec)


def shared_among_cores(state: Any, mesh: Mesh) -> Any:
    """Cores have one memory, so each keeps and updates only a part of an optimizer's large arrays."""

    def sharding(leaf: Any) -> NamedSharding:
        large = leaf.size >= WORTH_SHARING and leaf.shape[0] % mesh.size == 0
        return batch_sharding(mesh) if large else replicated(mesh)

    return jax.tree.map(sharding, state)


def batch_sharding(mesh: Mesh, *, axis: int = 0) -> NamedSharding:
    """Rows, along `axis`, are split over `data` and `fsdp`."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, BATCH_AXES))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def place(arrays: Any, shardings: Any) -> Any:
    """Puts NumPy arrays, of which every host has the same, on the devices. No host waits for another."""

    def put(sharding: NamedSharding, array: Any) -> jax.Array:
        array = np.asarray(array)
        if sharding.is_fully_replicated and device_of(sharding.mesh).shares_host_memory:
            array = _aligned(array)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return _each_array(put, arrays, shardings)


def described(arrays: Any, shardings: Any) -> Any:
    """As `place`, but only the shapes, types and shardings."""

    def describe(sharding: NamedSharding, array: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)

    return _each_array(describe, arrays, shardings)


def _each_array(function: Callable[[NamedSharding, Any], Any], arrays: Any, shardings: Any) -> Any:
    """One sharding may stand for a whole branch of `arrays`."""
    return jax.tree.map(
        lambda sharding, branch: jax.tree.map(functools.partial(function, sharding), branch),
        shardings,
        arrays,
    )


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that XLA's CPU devices can all use where it lies, rather than each making its own."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
