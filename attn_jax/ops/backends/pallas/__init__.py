"""Our own TPU kernel, for any score function and mask. Off a TPU it runs in Pallas's interpreter.

`pairwise` traces what happens to one score, and `recipe` divides that between XLA (`operands`) and
the kernel (`tiles`). `sparsity` finds the blocks to skip, and `planning` sizes them. `forward` and
`backward` are the kernels, which `grid` runs.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from attn_jax.ops import layout
from attn_jax.ops.backends.pallas.layouts import round_up
from attn_jax.ops.backends.pallas.operands import laid_out, values_of
from attn_jax.ops.backends.pallas.pairwise import Pairwise, pairwise_of
from attn_jax.ops.backends.pallas.planning import Plan, Sizes, fitting_tilings, plan_for
from attn_jax.ops.backends.pallas.programs import Unfit
from attn_jax.ops.backends.pallas.recipe import recipe_for
from attn_jax.ops.backends.pallas.sparsity import occupied_blocks
from attn_jax.ops.backends.problem import Problem, Result
from attn_jax.ops.device import current_device

UNDERSTANDS = {"causal", "window", "offset", "valid", "segments", "arrays"}
UNDERSTANDS |= {"predicates", "either", "excluded"}
UNDERSTANDS |= {"bias", "score", "dropout", "lse", "grouped heads"}
_HEAD_MULTIPLE = 64


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot do this job, if it cannot. It only traces scalars."""
    if current_device().platform == "gpu":
        return "it runs on a TPU (or, slowly, in an interpreter on the CPU)"
    if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return "a TPU has no 64-bit numbers, and jax_enable_x64 is set"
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
        fitting_tilings(recipe_for(pairwise_of(problem)), _sizes(problem))
    except Unfit as why:
        return str(why)
    return None


def plan(problem: Problem) -> Plan:
    """The blocks that one device would compute, and their sizes."""
    return _plan(problem, pairwise_of(problem))


def attend(problem: Problem) -> Result:
    from attn_jax.ops.backends.pallas.kernel import attend_laid_out  # Pallas is slow to import

    pair = pairwise_of(problem)
    chosen = _plan(problem, pair)
    q, k, v = (problem.flatten(x, 3).swapaxes(1, 2) for x in (problem.q, problem.k, problem.v))
    k, v = (jnp.repeat(x, _copies_of_key_heads(problem), axis=1) for x in (k, v))
    values = [q, k, v, *(values_of(pair, operand) for operand in chosen.recipe.operands)]

    def on_one_device(*arrays: Array) -> tuple[Array, Array]:
        pairs = zip(arrays, chosen.inputs, strict=True)
        out, lse = attend_laid_out(chosen, *(laid_out(*each, chosen.tiling) for each in pairs))
        return out[:, :, : v.shape[-1], : problem.queries], lse[:, :, 0, : problem.queries]

    run: Any = on_one_device
    if (spec := _spec(problem)) is not None:
        # Indices are among the operands, so each device gets the global ones of its share.
        in_specs = tuple(
            PartitionSpec(*(spec[axis] if x.shape[axis] > 1 else None for axis in (0, 1)))
            for x in values
        )
        run = jax.shard_map(run, in_specs=in_specs, out_specs=(spec, spec), check_vma=False)
    out, lse = run(*values)
    out = out.transpose(0, 3, 1, 2).reshape(*problem.q.shape[:-1], -1).astype(problem.q.dtype)
    return out, lse.reshape(*problem.leading, -1) if problem.wants_lse else None


def _plan(problem: Problem, pair: Pairwise) -> Plan:
    recipe = recipe_for(pair)
    occupied = occupied_blocks(pair, recipe, problem.queries, problem.keys)
    return plan_for(recipe, _sizes(problem), occupied, problem.dropout_rate)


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
        queries=problem.queries,
        keys=problem.keys,
        d_k=round_up(problem.q.shape[-1], _HEAD_MULTIPLE),
        d_v=round_up(problem.v.shape[-1], _HEAD_MULTIPLE),
        dtype=jnp.bfloat16 if problem.q.dtype == jnp.bfloat16 else jnp.float32,
    )
