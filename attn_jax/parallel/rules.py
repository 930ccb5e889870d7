"""All sharding rules: which axis of the mesh splits which axis of which weight."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from attn_jax.ops.layout import BATCH_AXES
from attn_jax.parallel.mesh import is_cpu

# `fsdp` splits d_model. `tensor` splits the heads, the feed-forward width and the vocabulary, so
# that each sub-layer needs one sum across it. The first rule to match the end of a name applies.
RULES: dict[str, tuple[str | None, ...]] = {
    r"\.(query|key|value|expand|gate)\.kernel": ("fsdp", "tensor"),
    r"\.(query|key|value|expand|gate)\.bias": ("tensor",),
    r"\.(output|contract)\.kernel": ("tensor", "fsdp"),
    r"embedding\.table": ("tensor", "fsdp"),
    r"(position|type)_table": (None, "fsdp"),
    r"\.kernel": ("fsdp", None),
}
_WORTH_SHARING = 2**18  # numbers


def weight_shardings(weights: Any, mesh: Mesh) -> Any:
    """A sharding for each array of a model, of named weights, or of an optimizer's state.

    What no rule covers, and an axis that does not divide, is copied to every device.
    """

    def sharding(path: tuple, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        axes = next((axes for end, axes in RULES.items() if re.search(f"{end}$", name)), ())
        pairs = zip(axes, leaf.shape, strict=True) if len(axes) == len(leaf.shape) else ()
        spec = [axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in pairs]
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map_with_path(sharding, weights)


def shared_among_cores(state: Any, mesh: Mesh) -> Any:
    """Cores have one memory, so each keeps and updates only a part of an optimizer's large arrays."""

    def sharding(leaf: Any) -> NamedSharding:
        large = leaf.size >= _WORTH_SHARING and leaf.shape[0] % mesh.size == 0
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
        if sharding.is_fully_replicated and is_cpu(sharding.mesh):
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
