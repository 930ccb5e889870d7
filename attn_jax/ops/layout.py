"""How the activations of the computation being traced are split over its mesh."""

import math

import jax
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array

BATCH_AXES = ("data", "fsdp")
TENSOR_AXIS = "tensor"
MESH_AXES = (*BATCH_AXES, TENSOR_AXIS)
SEQUENCE_AXIS = "sequence"
"""A fourth axis, which a mesh has only if it splits rows along their length."""


def is_ours(mesh: AbstractMesh) -> bool:
    return mesh.axis_names in (MESH_AXES, (*MESH_AXES, SEQUENCE_AXIS)) and mesh.are_all_axes_auto


def activation_spec(shape: tuple[int, ...], tensor_axis: int | None = None) -> PartitionSpec | None:
    """Axis 0 over the batch axes and `tensor_axis` over `tensor`, wherever they divide.

    None outside a mesh of ours with several devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size == 1 or not is_ours(mesh):
        return None
    spec: list[tuple[str, ...] | str | None] = [None] * len(shape)
    if shape[0] % math.prod(mesh.shape[axis] for axis in BATCH_AXES) == 0:
        spec[0] = BATCH_AXES
    if tensor_axis is not None and shape[tensor_axis] % mesh.shape[TENSOR_AXIS] == 0:
        spec[tensor_axis] = TENSOR_AXIS
    return PartitionSpec(*spec)


def constrain(x: Array, tensor_axis: int | None = None) -> Array:
    """Pins an activation's layout, so that XLA gathers weights rather than moving the batch."""
    if (spec := activation_spec(x.shape, tensor_axis)) is None:
        return x
    parts = jax.sharding.get_abstract_mesh().shape.get(SEQUENCE_AXIS)
    if parts and x.ndim > 2 and spec[1] is None and x.shape[1] % parts == 0:
        spec = PartitionSpec(spec[0], SEQUENCE_AXIS, *spec[2:])
    return jax.lax.with_sharding_constraint(x, spec)
