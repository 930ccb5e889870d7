"""The GPU's kernel, in Mosaic GPU.

A block of threads takes one walk (`walks`) over squares of 64 queries by 64 keys, whose operands
`arranging` lays out and `tiles` spreads. `kernels` has the passes, and `instructions` all that differs
between cards.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attn_jax.ops.backends.pallas import elementwise
from attn_jax.ops.backends.pallas.gpu.arranging import BLOCK, Plan, laid_out, padded
from attn_jax.ops.backends.pallas.gpu.walks import live_blocks
from attn_jax.ops.backends.pallas.programs import Unfit
from attn_jax.ops.backends.pallas.recipe import Recipe
from attn_jax.ops.backends.pallas.shapes import Kind, Sizes
from attn_jax.ops.device import current_device

OLDEST_JAX, _WIDEST = (0, 12, 1), 128
_LACKING = ("log1p", "pow", "floor", "ceil", "is_finite", "rem")
_MOST_IN_A_GRID = 2**16 - 1  # along CUDA's second and third axes
_interpreting = contextvars.ContextVar[Any]("interpreting", default=None)


@contextlib.contextmanager
def interpreted(capability: int = 9) -> Iterator[None]:
    """On a CPU, `backend="pallas"` traces this kernel, for such a card, and Pallas checks it for races."""
    before = _interpreting.set(capability)
    try:
        yield
    finally:
        _interpreting.reset(before)


def is_meant() -> bool:
    return current_device().platform == "gpu" or _interpreting.get() is not None


def check(recipe: Recipe, sizes: Sizes) -> None:
    if why := unavailable():
        raise Unfit(why)
    if sizes.dtype not in (jnp.bfloat16, jnp.float16):
        raise Unfit(f"on a GPU it takes bfloat16 or float16, not {jnp.dtype(sizes.dtype).name}")
    if max(sizes.d_k, sizes.d_v) > _WIDEST:
        raise Unfit(f"on a GPU it takes heads of up to {_WIDEST}")
    if (
        max(sizes.rows, sizes.heads, sizes.queries // BLOCK + sizes.keys // BLOCK)
        >= _MOST_IN_A_GRID
    ):
        raise Unfit(f"on a GPU it takes under {_MOST_IN_A_GRID:,} rows, heads or blocks of a row")
    if any(operand.kind is Kind.TABLE for operand in recipe.operands):
        raise Unfit(
            "on a GPU, a table that depends on both the query and the key must be indexed by "
            "at.query - at.key, without `positions` (or pass it as `bias`)"
        )
    for program in (recipe.forward, recipe.backward):
        elementwise.check(program, _LACKING)


def unavailable() -> str | None:
    """Why no job can run, on this JAX or on this card."""
    if tuple(jax.__version_info__[:3]) < OLDEST_JAX:
        return (
            f"on a GPU it needs JAX {'.'.join(map(str, OLDEST_JAX))}, which takes Python 3.12 or "
            f"later, and this is JAX {jax.__version__}"
        )
    if _capability() not in (8, 9, 10, 12):
        return "it needs an NVIDIA GPU from the A100 on"
    return None


def plan_for(recipe: Recipe, sizes: Sizes, occupied: np.ndarray, dropout_rate: float) -> Plan:
    return Plan(
        recipe, sizes, occupied, dropout_rate, _capability(), _interpreting.get() is not None
    )


def attend(plan: Plan, q: Array, k: Array, v: Array, *values: Array) -> tuple[Array, Array]:
    """On one device: the output `[rows, query, heads, d_v]`, and the log-sum-exp `[rows, heads, query]`."""
    from attn_jax.ops.backends.pallas.gpu.kernels import attend_laid_out  # Pallas is slow to import

    sizes, count = plan.sizes, len(plan.recipe.operands)
    operands = map(laid_out, values, plan.recipe.operands, [sizes] * count)
    arrays = padded(q, sizes.d_k), padded(k, sizes.d_k), padded(v, sizes.d_v), *operands
    out, lse = attend_laid_out(plan, live_blocks(plan, *values[count:]), *arrays)
    return out[:, : sizes.queries, :, : v.shape[-1]], lse[:, :, : sizes.queries]


def _capability() -> int:
    return _interpreting.get() or current_device().compute_capability
