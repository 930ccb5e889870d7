"""Arranges devices along the axes `data`, `fsdp`, `tensor` and, if it is asked for, `sequence`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from attn_jax.config import MeshConfig, ModelConfig
from attn_jax.errors import UserError
from attn_jax.ops.layout import BATCH_AXES, MESH_AXES, SEQUENCE_AXIS

Shape = tuple[int, ...]
AnyMesh = Any
"""A `Mesh`, or for devices that only a plan knows of, an `AbstractMesh`."""


def make_mesh(
    config: MeshConfig, model: ModelConfig, *, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh of all the devices. One that cannot be is refused, with the nearest that can.

    Between TPU slices the network is slow, so `data` spans them, then `fsdp`, and the others never.
    """
    devices = jax.devices() if devices is None else devices
    shape = mesh_shape(config, model, len(devices), slices := count_slices(devices))
    if slices > 1:
        across = _across_slices(shape, slices)
        within = [size // parts for size, parts in zip(shape, across, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, axis_names(shape), axis_types=(AxisType.Auto,) * len(shape))


def abstract_mesh(
    config: MeshConfig, model: ModelConfig, device: AbstractDevice, count: int, slices: int = 1
) -> AbstractMesh:
    """For devices that there is no compiler for."""
    shape = mesh_shape(config, model, count, slices)
    auto = (AxisType.Auto,) * len(shape)
    return AbstractMesh(shape, axis_names(shape), auto, abstract_device=device)


def axis_names(shape: Sequence[int]) -> tuple[str, ...]:
    return (*MESH_AXES, SEQUENCE_AXIS)[: len(shape)]


def mesh_shape(config: MeshConfig, model: ModelConfig, count: int, slices: int) -> Shape:
    shape = (
        config.data or max(1, count // (config.fsdp * config.tensor * config.sequence)),
        config.fsdp,
        config.tensor,
        *[config.sequence] * (config.sequence > 1),
    )
    if problem := _problem(shape, count, slices, model):
        nearest = min(
            possible_shapes(count, slices, model),
            key=lambda other: sum(abs(math.log(other[i] / shape[i])) for i in (1, 2)),
        )
        cure = as_overrides((*nearest, 1)[: len(shape)])
        raise UserError(f"This mesh does not fit: {problem}. Try {cure}.")
    return shape


def count_slices(devices: Sequence[Any]) -> int:
    """Of a TPU. JAX orders GPUs by host, which already keeps `tensor` within one."""
    tpus = (device for device in devices if getattr(device, "platform", None) == "tpu")
    return len({getattr(device, "slice_index", 0) for device in tpus}) or 1


def count_islands(devices: Sequence[Any]) -> int:
    """Groups of devices with fast links among them: slices of a TPU, or hosts of GPUs."""
    on_tpu = devices[0].platform == "tpu"
    return count_slices(devices) if on_tpu else len({each.process_index for each in devices})


def possible_shapes(count: int, slices: int, model: ModelConfig) -> list[Shape]:
    """Every (data, fsdp, tensor) that suits this many devices and this model."""
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    shapes = [(count // (fsdp * tensor), fsdp, tensor) for tensor in divisors for fsdp in divisors]
    return [shape for shape in shapes if not _problem(shape, count, slices, model)]


def as_overrides(shape: Sequence[int]) -> str:
    return " ".join(
        f"mesh.{axis}={size}" for axis, size in zip(axis_names(shape), shape, strict=True)
    )


def whole_rows(rows: int, mesh: Mesh) -> int:
    """`rows`, rounded up to a number that the mesh can divide."""
    return rows + -rows % math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def _across_slices(shape: Shape, slices: int) -> Shape:
    data = math.gcd(shape[0], slices)
    return data, slices // data, *[1] * (len(shape) - 2)


def _problem(shape: Shape, count: int, slices: int, model: ModelConfig) -> str | None:
    _, fsdp, tensor, *sequence = shape
    if math.prod(shape) != count:
        return f"{' × '.join(map(str, shape))} is not the number of devices, {count}"
    if fsdp % _across_slices(shape, slices)[1]:
        inner = f"mesh.tensor={tensor}" + "".join(f" × mesh.sequence={size}" for size in sequence)
        return f"{inner} does not divide the {count // slices} devices of a slice"
    sizes = {("d_model", "fsdp"): fsdp, ("heads", "tensor"): tensor, ("d_ff", "tensor"): tensor}
    for (key, axis), size in sizes.items():
        if getattr(model, key) % size:
            return f"mesh.{axis}={size} does not divide model.{key}={getattr(model, key)}"
    return None
