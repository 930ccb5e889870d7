"""Counts the arithmetic of a step from its matrix products.

XLA's own count takes a loop's body once and a kernel as nothing, so it misses microbatches, the
chunked loss and fused attention.
"""

import math
from typing import Any

from jax.extend import core


def count_flops(jaxpr: Any) -> int:
    """Over all devices, for a program that was traced with the reference attention."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * math.prod(equation.outvars[0].aval.shape)
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += repeats * sum(map(count_flops, core.jaxprs_in_params(equation.params)))
    return total
