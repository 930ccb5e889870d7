"""Where the computation being traced will run, and how its activations are split there."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

BATCH_AXES = ("data", "fsdp")
TENSOR_AXIS = "tensor"
MESH_AXES = (*BATCH_AXES, TENSOR_AXIS)


def platform() -> str:
    """ "cpu", "gpu" or "tpu": that of the current mesh, which need not be attached, or JAX's own."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None:
        return jax.default_backend()
    kind = device.device_kind.lower()
    return "tpu" if kind.startswith("tpu") else "cpu" if kind == "cpu" else "gpu"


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


def per_token(vector: Array, x: Array) -> Array:
    """`vector`, for broadcasting against `x`.

    On a CPU it is spread out by an outer product. XLA makes a plain broadcast of that, but keeps its
    gradient a product, which is eight times as fast as its sum over several axes.
    """
    if platform() != "cpu":
        return vector
    ones = jnp.ones((math.prod(x.shape[:-1]), 1), vector.dtype)
    return (ones @ vector[None]).reshape(x.shape)


def left_product(rows: Array, x: Array) -> Array:
    """`x @ rows.T` in float32, with `rows` as the left factor, which a CPU need not repack."""
    flat = x.reshape(-1, x.shape[-1])
    product = jax.lax.dot_general(
        rows, flat, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
    )
    # Without the barrier, XLA would swap the factors back to spare the transpose.
    return jax.lax.optimization_barrier(product).T.reshape(*x.shape[:-1], len(rows))
