"""Arranges devices along the axes `data`, `fsdp` and `tensor`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from attn_jax.config import MeshConfig, ModelConfig
from attn_jax.errors import UserError
from attn_jax.ops.layout import BATCH_AXES, MESH_AXES


def make_mesh(
    config: MeshConfig, model: ModelConfig, *, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh of all the devices. One that cannot be is refused, with the nearest that can."""
    devices = jax.devices() if devices is None else devices
    count, others = len(devices), config.fsdp * config.tensor
    shape = (config.data or max(1, count // others), config.fsdp, config.tensor)
    if problem := _problem(shape, count, model):
        nearest = min(
            possible_shapes(count, model),
            key=lambda other: sum(abs(math.log(other[i] / shape[i])) for i in (1, 2)),
        )
        raise UserError(f"This mesh does not fit: {problem}. Try {as_overrides(nearest)}.")
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def possible_shapes(count: int, model: ModelConfig) -> list[tuple[int, int, int]]:
    """Every (data, fsdp, tensor) that suits this many devices and this model."""
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    shapes = [(count // (fsdp * tensor), fsdp, tensor) for tensor in divisors for fsdp in divisors]
    return [shape for shape in shapes if not _problem(shape, count, model)]


def as_overrides(shape: Sequence[int]) -> str:
    return " ".join(f"mesh.{axis}={size}" for axis, size in zip(MESH_AXES, shape, strict=True))


def whole_rows(rows: int, mesh: Mesh) -> int:
    """`rows`, rounded up to a number that the mesh can divide."""
    return rows + -rows % math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def _problem(shape: tuple[int, int, int], count: int, model: ModelConfig) -> str | None:
    data, fsdp, tensor = shape
    if data * fsdp * tensor != count:
        return f"{data} × {fsdp} × {tensor} is not the number of devices, {count}"
    sizes = {("d_model", "fsdp"): fsdp, ("heads", "tensor"): tensor, ("d_ff", "tensor"): tensor}
    for (key, axis), size in sizes.items():
        if getattr(model, key) % size:
            return f"mesh.{axis}={size} does not divide model.{key}={getattr(model, key)}"
    return None


def is_cpu(mesh: Any) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")
