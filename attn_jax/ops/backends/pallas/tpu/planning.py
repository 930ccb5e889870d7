"""Chooses the sizes of blocks from a count of the chip's fast memory."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from attn_jax.ops.backends.pallas.programs import Unfit
from attn_jax.ops.backends.pallas.recipe import Recipe
from attn_jax.ops.backends.pallas.shapes import Kind, Sizes, round_up
from attn_jax.ops.backends.pallas.sparsity import pooled
from attn_jax.ops.backends.pallas.tpu.arranging import layout_of
from attn_jax.ops.backends.pallas.tpu.layouts import LANES, Layout, Tiling
from attn_jax.ops.device import current_device

BLOCKS = (512, 384, 256, 128)
# These three are reasoned, not measured.
_STEP_COST = 256 * 256  # starting a step of the grid takes about as long as so many scores
_SCORES_A_STEP = 2 * 512 * 512
_MOST_HEADS = 8  # their loop may be unrolled
_MOST_STEPS = 2**16  # their list takes half of the 1 MiB of scalar memory
_OWN_TILES = 5  # products, weights, the gradients of both, and a copy in the inputs' type
_MIB = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """All that is fixed when the kernel is compiled."""

    recipe: Recipe
    sizes: Sizes
    tiling: Tiling
    occupied: np.ndarray
    """`[query block, key block]`: those that are computed."""
    dropout_rate: float
    memory_limit: int
    interpret: bool

    @property
    def inputs(self) -> list[Layout]:
        return _inputs(self.recipe, self.sizes)

    @property
    def output(self) -> Layout:
        return _output(self.sizes)

    @property
    def statistic(self) -> Layout:
        """Of one number for each query."""
        return _statistic(self.sizes)


def plan_for(recipe: Recipe, sizes: Sizes, occupied: np.ndarray, dropout_rate: float) -> Plan:
    """The least work that fits, given which squares of 128 are `occupied`."""
    limit = memory_limit()

    def blocks(tiling: Tiling) -> np.ndarray:
        height, width = tiling.block_queries // LANES, tiling.block_keys // LANES
        found = pooled(np.logical_or, occupied, height, width)
        # A block of results that no step visited would be left unset.
        found[~found.any(axis=1), 0] = True
        found[0, ~found.any(axis=0)] = True
        return found

    def cost(tiling: Tiling) -> float:
        passes = 3 if tiling.holds_all_queries else 4
        return passes * int(blocks(tiling).sum()) * (math.prod(tiling.tile) + _STEP_COST)

    narrow = min(fitting_tilings(recipe, sizes), key=cost)
    wide = next(t for t in _widened(narrow, sizes) if memory_needed(recipe, sizes, t) <= limit)
    interpret = current_device().platform != "tpu"
    return Plan(recipe, sizes, wide, blocks(wide), dropout_rate, limit, interpret)


def fitting_tilings(recipe: Recipe, sizes: Sizes) -> list[Tiling]:
    """With one head of one row to a step."""
    limit, lengths = memory_limit(), (sizes.queries, sizes.keys)
    tilings = []
    for block in BLOCKS:
        blocks = [min(block, round_up(length, LANES)) for length in lengths]
        if math.prod(-(-n // b) for n, b in zip(lengths, blocks, strict=True)) <= _MOST_STEPS:
            one = Tiling(sizes.rows, sizes.heads, *lengths, 1, 1, blocks[0], blocks[1], True)
            tilings += [one, one._replace(holds_all_queries=False)]
    if found := [tiling for tiling in tilings if memory_needed(recipe, sizes, tiling) <= limit]:
        return found
    raise Unfit(
        f"{sizes.queries} queries by {sizes.keys} keys, with heads of {sizes.d_k}, need more "
        f"than {_MOST_STEPS} blocks that fit {limit // _MIB} MiB of the chip's fast memory"
    )


def memory_limit() -> int:
    """What the kernel may take of a core's VMEM. The rest is for the compiler's own use."""
    capacity = 16 * _MIB  # the least that any TPU has
    if current_device().platform == "tpu":
        from jax.experimental.pallas import tpu  # slow to import

        with contextlib.suppress(ValueError):  # a chip that is newer than this JAX
            capacity = tpu.get_tpu_info().vmem_capacity_bytes
    return min(capacity * 3 // 4, 48 * _MIB)


def memory_needed(recipe: Recipe, sizes: Sizes, tiling: Tiling) -> int:
    """Bytes of VMEM for the backward pass with every gradient, which needs more than any other."""
    inputs = _inputs(recipe, sizes)
    floats = [layout for layout in inputs if jnp.issubdtype(layout.dtype, jnp.floating)]
    outputs = [gradient_layout(layout, tiling) for layout in floats]
    moved = [*inputs, _output(sizes), *[_statistic(sizes)] * 3, *outputs]
    sums = [layout._replace(dtype=jnp.float32) for layout in outputs]
    # Two of each block: one is copied while the other is used.
    held = 2 * sum(map(tiling.block_bytes, moved)) + sum(map(tiling.block_bytes, sums))
    height, width = tiling.tile
    tiles = _OWN_TILES + max(recipe.forward.most_alive(), recipe.backward.most_alive())
    values = tiles * height * width + 2 * (sizes.d_k + sizes.d_v) * (height + width)
    for layout in inputs:
        values += 2 * height * (height + width) * (layout.kind is Kind.DISTANCES)
        values += 2 * height * width * (layout.kind is Kind.TABLE)
    return held + 4 * values * (tiling.block_heads if tiling.unrolls_heads else 1)


def gradient_layout(layout: Layout, tiling: Tiling) -> Layout:
    """Where steps share an input, each writes its own part of the gradient, unless that is large."""
    if layout.kind is Kind.PAIRS:
        return layout
    rows = max(layout.rows, tiling.rows // tiling.block_rows)
    heads = max(layout.heads, tiling.heads // tiling.block_heads)
    dtype = layout.dtype if (rows, heads) == (layout.rows, layout.heads) else jnp.float32
    whole = layout.kind is Kind.QUERIES and tiling.holds_all_queries
    return Layout(Kind.ALL_QUERIES if whole else layout.kind, dtype, rows, heads, layout.height)


def _widened(tiling: Tiling, sizes: Sizes) -> Iterator[Tiling]:
    """With as many heads and rows to a step as is useful, and then with ever fewer."""
    most, group = _SCORES_A_STEP // math.prod(tiling.tile), sizes.heads // sizes.key_heads
    options = [
        (rows * heads, heads, rows)
        for heads in _divisors(sizes.heads, min(most, _MOST_HEADS))
        if heads % group == 0 or group % heads == 0
        for rows in _divisors(sizes.rows, most // heads)
    ]
    for _, heads, rows in sorted(options, reverse=True):
        yield tiling._replace(block_rows=rows, block_heads=heads)


def _divisors(number: int, most: int) -> Sequence[int]:
    return [each for each in range(1, most + 1) if number % each == 0]


def _inputs(recipe: Recipe, sizes: Sizes) -> list[Layout]:
    return [
        Layout(Kind.QUERIES, sizes.dtype, sizes.rows, sizes.heads, sizes.d_k),
        Layout(Kind.KEYS, sizes.dtype, sizes.rows, sizes.key_heads, sizes.d_k),
        Layout(Kind.KEYS, sizes.dtype, sizes.rows, sizes.key_heads, sizes.d_v),
        *(layout_of(operand, sizes.rows, sizes.heads) for operand in recipe.operands),
    ]


def _output(sizes: Sizes) -> Layout:
    return Layout(Kind.QUERIES, sizes.dtype, sizes.rows, sizes.heads, sizes.d_v)


def _statistic(sizes: Sizes) -> Layout:
    return Layout(Kind.QUERIES, jnp.float32, sizes.rows, sizes.heads)
