"""The backward kernel, which computes each tile's weights again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from attn_jax.ops.backends.pallas.shapes import Kind
from attn_jax.ops.backends.pallas.tpu.grid import Step, over_grid, shared_axes
from attn_jax.ops.backends.pallas.tpu.layouts import Layout
from attn_jax.ops.backends.pallas.tpu.planning import Plan, gradient_layout
from attn_jax.ops.backends.pallas.tpu.tiles import Place, Tile, product, transposed

_Q, _K, _V = range(3)


def backward(
    plan: Plan,
    inputs: Sequence[Array],
    wanted: Sequence[int],
    results: Sequence[Array],
    d_out: Array,
    d_lse: Array,
) -> dict[int, Array]:
    """The gradients of the inputs with the `wanted` numbers, given the `results` of `forward`."""
    out, largest, total = results
    # The part of a score's gradient that is the same for all of a query's keys.
    common = (out.astype(jnp.float32) * d_out).sum(axis=2, keepdims=True) - d_lse
    # These stay apart: in the log-sum-exp, a huge largest score would swallow the total.
    statistics = [(plan.statistic, x) for x in (largest, 1 / jnp.maximum(total, 1), common)]
    given = [*zip(plan.inputs, inputs, strict=True), (plan.output, d_out), *statistics]
    passes: dict[str, dict[int, Layout]] = {}
    for number in wanted:
        layout = gradient_layout(plan.inputs[number], plan.tiling)
        passes.setdefault(_pass_for(layout, plan), {})[number] = layout
    found = {}
    for name, layouts in passes.items():
        kernel, outputs = functools.partial(_kernel, layouts), list(layouts.values())
        parts = over_grid(
            kernel,
            plan,
            given,
            outputs,
            outputs,
            by_key=name != "queries",
            name=f"attention_d_{name}",
        )
        for number, part in zip(layouts, parts, strict=True):
            found[number] = _joined(part, plan.inputs[number], plan)
    return found


def _pass_for(layout: Layout, plan: Plan) -> str:
    """Gradients share a pass if one order of the grid suits them all."""
    if plan.occupied.size > 1 and shared_axes(layout, plan.tiling):
        return "bias"
    return "queries" if layout.kind is Kind.QUERIES else "keys"


def _joined(parts: Array, layout: Layout, plan: Plan) -> Array:
    height, width = parts.shape[2:]
    if layout.kind is Kind.PAIRS and not plan.occupied.all():  # skipped blocks were never written
        keys, queries = plan.tiling.tile
        blocks = parts.reshape(*parts.shape[:2], height // keys, keys, width // queries, queries)
        parts = jnp.where(plan.occupied.T[:, None, :, None], blocks, 0).reshape(parts.shape)
    grouped = parts.reshape(layout.rows, len(parts) // layout.rows, layout.heads, -1, height, width)
    return grouped.sum(axis=(1, 3)).astype(layout.dtype)


def _kernel(
    layouts: dict[int, Layout],
    step: Step,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    scratch: Sequence[Any],
) -> None:
    sums = dict(zip(layouts, scratch, strict=True))
    visits = [step.visits(layout) for layout in layouts.values()]
    operands = [number for number in sums if number > _V]

    for (first, _), total in zip(visits, scratch, strict=True):
        pl.when(first)(functools.partial(_clear, total))

    @step.for_each_head
    def add_block(place: Place) -> None:
        tile = Tile(step, place, inputs[:-4])
        d_out, largest, share, common = (ref[place(ref)] for ref in inputs[-4:])
        weights = jnp.exp(tile.scores - largest) * share
        d_scores = weights * (tile.dropped(product(transposed(tile.v), d_out)) - common)
        d_products, *d_operands = tile.gradients(d_scores, [0, *(n - _V for n in operands)])
        if _Q in sums:
            tile.add_at_queries(sums[_Q], product(tile.k, d_products))
        if _K in sums:
            sums[_K][place(sums[_K])] += product(tile.q, d_products, right_axis=1)
        if _V in sums:
            sums[_V][place(sums[_V])] += product(d_out, tile.dropped(weights), right_axis=1)
        for number, gradient in zip(operands, d_operands, strict=True):
            tile.add_to_operand(number - _V, sums[number], gradient)

    for (_, last), total, output in zip(visits, scratch, outputs, strict=True):
        pl.when(last)(functools.partial(_copy, total, output))


def _clear(ref: Any) -> None:
    ref[...] = jnp.zeros(ref.shape, ref.dtype)


def _copy(source: Any, target: Any) -> None:
    target[...] = source[...].astype(target.dtype)
