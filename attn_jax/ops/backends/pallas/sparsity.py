"""Finds the blocks that a mask is certain to empty, by interval arithmetic on its program."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from attn_jax.ops.backends.pallas.operands import is_known, values_of
from attn_jax.ops.backends.pallas.pairwise import ALLOWED, Pairwise
from attn_jax.ops.backends.pallas.programs import type_of
from attn_jax.ops.backends.pallas.recipe import Operand, Recipe
from attn_jax.ops.backends.pallas.shapes import Kind

Bounds = tuple[Any, Any] | None
"""The least and greatest value in each block, with booleans as 0 and 1. None for any float."""


def occupied_blocks(
    pair: Pairwise, recipe: Recipe, queries: int, keys: int, side: int
) -> np.ndarray:
    """For each square of queries by keys, False if no example and no head has a pair there."""
    shape = (-(-queries // side), -(-keys // side))
    if shape == (1, 1):
        return np.ones(shape, bool)
    program = recipe.forward.giving(ALLOWED)
    used = program.used()

    def bounds(operand: Operand) -> Bounds:
        direct = operand.kind in (Kind.QUERIES, Kind.COLUMN, Kind.PAIRS) and not operand.is_float
        if not (operand.variable in used and direct and is_known(pair, operand)):
            return _anything(operand.variable.aval.dtype)
        values = np.asarray(values_of(pair, operand))
        least, greatest = (pooled(f, f.reduce(values, (0, 1)), side, side) for f in _EXTREMES)
        return least.astype(float), greatest.astype(float)

    # The trace and the mesh, which may have no devices, hold only in the thread that set them.
    with concurrent.futures.ThreadPoolExecutor(1) as untraced:
        arguments = [None, *untraced.map(bounds, recipe.operands)]
    ((_, possible),) = program.run_inline(arguments, _apply, _exactly)
    return np.broadcast_to(possible, shape) > 0


def pooled(function: np.ufunc, x: np.ndarray, height: int, width: int) -> np.ndarray:
    x = function.reduceat(x, np.arange(0, x.shape[0], height), axis=0)
    return function.reduceat(x, np.arange(0, x.shape[1], width), axis=1)


def _anything(dtype: Any) -> Bounds:
    if jnp.issubdtype(dtype, jnp.integer):
        return float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max)
    return (0.0, 1.0) if dtype == jnp.bool_ else None


def _exactly(literal: Any) -> Bounds:
    return _anything(literal.aval.dtype) and (float(literal.val), float(literal.val))


def _apply(equation: core.JaxprEqn, operands: list[Bounds]) -> list[Bounds]:
    name, dtype = equation.primitive.name, type_of(equation.outvars[0]).dtype
    whole = _anything(dtype)
    rule = _RULES.get(name) or (_LOGIC.get(name) if dtype == jnp.bool_ else None)
    if whole is None or rule is None or any(each is None for each in operands):
        return [whole]
    low, high = (np.asarray(bound, float) for bound in rule(*operands))
    wraps = (low < whole[0]) | (high > whole[1])
    return [(np.where(wraps, whole[0], low), np.where(wraps, whole[1], high))]


def _corners(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """For a function that is monotonic in each argument."""
    found = [function(x, y) for x in a for y in b]
    return tuple(functools.reduce(extreme, found) for extreme in _EXTREMES)


def _equal(a: Any, b: Any) -> Any:
    return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def _not(a: Any) -> Any:
    return 1 - a[1], 1 - a[0]


def _select(which: Any, no: Any, yes: Any) -> Any:
    ends = [[np.where(end, yes[side], no[side]) for end in which] for side in (0, 1)]
    return np.minimum(*ends[0]), np.maximum(*ends[1])


def _quotient(a: Any, b: Any) -> Any:
    low, high = _corners(lambda x, y: np.trunc(x / np.maximum(y, 1)), a, b)
    return np.where(b[0] > 0, low, -np.inf), high


def _monotonic(**functions: Any) -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(_corners, function) for name, function in functions.items()}


_EXTREMES = (np.minimum, np.maximum)
_LOGIC = {"not": _not, **_monotonic(**{"and": np.minimum, "or": np.maximum})}
_RULES: dict[str, Callable[..., Any]] = {
    **_monotonic(add=np.add, sub=np.subtract, mul=np.multiply, min=np.minimum, max=np.maximum),
    **_monotonic(lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])),
    "div": _quotient,
    "select_n": _select,
    **dict.fromkeys(("convert_element_type", "broadcast_in_dim", "stage", "copy"), lambda a: a),
}
