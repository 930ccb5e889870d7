"""The TPU's kernel. Elsewhere it runs in Pallas's interpreter.

`planning` sizes its blocks, and `arranging` lays out its operands, which `tiles` spreads over the
scores. `forward` and `backward` are the kernels, which `grid` runs.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attn_jax.ops.backends.pallas.recipe import Recipe
from attn_jax.ops.backends.pallas.shapes import Sizes
from attn_jax.ops.backends.pallas.tpu import planning
from attn_jax.ops.backends.pallas.tpu.arranging import laid_out
from attn_jax.ops.backends.pallas.tpu.layouts import LANES
from attn_jax.ops.backends.pallas.tpu.planning import Plan

BLOCK = LANES


def check(recipe: Recipe, sizes: Sizes) -> None:
    planning.fitting_tilings(recipe, _in_its_types(sizes))


def plan_for(recipe: Recipe, sizes: Sizes, occupied: np.ndarray, dropout_rate: float) -> Plan:
    return planning.plan_for(recipe, _in_its_types(sizes), occupied, dropout_rate)


def attend(plan: Plan, q: Array, k: Array, v: Array, *values: Array) -> tuple[Array, Array]:
    """On one device: the output `[rows, query, heads, d_v]`, and the log-sum-exp `[rows, heads, query]`."""
    from attn_jax.ops.backends.pallas.tpu.kernel import attend_laid_out  # Pallas is slow to import

    arrays = [*(x.swapaxes(1, 2) for x in (q, k, v)), *values[: len(plan.recipe.operands)]]
    pairs = zip(arrays, plan.inputs, strict=True)
    out, lse = attend_laid_out(plan, *(laid_out(*each, plan.tiling) for each in pairs))
    return out[:, :, : v.shape[-1], : q.shape[1]].transpose(0, 3, 1, 2), lse[:, :, 0, : q.shape[1]]


def _in_its_types(sizes: Sizes) -> Sizes:
    return sizes._replace(dtype=jnp.bfloat16 if sizes.dtype == jnp.bfloat16 else jnp.float32)
