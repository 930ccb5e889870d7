"""The implementations of attention, and the choice between them."""

import contextlib
import contextvars
from collections.abc import Iterator

from jaxtyping import Array

from attn_jax.errors import UserError, suggestion
from attn_jax.ops import layout
from attn_jax.ops.backends import blockwise, cudnn, reference, splash
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.masks import Mask

_BACKENDS = {"reference": reference, "blockwise": blockwise, "splash": splash, "cudnn": cudnn}
_KERNEL_OBSTACLES = {"splash": splash.obstacle, "cudnn": cudnn.obstacle}

# Up to this many scores a head, holding them all is faster than recomputing them.
_SMALL = 1024 * 1024
# Shorter rows are a single block or two, which XLA's own fusion already keeps on the chip.
_SPLASH_FROM = 512

_chosen: contextvars.ContextVar[set[str]] = contextvars.ContextVar("chosen attention back ends")


def attend(problem: Problem, backend: str) -> Array:
    """Runs the back end of that name, which raises where it cannot do the job."""
    if backend == "auto":
        backend = choose(problem)
    elif backend not in _BACKENDS:
        known = ["auto", *_BACKENDS]
        raise UserError(f"Unknown attention back end {backend!r}. {suggestion(backend, known)}")
    elif backend in _KERNEL_OBSTACLES and (why := _KERNEL_OBSTACLES[backend](problem)):
        raise UserError(f'The {backend} back end cannot do this: {why}. Use backend "auto".')
    _chosen.get(set()).add(backend)
    return _BACKENDS[backend].attend(problem)


def choose(problem: Problem) -> str:
    """The back end that is likely to be fastest, among those whose cost grows as it should."""
    platform = layout.platform()
    long = problem.queries > blockwise.BLOCK and problem.queries * problem.keys > _SMALL
    banded = problem.queries > blockwise.BLOCK and 2 * blockwise.band_width(problem) <= problem.keys
    if platform == "tpu" and problem.queries >= _SPLASH_FROM and not splash.obstacle(problem):
        return "splash"
    if platform == "gpu" and not cudnn.obstacle(problem):
        quadratic = banded or (long and cudnn.needs_dense_mask(problem))
        if problem.queries >= 64 and not quadratic:
            return "cudnn"
    return "blockwise" if long or banded else "reference"


def candidates() -> list[str]:
    """The back ends beside the reference that `choose` may pick on this platform."""
    return ["blockwise", *{"tpu": ["splash"], "gpu": ["cudnn"]}.get(layout.platform(), [])]


def obstacle(backend: str, q: Array, k: Array, v: Array) -> str | None:
    """Why that back end cannot take these arrays, even without a mask."""
    problem = Problem(q, k, v, Mask(), None, 1.0, 0.0, None)
    return _KERNEL_OBSTACLES[backend](problem) if backend in _KERNEL_OBSTACLES else None


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    """Collects the names of the back ends that are traced inside the block, for logs and plans."""
    names: set[str] = set()
    token = _chosen.set(names)
    try:
        yield names
    finally:
        _chosen.reset(token)
