"""The checks of `attn-jax check`. Each returns what it found, or raises `Failure`."""

import numpy as np
from numpy.typing import ArrayLike


class Failure(Exception):
    """A result is wrong."""


def compare(found: ArrayLike, expected: ArrayLike, tolerance: float, what: str) -> float:
    """The largest difference, as a share of the largest expected number."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    error = float(abs(found - expected).max() / max(abs(expected).max(), 1e-30))
    if not error <= tolerance:  # NaN fails too
        raise Failure(f"{what}: off by {error:.1e}, where {tolerance:.0e} is allowed")
    return error
