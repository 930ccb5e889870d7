"""Attention on a mesh: each device takes some examples, heads and queries, and gathers their keys."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from attn_jax.ops import layout
from attn_jax.ops.backends import blockwise, pallas, reference
from attn_jax.ops.backends.closures import closed_over, with_stand_ins
from attn_jax.ops.backends.placement import placed_like
from attn_jax.ops.backends.problem import Problem, Result, Shard
from attn_jax.ops.backends.splits import Axes, Split, split_of
from attn_jax.ops.backends.tiling import tiles_for
from attn_jax.ops.masks import Mask, map_parts, parts
from attn_jax.ops.views import At

# These depend on where in the whole a shard lies, which a kernel is not told.
_PLACED = {"predicates", "score", "dropout"}


def obstacle(problem: Problem, backend: Any) -> str | None:
    """Why the back end, a module, cannot do this job on its mesh, if it cannot."""
    split = None if backend in (reference, blockwise) else split_of(problem)
    if split is not None and (split.by_length or split.queries) and not _is_own(split, backend):
        return "it takes no sequence that is split over devices"
    return None


def attend(problem: Problem, backend: Any) -> Result:
    """With that back end, on whatever devices. The output and the gradients lie as the inputs do."""
    split = split_of(problem)
    if split is None or _is_own(split, backend):
        return backend.attend(problem)
    q = problem.q
    if split.guessed:
        given = {"q": q, "k": problem.k, "v": problem.v}
        problem = problem.replace(**{name: placed_like(x, x) for name, x in given.items()})
    # The compiler splits whole arrays of scores well by itself, but neither loops nor kernels.
    kernel = split.guessed and backend is not reference and not problem.features & _PLACED
    by_hand = split.by_length or backend is blockwise or kernel
    out, lse = _in_shards(problem, split, backend) if by_hand else backend.attend(problem)
    if split.guessed:
        wider = [(0, size - own, 0) for size, own in zip(out.shape, q.shape, strict=True)]
        out = placed_like(out, jax.lax.pad(q, jnp.zeros((), q.dtype), wider))
        lse = None if lse is None else placed_like(lse, q[..., 0].mT.astype(lse.dtype))
    return out, lse


def _is_own(split: Split, backend: Any) -> bool:
    """Our kernel shares out the runner's meshes by itself, rows that are split along their length too."""
    return (
        backend is pallas
        and layout.is_ours(split.mesh)
        and split.queries == (layout.SEQUENCE_AXIS,)
    )


