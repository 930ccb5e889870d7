"""Makes float32 mean float32. Unless told otherwise, a TPU or a GPU rounds the factors of a product."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attn_jax.ops import layout


def precision(*factors: Array) -> str | None:
    """The `precision` for a product of these."""
    return "highest" if jnp.result_type(*factors) == jnp.float32 and _would_round() else None


def matmul(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=precision(x, y))


def true_float32(wanted: bool) -> contextlib.AbstractContextManager:
    """For tracing a whole program, with its optimizer and any layers of the user's own."""
    if wanted and _would_round():
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def in_true_float32(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """For a kernel that takes no `precision`, and whose gradient is traced after it has returned."""

    def precisely(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return function(*arguments)

        return call

    wrapped = jax.custom_vjp(precisely(kernel))
    wrapped.defvjp(
        precisely(lambda *arguments: jax.vjp(kernel, *arguments)),
        precisely(lambda backward, cotangent: backward(cotangent)),
    )
    return wrapped


def _would_round() -> bool:
    """A precision that the user has set for JAX as a whole stands."""
    return layout.platform() != "cpu" and jax.config.jax_default_matmul_precision is None  # type: ignore[attr-defined]
