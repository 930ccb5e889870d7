"""Keeps what a score function does at masked pairs out of the gradients of the arrays that it uses.

A masked pair's score has a gradient of 0. The chain rule multiplies that by the function's slope
there, which may be NaN, as that of `w * log(at.query - at.key + 1)` is, and sums over all pairs. So
here an operation passes nothing back from an element where it, or its slope, is not finite.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jaxtyping import Array

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logaddexp", "logaddexp2", "xlogy", "xlog1py"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "logistic"),
    *("asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma"),
}


def with_finite_gradients(function: Callable[..., Array], *arguments: Any) -> Array:
    """`function(*arguments)`. Only the arrays that it closes over are guarded, so most pay nothing."""
    # A new function each time: JAX would remember what an old one once closed over.
    traced = jax.make_jaxpr(lambda *given: function(*given))(*arguments)
    learned = [isinstance(x, jax.core.Tracer) and _is_float(x) for x in traced.consts]
    leaves = jax.tree.leaves(arguments)
    return _run(traced.jaxpr, [*traced.consts, *leaves], learned + [False] * len(leaves))[0]


def bind_finitely(
    equation: core.JaxprEqn, operands: Sequence[Any], guarded: Collection[int] | None = None
) -> Sequence[Array]:
    """Applies an equation, guarding the operands with these numbers; by default, all."""
    primitive = equation.primitive
    guarded = range(len(operands)) if guarded is None else guarded

    def apply(*inputs: Any) -> Sequence[Array]:
        found = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        return found if primitive.multiple_results else [found]

    name = equation.params["call_jaxpr"].jaxpr.debug_info.func_name if _has_rule(equation) else None
    is_elementwise = (name or primitive.name) in _ELEMENTWISE
    if not (is_elementwise and any(_is_float(operands[number]) for number in guarded)):
        return apply(*operands)

    def rule(inputs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        (out,) = apply(*inputs)
        total = jnp.zeros_like(out)
        for number, tangent in enumerate(tangents):
            if isinstance(tangent, SymbolicZero) or not _is_float(inputs[number]):
                continue

            def varied(x: Array, number: int = number) -> Array:
                return apply(*inputs[:number], x, *inputs[number + 1 :])[0]

            x = inputs[number]
            slope = jax.jvp(varied, (x,), (jnp.ones_like(x),))[1]
            if number in guarded:
                finite = jnp.isfinite(out) & jnp.isfinite(slope)
                slope, tangent = jnp.where(finite, slope, 0), jnp.where(finite, tangent, 0)
            total += slope * tangent
        return out, total

    call = jax.custom_jvp(lambda *inputs: apply(*inputs)[0])
    call.defjvp(rule, symbolic_zeros=True)
    return [call(*operands)]


def _run(jaxpr: Any, inputs: Sequence[Any], learned: Sequence[bool]) -> list[Array]:
    names = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(names, inputs, strict=True))
    reached = {name for name, is_learned in zip(names, learned, strict=True) if is_learned}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        flags = [not isinstance(a, core.Literal) and a in reached for a in equation.invars]
        found: Sequence[Array]
        if any(flags) and equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            found = _run(
                inner.jaxpr, [*inner.consts, *operands], [False] * len(inner.consts) + flags
            )
        else:
            found = bind_finitely(equation, operands, [n for n, flag in enumerate(flags) if flag])
        values.update(zip(equation.outvars, found, strict=True))
        reached.update(equation.outvars if any(flags) else ())
    return [read(atom) for atom in jaxpr.outvars]


def _has_rule(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "custom_jvp_call"


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)
