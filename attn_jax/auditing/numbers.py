"""Looks at a stack's values and gradients, at its precision, and at the size of its arrays."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from attn_jax.auditing.leaks import layout
from attn_jax.models import named_weights, probing, with_weights
from attn_jax.models.parts import is_built_in
from attn_jax.models.weights import Weights, trained_names

_LENGTHS = (2048, 4096)  # past those for which the built-in attention holds all its scores


def values_and_gradients(stack: Any, rows: probing.Rows) -> tuple[probing.Taps, Weights]:
    """As in training, of a fixed mixture of the real tokens' outputs, and of the parts' own losses."""
    weights = named_weights(stack)
    mixture = np.random.RandomState(0).randn(*rows.x.shape).astype(np.float32)

    def loss(trained: Weights) -> tuple[Any, probing.Taps]:
        key = jax.random.key(0, impl="threefry2x32")
        taps, watcher = probing.through(with_weights(stack, weights | trained), *rows, key=key)
        added = {
            name: total / jnp.maximum(count, 1) for name, (total, count) in watcher.losses.items()
        }
        each = jnp.where(
            rows.tokens.segments[..., None] != 0, taps[f"{stack.role}.output"] * mixture, 0
        )
        return each.sum() / len(each[0]) + sum(added.values()), taps | added

    return jax.grad(loss, has_aux=True)({name: weights[name] for name in trained_names(stack)})[
        ::-1
    ]


def not_finite_and_idle(stack: Any, length: int) -> tuple[str | None, list[str]]:
    """The first value or gradient that is not finite, and the weights whose gradient is 0."""
    texts, run = np.pad(layout(length), [(0, 1), (0, 0)]), probing.compiled(values_and_gradients)
    faults, idle = list[str](), None
    for segments, where in (
        (texts, "with a row of padding"),
        (0 * texts, "of nothing but padding"),
    ):
        values, gradients = jax.device_get(run(stack, rows := probing.random_rows(stack, segments)))
        faults += [
            f"{fault}, in a batch {where}." for fault in _faults(stack, rows, values, gradients)
        ]
        idle = [name for name in gradients if not gradients[name].any()] if idle is None else idle
    cause = (
        " Look for a division by a sum that can be 0, a softmax over no keys, the root or logarithm of "
        "0, and an exponential that overflows before it is masked."
    )
    return (faults[0] + cause if faults else None), idle or []


def _faults(stack: Any, rows: probing.Rows, values: Any, gradients: Weights) -> Iterator[str]:
    places = list(probing.places_of(stack))
    for place in places:
        for row, column in np.argwhere(~np.isfinite(values.pop(place.tap)).all(axis=-1))[:1]:
            token = f"position {rows.tokens.positions[row, column]}"
            token = (
                token if rows.tokens.segments[row, column] else f"index {column}, which is padding"
            )
            yield f"{place.describe(stack.config)}: the output is NaN or infinite at {token}"
    yield from (
        f"The loss {name} is not finite" for name in values if not np.isfinite(values[name])
    )
    # A gradient flows backwards, so the last part that has a bad one is where it arose.
    bad = [name for name in gradients if not np.isfinite(gradients[name]).all()]
    for place in reversed([place for place in places if place.sublayer]):
        if own := [
            name
            for name in bad
            if name.startswith(place.tap.partition(".")[2].removesuffix("output"))
        ]:
            yield f"{place.describe(stack.config)}: the gradient of {stack.role}.{own[0]} is not finite"
    yield from (f"The gradient of {stack.role}.{name} is not finite" for name in bad)


def widening(stack: Any, length: int) -> list[str]:
    """The parts whose output is float32 in a bfloat16 model."""
    config = dataclasses.replace(stack.config, dtype="bfloat16")

    def taps() -> probing.Taps:
        narrow = probing.new_stack(config, stack.role == "decoder", stack.cross)
        x, tokens, memory, segments = probing.random_rows(narrow, layout(length))
        memory = memory if memory is None else jnp.bfloat16(memory)
        return probing.through(narrow, x, tokens, memory, segments)[0]

    shapes = jax.eval_shape(taps)
    wide = {
        p.part: p
        for p in reversed(list(probing.places_of(stack)))
        if shapes[p.tap].dtype != jnp.bfloat16
    }
    return [place.describe(config) for part, place in wide.items() if not is_built_in(part)]


def growth(stack: Any) -> float:
    """The power of the length with which the largest array of a forward pass grows."""
    config = dataclasses.replace(stack.config, max_length=max(_LENGTHS))

    def largest(length: int) -> int:
        def run(rows: probing.Rows) -> Any:
            return probing.through(
                probing.new_stack(config, stack.role == "decoder", stack.cross), *rows
            )[0]

        traced = jax.make_jaxpr(run)(probing.random_rows(stack, np.ones((1, length), np.int32)))
        # Weights, and a back end's tiles, do not grow at all.
        return max(size for size in _sizes(traced.jaxpr, length))

    return math.log2(largest(_LENGTHS[1]) / largest(_LENGTHS[0]))


def _sizes(jaxpr: Any, length: int) -> Iterator[int]:
    for equation in jaxpr.eqns:
        shapes = (getattr(made.aval, "shape", ()) for made in equation.outvars)
        yield from (math.prod(shape) for shape in shapes if max(shape, default=0) >= length)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _sizes(inner, length)
