"""Our own kernels, for any score function and mask: one for a TPU, and one for a GPU.

They share a front end. `pairwise` traces what happens to one score, and `recipe` divides that between
XLA (`operands`) and the kernel (`elementwise`). `sparsity` finds the blocks to skip, and `ring` shares
out a row that is split over devices. The bodies are in `tpu/` and `gpu/`. A CPU interprets the TPU's.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from attn_jax.ops import layout
from attn_jax.ops.backends.pallas import gpu, ring, tpu
from attn_jax.ops.backends.pallas.operands import values_of
from attn_jax.ops.backends.pallas.pairwise import Pairwise, pairwise_of
from attn_jax.ops.backends.pallas.programs import Unfit
from attn_jax.ops.backends.pallas.recipe import Recipe, recipe_for
from attn_jax.ops.backends.pallas.shapes import Kind, Sizes, round_up
from attn_jax.ops.backends.pallas.sparsity import occupied_blocks
from attn_jax.ops.backends.problem import Problem, Result

UNDERSTANDS = {"causal", "window", "offset", "valid", "segments", "arrays"}
UNDERSTANDS |= {"predicates", "either", "excluded"}
UNDERSTANDS |= {"bias", "score", "dropout", "lse", "grouped heads"}
_HEAD_MULTIPLE = 64


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot do this job, if it cannot. It only traces scalars."""
    if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return "it has no 64-bit numbers, and jax_enable_x64 is set"
    if not (problem.q.size and problem.k.size and problem.v.size):
        return "an axis has length 0"
    if not 0 <= problem.dropout_rate < 1:
        return f"a dropout rate is at least 0 and below 1, not {problem.dropout_rate}"
    if not (_spec(problem) is not None or _is_on_one_device()):
        return (
            f"it needs a mesh with the Auto axes {layout.MESH_AXES}, or else to be inside a "
            "shard_map over all axes with check_vma=False"
        )
    try:
        _body().check(recipe_for(pairwise_of(problem)), _sizes(problem))
    except Unfit as why:
        return str(why)
    return None


def unavailable() -> str | None:
    """Why it can do no job at all on this device, with this JAX."""
    return gpu.unavailable() if gpu.is_meant() else None


def plan(problem: Problem) -> Any:
    """The blocks that one device would compute with its own keys, and their sizes."""
    return _plans(problem, pair := pairwise_of(problem), recipe_for(pair))[0]


def attend(problem: Problem) -> Result:
    pair, body, parts = pairwise_of(problem), _body(), _parts(problem)
    plans = _plans(problem, pair, recipe := recipe_for(pair))
    q, k, v = (problem.flatten(x, 3) for x in (problem.q, problem.k, problem.v))
    k, v = (jnp.repeat(x, _copies_of_key_heads(problem), axis=2) for x in (k, v))
    values = [values_of(pair, operand) for operand in recipe.operands]
    kinds = [operand.kind for operand in recipe.operands]
    # A body may skip the blocks in which no two of these are equal.
    for of_queries, of_keys in problem.mask.segments[:1]:
        values += [problem.flatten(of_queries, 1)[:, None, :, None]]
        values += [problem.flatten(of_keys, 1)[:, None, None]]
        kinds += [Kind.QUERIES, Kind.COLUMN]

    def on_one_device(q: Array, k: Array, v: Array, *values: Array) -> tuple[Array, Array]:
        if len(plans) == 1:
            return body.attend(plans[0], q, k, v, *values)
        return ring.attend(body, plans, q, k, v, list(zip(kinds, values, strict=True)))

    run: Any = on_one_device
    if (spec := _spec(problem)) is not None:
        # Indices are among the operands, so each device gets the global ones of its share.
        along = layout.SEQUENCE_AXIS if parts > 1 else None
        of_values = (
            PartitionSpec(
                *(spec[axis] if x.shape[axis] > 1 else None for axis in (0, 1)),
                along if kind in (Kind.QUERIES, Kind.PAIRS) and x.shape[2] > 1 else None,
            )
            for kind, x in zip(kinds, values, strict=True)
        )
        of_rows, of_lse = PartitionSpec(spec[0], along, spec[1]), PartitionSpec(*spec, along)
        specs: Any = {"in_specs": (*[of_rows] * 3, *of_values), "out_specs": (of_rows, of_lse)}
        run = jax.shard_map(run, **specs, check_vma=False)
    out, lse = run(q, k, v, *values)
    out = out.reshape(*problem.q.shape[:-1], -1).astype(problem.q.dtype)
    return out, lse.reshape(*problem.leading, -1) if problem.wants_lse else None


def _body() -> Any:
    return gpu if gpu.is_meant() else tpu


def _plans(problem: Problem, pair: Pairwise, recipe: Recipe) -> list[Any]:
    """For each turn of the ring, or None where no device has anything to do in it."""
    body, sizes = _body(), _sizes(problem)
    occupied = occupied_blocks(pair, recipe, problem.queries, problem.keys, body.BLOCK)
    turns = ring.occupied_by_turn(occupied, _parts(problem), sizes, body.BLOCK)
    return [
        body.plan_for(recipe, sizes, each, problem.dropout_rate) if each.any() or not n else None
        for n, each in enumerate(turns)
    ]


def _spec(problem: Problem) -> PartitionSpec | None:
    *batch, heads = problem.leading
    return layout.activation_spec((math.prod(batch), heads), tensor_axis=1)


def _is_on_one_device() -> bool:
    """And with arrays whose types do not say how they are spread, which Pallas would not follow."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.are_all_axes_auto:
        return mesh.size <= 1
    if not mesh.are_all_axes_manual:
        return False
    return not jax.typeof(jax.lax.axis_index(mesh.axis_names[0])).manual_axis_type.varying


def _shares(problem: Problem) -> tuple[int, int]:
    """Into how many parts the mesh splits the rows and the heads."""
    spec, sizes = _spec(problem) or (None, None), jax.sharding.get_abstract_mesh().shape
    rows = math.prod(sizes[axis] for axis in layout.BATCH_AXES) if spec[0] else 1
    return rows, sizes[layout.TENSOR_AXIS] if spec[1] else 1


def _parts(problem: Problem) -> int:
    """Into how many it splits the queries and the keys."""
    sizes = jax.sharding.get_abstract_mesh().shape if _spec(problem) is not None else {}
    parts = sizes.get(layout.SEQUENCE_AXIS, 1)
    return 1 if problem.queries % parts or problem.keys % parts else parts


def _copies_of_key_heads(problem: Problem) -> int:
    """Each device needs whole key heads, even if there are fewer than devices."""
    shares = _shares(problem)[1]
    return shares // math.gcd(shares, problem.k.shape[-2])


def _sizes(problem: Problem) -> Sizes:
    *batch, heads = problem.leading
    row_shares, head_shares = _shares(problem)
    return Sizes(
        rows=math.prod(batch) // row_shares,
        heads=heads // head_shares,
        key_heads=problem.k.shape[-2] * _copies_of_key_heads(problem) // head_shares,
        queries=problem.queries // _parts(problem),
        keys=problem.keys // _parts(problem),
        d_k=round_up(problem.q.shape[-1], _HEAD_MULTIPLE),
        d_v=round_up(problem.v.shape[-1], _HEAD_MULTIPLE),
        dtype=problem.q.dtype,
    )
