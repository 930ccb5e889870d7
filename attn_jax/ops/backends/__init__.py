"""The implementations of attention, and the choice between them.

Each is a module with `UNDERSTANDS`, the `Problem.features` that it takes; `obstacle(problem)`, for
whatever else may stand in its way; and `attend(problem)`.
"""

import re
from typing import Any

import jax
from jax.extend import core

from attn_jax.errors import UserError, suggestion
from attn_jax.ops.backends import blockwise, cudnn, pallas, reference, splash, tiling
from attn_jax.ops.backends.problem import Problem, Result
from attn_jax.ops.device import current_device

BACKENDS: dict[str, Any] = {
    "reference": reference,
    "blockwise": blockwise,
    "splash": splash,
    "cudnn": cudnn,
    "pallas": pallas,
}

# Up to this many scores a head, holding them all is faster than recomputing them.
_SMALL = 1024 * 1024
# Shorter rows are a single block or two, which XLA's own fusion already keeps on the chip.
_SPLASH_FROM = 512
_SCOPE = re.compile(r"\b([a-z]+)_backend\b")


def attend(problem: Problem, backend: str) -> Result:
    """Runs the back end of that name, which raises where it cannot do the job."""
    if backend == "auto":
        backend = choose(problem)
    elif backend not in BACKENDS:
        known = ["auto", *BACKENDS]
        raise UserError(f"Unknown attention back end {backend!r}. {suggestion(backend, known)}")
    if why := obstacle(backend, problem):
        raise UserError(f'The {backend} back end cannot do this: {why}. Use backend "auto".')
    with jax.named_scope(f"{backend}_backend"):
        return BACKENDS[backend].attend(problem)


def obstacle(backend: str, problem: Problem) -> str | None:
    """Why that back end cannot do this job, if it cannot."""
    if unknown := problem.features - BACKENDS[backend].UNDERSTANDS:
        return f"it takes no {' and no '.join(sorted(unknown))}"
    return BACKENDS[backend].obstacle(problem)


def choose(problem: Problem) -> str:
    """The back end that is likely to be fastest, among those whose cost grows as it should."""
    kernel = current_device().attention_kernel
    long = problem.queries > tiling.BLOCK and problem.queries * problem.keys > _SMALL
    banded = problem.queries > tiling.BLOCK and 2 * tiling.band_width(problem) <= problem.keys
    if kernel == "splash" and problem.queries >= _SPLASH_FROM and not obstacle(kernel, problem):
        return kernel
    if kernel == "cudnn" and not obstacle(kernel, problem):
        quadratic = banded or (long and cudnn.needs_dense_mask(problem))
        if problem.queries >= 64 and not quadratic:
            return kernel
    return "blockwise" if long or banded else "reference"


def candidates() -> list[str]:
    """The back ends beside the reference that `choose` may pick on this device."""
    return ["blockwise", *filter(None, [current_device().attention_kernel])]


def used_in(jaxpr: Any) -> set[str]:
    """The back ends in a traced program, by their named scopes, for logs and plans."""
    names, seen, waiting = set[str](), set[int](), [jaxpr]
    while waiting:
        for equation in waiting.pop().eqns:
            names.update(_SCOPE.findall(str(equation.source_info.name_stack)))
            for inner in core.jaxprs_in_params(equation.params):
                waiting += [inner] * (id(inner) not in seen)
                seen.add(id(inner))
    return names & BACKENDS.keys()
