"""Runs a kernel over the rows, the heads and a list of the occupied blocks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from attn_jax.ops.backends.pallas.shapes import Kind
from attn_jax.ops.backends.pallas.tpu.layouts import Layout, Tiling
from attn_jax.ops.backends.pallas.tpu.planning import Plan

ROWS, HEADS, BLOCKS = "rows", "heads", "blocks"


@dataclasses.dataclass(frozen=True)
class Step:
    """Where in its grid a kernel is."""

    plan: Plan
    numbers: dict[str, Array]
    counts: dict[str, int]
    query_blocks: Any
    key_blocks: Any

    @property
    def first_query(self) -> Array:
        return self.query_blocks[self.numbers[BLOCKS]] * self.plan.tiling.block_queries

    @property
    def first_key(self) -> Array:
        return self.key_blocks[self.numbers[BLOCKS]] * self.plan.tiling.block_keys

    def visits(self, layout: Layout) -> tuple[Array, Array]:
        """Whether this is the first, and whether it is the last, of the steps that write a block."""
        here, end = self.numbers[BLOCKS], self.counts[BLOCKS] - 1
        first, last = here == 0, here == end
        by_query, by_key = [self.query_blocks], [self.key_blocks]
        lists = {Kind.QUERIES: by_query, Kind.KEYS: by_key, Kind.COLUMN: by_key}
        for blocks in (lists | {Kind.PAIRS: by_query + by_key}).get(layout.kind, []):
            first |= blocks[jnp.maximum(here - 1, 0)] != blocks[here]
            last |= blocks[jnp.minimum(here + 1, end)] != blocks[here]
        for axis in shared_axes(layout, self.plan.tiling):
            first &= self.numbers[axis] == 0
            last &= self.numbers[axis] == self.counts[axis] - 1
        return first, last

    def for_each_head(self, body: Callable[[Callable[[Any], tuple[Any, Any]]], None]) -> None:
        """Calls `body(place)`, where `place(ref)` is the index of that row and head in a block."""
        tiling = self.plan.tiling

        def visit(row: Any, head: Any) -> None:
            def place(ref: Any) -> tuple[Any, Any]:
                rows, heads = ref.shape[:2]
                return _scaled(row, rows, tiling.block_rows), _scaled(
                    head, heads, tiling.block_heads
                )

            body(place)

        unroll = tiling.unrolls_heads and not self.plan.interpret
        _repeat(
            tiling.block_rows,
            lambda row: _repeat(tiling.block_heads, functools.partial(visit, row), unroll),
        )


def shared_axes(layout: Layout, tiling: Tiling) -> list[str]:
    """Those of the grid along which the same block comes again."""
    rows = layout.rows == 1 and tiling.rows > tiling.block_rows
    heads = layout.heads == 1 and tiling.heads > tiling.block_heads
    return [ROWS] * rows + [HEADS] * heads


def over_grid(
    kernel: Callable[..., None],
    plan: Plan,
    inputs: Sequence[tuple[Layout, Array]],
    outputs: Sequence[Layout],
    sums: Sequence[Layout],
    *,
    by_key: bool,
    name: str,
) -> list[Array]:
    """Calls `kernel(step, inputs, outputs, sums)` with lists of blocks. `sums` are float32 scratch.

    An output's block is written back when the next one comes, so its steps must be consecutive.
    """
    tiling = plan.tiling
    blocks = np.nonzero(plan.occupied.T)[::-1] if by_key else np.nonzero(plan.occupied)
    counts = {
        ROWS: tiling.rows // tiling.block_rows,
        HEADS: tiling.heads // tiling.block_heads,
        BLOCKS: len(blocks[0]),
    }
    inner = [a for a in (ROWS, HEADS) if any(a in shared_axes(out, tiling) for out in outputs)]
    outer = [axis for axis in (ROWS, HEADS) if axis not in inner]
    axes = [*outer, BLOCKS, *inner]

    def spec(layout: Layout) -> pl.BlockSpec:
        block = tiling.block(layout)

        def index(*arguments: Any) -> tuple[Any, ...]:
            at = dict(zip(axes, arguments[:3], strict=True))
            query, key = (numbers[at[BLOCKS]] for numbers in arguments[3:])
            tails = {Kind.QUERIES: (0, query), Kind.KEYS: (0, key), Kind.COLUMN: (key, 0)}
            return (
                _scaled(at[ROWS], layout.rows // block[0], counts[ROWS]),
                _scaled(at[HEADS], layout.heads // block[1], counts[HEADS]),
                *(tails | {Kind.PAIRS: (key, query)}).get(layout.kind, (0, 0)),
            )

        return pl.BlockSpec(block, index)

    def body(query_blocks: Any, key_blocks: Any, *refs: Any) -> None:
        numbers = {axis: pl.program_id(number) for number, axis in enumerate(axes)}
        step = Step(plan, numbers, counts, query_blocks, key_blocks)
        written = len(inputs) + len(outputs)
        kernel(step, refs[: len(inputs)], refs[len(inputs) : written], refs[written:])

    semantics: Any = ["parallel" if axis in outer else "arbitrary" for axis in axes]
    return pl.pallas_call(
        body,
        out_shape=[jax.ShapeDtypeStruct(tiling.shape(out), out.dtype) for out in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=tuple(counts[axis] for axis in axes),
            in_specs=[spec(layout) for layout, _ in inputs],
            out_specs=[spec(layout) for layout in outputs],
            scratch_shapes=[pltpu.VMEM(tiling.block(layout), jnp.float32) for layout in sums],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=semantics, vmem_limit_bytes=plan.memory_limit
        ),
        interpret=plan.interpret,
        name=name,
    )(*(jnp.asarray(numbers, jnp.int32) for numbers in blocks), *(array for _, array in inputs))


def _scaled(number: Any, count: int, out_of: int) -> Any:
    """Which of `count` equal runs holds that one of `out_of` things."""
    if count == 1:
        return 0
    return number if count == out_of else jax.lax.div(number, out_of // count)


def _repeat(count: int, body: Callable[[Any], None], unroll: bool = False) -> None:
    if count == 1:
        body(0)
    else:
        jax.lax.fori_loop(0, count, lambda number, _: body(number), None, unroll=unroll)
