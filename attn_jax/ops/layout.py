"""How the activations of the computation being traced are split over its mesh."""

import math

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

BATCH_AXES = ("data", "fsdp")
TENSOR_AXIS = "tensor"
MESH_AXES = (*BATCH_AXES, TENSOR_AXIS)


def activation_spec(shape: tuple[int, ...], tensor_axis: int | None = None) -> PartitionSpec | None:
    """Axis 0 over the batch axes and `tensor_axis` over `tensor`, wherever they divide.

    None outside a mesh of ours with several devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names != MESH_AXES or mesh.size == 1 or not mesh.are_all_axes_auto:
        return None
    spec: list[tuple[str, ...] | str | None] = [None] * len(shape)
    if shape[0] % math.prod(mesh.shape[axis] for axis in BATCH_AXES) == 0:
        spec[0] = BATCH_AXES
    if tensor_axis is not None and shape[tensor_axis] % mesh.shape[TENSOR_AXIS] == 0:
        spec[tensor_axis] = TENSOR_AXIS
    return PartitionSpec(*spec)


def constrain(x: Array, tensor_axis: int | None = None) -> Array:
    """Pins an activation's layout, so that XLA gathers weights rather than moving the batch."""
    spec = activation_spec(x.shape, tensor_axis)
    return x if spec is None else jax.lax.with_sharding_constraint(x, spec)
