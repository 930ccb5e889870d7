"""The implementations of attention, and the choice between them.

Each is a module with `UNDERSTANDS`, the `Problem.features` that it takes; `obstacle(problem)`, for
whatever else may stand in its way; and `attend(problem)`.
"""

import re
from typing import Any

import jax
from jax.extend import core

from attn_jax.errors import UserError, suggestion
from attn_jax.notices import say
from attn_jax.ops.backends import (
    blockwise,
    cudnn,
    pallas,
    reference,
    sharded,
    splash,
    strips,
    tiling,
)
from attn_jax.ops.backends.problem import Problem, Result
from attn_jax.ops.backends.splits import split_of
from attn_jax.ops.device import current_device

BACKENDS: dict[str, Any] = {
    "reference": reference,
    "blockwise": blockwise,
    "splash": splash,
    "cudnn": cudnn,
    "pallas": pallas,
}

_SCOPE = re.compile(r"\b([a-z]+)_backend\b")
_said = set[tuple[str, str]]()


def attend(problem: Problem, backend: str) -> Result:
    """Runs the back end of that name, which raises where it cannot do the job."""
    if is_chosen := backend == "auto":
        backend = choose(problem)
    elif backend not in BACKENDS:
        known = ["auto", *BACKENDS]
        raise UserError(f"Unknown attention back end {backend!r}. {suggestion(backend, known)}")
    if why := obstacle(backend, problem):
        raise UserError(f'The {backend} back end cannot do this: {why}. Use backend "auto".')
    with jax.named_scope(f"{backend}_backend"):
        # Strips keep their weights, and whoever names blockwise wants its memory.
        if (
            is_chosen
            and backend == "blockwise"
            and strips.suit(problem)
            and split_of(problem) is None
        ):
            return strips.attend(problem)
        return sharded.attend(problem, BACKENDS[backend])


def obstacle(backend: str, problem: Problem) -> str | None:
    """Why that back end cannot do this job, if it cannot."""
    if unknown := problem.features - BACKENDS[backend].UNDERSTANDS:
        return f"it takes no {' and no '.join(sorted(unknown))}"
    return BACKENDS[backend].obstacle(problem) or sharded.obstacle(problem, BACKENDS[backend])


def choose(problem: Problem) -> str:
    """The back end that is likely to be fastest, among those whose cost grows as it should."""
    device = current_device()
    large = problem.is_long or 2 * tiling.band_width(problem) <= problem.keys
    is_parted = (problem.queries > tiling.BLOCK and large) or strips.suit(problem)
    plain = "blockwise" if is_parted else "reference"
    kernel = device.attention_kernel
    if kernel is None or problem.queries < device.attention_kernel_from:
        return plain
    why = obstacle(kernel, problem)
    if not why and kernel == "cudnn" and plain == "blockwise" and cudnn.needs_dense_mask(problem):
        why = "it would need an array of queries by keys"
    if why and (kernel, why) not in _said:
        _said.add((kernel, why))
        say(f"Some attention runs on the {plain} back end and not on {kernel}, because {why}.")
    return plain if why else kernel


def candidates() -> list[str]:
    """The back ends beside the reference that a run may take on this device."""
    device = current_device()
    return ["blockwise", *filter(None, [device.attention_kernel, device.kernel_on_trial])]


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