def _in_shards(problem: Problem, split: Split, backend: Any) -> Result:
    shards, whole = split.size(split.queries), Shard.whole(problem)
    devices = split.size(sum(split.batch, split.queries + split.heads))
    tiling = tiles_for(problem, shards, devices) if backend is blockwise else None
    key_axes = split.queries if problem.keys % shards == 0 else ()
    key_heads = split.heads if problem.k.shape[-2] % split.size(split.heads) == 0 else ()
    closed = _closed_over(problem)

    def on_one_device(q: Array, k: Array, v: Array, *rest: Any) -> Result:
        mask, bias, batch, head, (key, corners, stand_ins) = rest
        if key_axes:
            k, v = (jax.lax.all_gather(x, key_axes, axis=x.ndim - 3, tiled=True) for x in (k, v))
        if key_heads != split.heads:
            k, v = (jnp.take(x, head.ravel() // problem.group, axis=-2) for x in (k, v))
        number = jax.lax.axis_index(split.queries) if split.queries else 0
        shard = Shard(whole.of, batch, head, number, number * q.shape[-3])
        local = problem.replace(q=q, k=k, v=v, mask=mask, bias=bias, key=key)
        if closed:
            by_id = dict(zip(map(id, closed), stand_ins, strict=True))
            local = _map_functions(lambda function: with_stand_ins(function, by_id), local)
        if tiling is not None:
            return blockwise.attend_shard(local, shard, tiling._replace(corners=corners))
        if backend is reference:
            return reference.attend_shard(local, shard)
        # A kernel may want the offset as it was, a Python integer.
        offset = problem.mask.offset if isinstance(problem.mask.offset, int) else mask.offset
        return backend.attend(local.replace(mask=dataclasses.replace(mask, offset=offset)))

    q_spec = _spec(problem.q, *split.batch, split.queries, split.heads, ())
    k_spec = _spec(problem.k, *split.batch, key_axes, key_heads, ())
    lse_spec = PartitionSpec(*q_spec[:-3], q_spec[-2], q_spec[-3])
    out_specs = q_spec, lse_spec if problem.wants_lse else None
    pairs = problem.bias, whole.batch, whole.head
    shared = problem.key, tiling and tiling.corners, closed
    specs: tuple = q_spec, k_spec, k_spec, _mask_specs(problem.mask, split)
    specs += (
        *(_pairs_spec(x, split) for x in pairs),
        jax.tree.map(lambda _: PartitionSpec(), shared),
    )

    @jax.jit  # else an eager `shard_map` would go one operation at a time
    def run(*inputs: Any) -> Result:
        if split.mesh.explicit_axes:
            inputs = jax.tree.map(lambda x, spec: _resharded(x, spec, split.mesh), inputs, specs)
        return jax.shard_map(
            on_one_device, mesh=split.mesh, in_specs=specs, out_specs=out_specs, check_vma=False
        )(*inputs)

    return run(problem.q, problem.k, problem.v, problem.mask, *pairs, shared)


def _closed_over(problem: Problem) -> list[Array]:
    """The arrays on a mesh that the score function and the predicates close over."""
    one = (1,) * (len(problem.leading) + 2)
    at = At(*[jnp.zeros(one, jnp.int32)] * len(At._fields))
    found = [x for part in parts(problem.mask) for f in part.predicates for x in closed_over(f, at)]
    found += [] if problem.score is None else closed_over(problem.score, jnp.zeros(one), at)
    return list({id(x): x for x in found if not jax.typeof(x).sharding.mesh.empty}.values())


def _map_functions(change: Callable[[Any], Any], problem: Problem) -> Problem:
    def of_part(part: Mask) -> Mask:
        return dataclasses.replace(part, predicates=tuple(map(change, part.predicates)))

    score = problem.score and change(problem.score)
    return problem.replace(mask=map_parts(of_part, problem.mask), score=score)


def _spec(x: Any, *axes: Axes) -> Any:
    """For `x`, which broadcasts against an array with these axes."""
    if x is None:
        return None
    shape = jnp.shape(x)
    pairs = zip(shape, axes[len(axes) - len(shape) :], strict=True)
    return PartitionSpec(*(names if names and size > 1 else None for size, names in pairs))


def _pairs_spec(x: Any, split: Split) -> Any:
    return _spec(x, *split.batch, split.heads, split.queries, ())


def _mask_specs(mask: Mask, split: Split) -> Mask:
    def of_sides(sides: Sequence[Array]) -> Any:
        return _spec(sides[0], *split.batch, split.queries), _spec(sides[1], *split.batch, ())

    def of_part(part: Mask) -> Mask:
        return dataclasses.replace(
            part,
            offset=_spec(part.offset),
            valid=_spec(part.valid, *split.batch, ()),
            segments=tuple(map(of_sides, part.segments)),
            arrays=tuple(_pairs_spec(array, split) for array in part.arrays),
            positions=part.positions and of_sides(part.positions),
        )

    return map_parts(of_part, mask)


def _resharded(x: Array, spec: PartitionSpec, mesh: AbstractMesh) -> Array:
    """Along Explicit axes, where `shard_map` moves nothing by itself."""
    named = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    kept = (tuple(axis for axis in axes if axis in mesh.explicit_axes) or None for axes in named)
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*kept)))
