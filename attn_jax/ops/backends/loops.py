"""A loop that skips items at no cost, and can still be differentiated in both modes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from attn_jax.ops.backends.closures import without_closure


def fold(
    step: Callable[[Any, Array], Any], state: Any, items: Array, needed: Bool[Array, " n"] | None
) -> Any:
    """The state after `step(state, item)` for each item. One that is not `needed` must change nothing."""
    if needed is None:
        return _fold_all(step, state, items)
    step, closed = without_closure(step, state, items[0])
    return _fold_needed(step, closed, state, items, _in_any_example(needed))


def _fold_all(step: Callable[[Any, Array], Any], state: Any, items: Array) -> Any:
    step = jax.checkpoint(step, prevent_cse=False)
    return lax.scan(lambda state, item: (step(state, item), None), state, items)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fold_needed(step: Any, closed: list[Array], state: Any, items: Array, needed: Array) -> Any:
    """A `cond` in a `scan` would copy the whole state for each item."""
    order, count = jnp.argsort(~needed, stable=True), needed.sum()
    return lax.fori_loop(
        jnp.zeros_like(count), count, lambda i, state: step(closed, state, items[order[i]]), state
    )


@_fold_needed.defjvp
def _fold_needed_jvp(step: Any, primals: tuple, tangents: tuple) -> Any:
    """A loop of unknown length cannot be reversed."""

    def over_all(closed: list[Array], state: Any) -> Any:
        return _fold_all(functools.partial(step, closed), state, primals[2])

    return jax.jvp(over_all, primals[:2], tangents[:2])


@custom_vmap
def _in_any_example(needed: Array) -> Array:
    """Under `vmap`, so that all examples go through one loop."""
    return needed


@_in_any_example.def_vmap
def _in_any_example_vmap(size: int, mapped: list[bool], needed: Array) -> tuple[Array, bool]:
    return _in_any_example(needed.any(axis=0) if mapped[0] else needed), False
