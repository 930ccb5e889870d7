"""How a call of attention is shared among the devices of a mesh."""

import math
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh
from jaxtyping import Array

from attn_jax.ops import layout
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.masks import parts

Axes = tuple[str, ...]


class Split(NamedTuple):
    """The mesh's axes for each axis of the queries."""

    mesh: AbstractMesh
    batch: tuple[Axes, ...]
    queries: Axes
    heads: Axes
    guessed: bool = False
    """Under `jit`, an array does not tell how it lies along Auto axes."""
    by_length: bool = False
    """The queries or keys are known to be split along their length."""

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)


def split_of(problem: Problem) -> Split | None:
    """None on one device, and inside a `shard_map`."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in (problem.q, problem.k, problem.v)]
    mesh = next((each for each in meshes if not each.empty), None)
    if not (problem.q.size and problem.k.size):
        return None
    if mesh is None or mesh.size == 1 or mesh.manual_axes:
        return None
    *batch, queries, heads, _ = _known_axes(problem.q, mesh)
    if layout.is_ours(mesh) and not queries:
        return _of_the_runner(problem, mesh)
    keys = _known_axes(problem.k, mesh)[-3] + _known_axes(problem.v, mesh)[-3]
    split = Split(mesh, tuple(batch), queries, heads, by_length=bool(queries or keys))
    return _guess(problem, split) if isinstance(problem.q, jax.core.Tracer) else split


def _known_axes(x: Array, mesh: AbstractMesh) -> list[Axes]:
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    spec = [*getattr(sharding, "spec", ()), *[None] * x.ndim][: x.ndim]
    named = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    return [tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1) for axes in named]


def _of_the_runner(problem: Problem, mesh: AbstractMesh) -> Split:
    def dividing(size: int, *axes: str) -> Axes:
        count = math.prod(mesh.shape.get(axis, 1) for axis in axes)
        return axes if count > 1 and size % count == 0 else ()

    *sizes, heads = problem.leading
    batch = tuple(() if i else dividing(size, *layout.BATCH_AXES) for i, size in enumerate(sizes))
    queries = dividing(problem.queries, layout.SEQUENCE_AXIS)
    return Split(mesh, batch, queries, dividing(heads, layout.TENSOR_AXIS), by_length=bool(queries))


def _guess(problem: Problem, split: Split) -> Split:
    """Gives each Auto axis to the first that it divides of examples, key heads and queries.

    The first two need no keys gathered. If the inputs lie otherwise, devices exchange parts of them.
    """
    sizes = [*problem.leading[:-1], problem.k.shape[-2], problem.queries]
    axes, order = [*split.batch, split.heads, split.queries], list(range(len(sizes)))
    arrays = [problem.bias, *(array for part in parts(problem.mask) for array in part.arrays)]
    square = (problem.queries, problem.keys)
    if problem.is_long and any(x is not None and x.shape[-2:] == square for x in arrays):
        order.insert(0, order.pop())  # Such an array would else be whole on each device.
    for axis in split.mesh.auto_axes:
        for i in order:
            if sizes[i] % split.size((*axes[i], axis)) == 0:
                axes[i] += (axis,)
                break
    *batch, heads, queries = axes
    guessed = bool(split.mesh.auto_axes)
    return split._replace(batch=tuple(batch), heads=heads, queries=queries, guessed=guessed)
