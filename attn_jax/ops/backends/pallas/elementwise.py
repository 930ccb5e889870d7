"""Runs a function of scalars on every element of a tile, with what a kernel's compiler has."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from attn_jax.ops.backends.pallas.programs import Program, Unfit, bind, is_of_scalars, type_of

# On scalars, these change nothing.
_IDENTITIES = {"copy", "stage", "stop_gradient", "name", "reshard"}
_IDENTITIES |= {"squeeze", "reshape", "broadcast_in_dim", "reduce_sum"}
_OPERATIONS = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("exp", "exp2", "log", "log1p", "tanh", "logistic", "sin", "cos"),
    *("sqrt", "rsqrt", "square", "pow", "integer_pow", "floor", "ceil", "round", "is_finite"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "select_n"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
}
_RESULTS = {"bool", "int32", "uint32", "float32", "bfloat16"}


def check(program: Program, lacking: Collection[str] = ()) -> None:
    """`lacking` names the operations that this device has not for floats."""
    for equation in program.primitives():
        name = equation.primitive.name
        known = name in _OPERATIONS | _IDENTITIES | {"convert_element_type", "one_minus_square"}
        of_floats = (
            jnp.issubdtype(type_of(equation.invars[0]).dtype, jnp.floating) if known else False
        )
        known &= equation.params.get("accuracy") is None and not (of_floats and name in lacking)
        many_cases = name == "select_n" and type_of(equation.invars[0]).dtype != bool
        if not known or many_cases or not is_of_scalars(equation):
            raise Unfit(f"it has no `{name}` for a value of both the query and the key")
        if (dtype := type_of(equation.outvars[0]).dtype).name not in _RESULTS:
            raise Unfit(f"it has no {dtype} for a value of both the query and the key")


def widened(dtype: Any) -> Any:
    """The type in which a value is computed. Before v6e, the vector unit has only 32 bits."""
    if dtype in (jnp.bool_, jnp.uint32):
        return np.dtype(dtype)
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def on_tile(program: Program, arguments: Sequence[Any], shape: tuple[int, int]) -> list[Array]:
    def spread(literal: Any) -> Array:
        return jnp.full(shape, np.asarray(literal.val).item(), widened(literal.aval.dtype))

    return program.run_inline(arguments, _apply, spread)


def _apply(equation: core.JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    name = equation.primitive.name
    if name in _IDENTITIES:
        return operands
    if name == "convert_element_type":
        dtype = equation.params["new_dtype"]
        return [operands[0].astype(dtype).astype(widened(dtype))]
    if name == "one_minus_square":
        return [(1 + operands[0]) * (1 - operands[0])]
    if name == "integer_pow" and (power := equation.params["y"]) < 2:  # which Mosaic GPU lacks
        product = math.prod([operands[0]] * abs(power), start=jnp.ones_like(operands[0]))
        return [1 / product if power < 0 else product]
    if name == "add_any":
        return [operands[0] + operands[1]]
    # Mosaic keeps booleans as masks, which it can neither select between nor compare.
    if operands[-1].dtype == jnp.bool_ and name == "select_n":
        return [(operands[0] & operands[2]) | (~operands[0] & operands[1])]
    if operands[-1].dtype == jnp.bool_ and name in ("eq", "ne"):
        return [operands[0] ^ (operands[1] if name == "ne" else ~operands[1])]
    return bind(equation, operands)
