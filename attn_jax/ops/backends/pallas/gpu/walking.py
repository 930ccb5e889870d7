"""Launches a GPU kernel, and takes a walk in it while the next step's tiles are on their way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from attn_jax.ops.backends.pallas.gpu.arranging import BLOCK
from attn_jax.ops.backends.pallas.gpu.instructions import Hopper, plgpu, shared_memory

_AXES = ("rows", "heads", "walks")
Sources = Callable[[Any], Sequence[Any]]
"""From a step's number to its tiles in the card's memory, each `[64, width]`."""


def launch(
    card: Hopper,
    name: str,
    body: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Any,
    outputs: Any,
) -> Any:
    """Calls `body(row, head, walk, inputs, outputs)` with references, laid out as these pytrees are."""
    arrays, structure = jax.tree.flatten((inputs, outputs))
    given = len(jax.tree.leaves(inputs))

    def kernel(*refs: Any) -> None:
        body(*map(jax.lax.axis_index, _AXES), *jax.tree.unflatten(structure, refs))

    interpret = None
    if card.plan.interpret:
        from jax._src.pallas.mosaic_gpu.interpret import params  # type: ignore[attr-defined]

        interpret = params.InterpretGPUParams(detect_races=True)
    found = plgpu.kernel(
        kernel,
        out_type=arrays[given:],
        grid=grid,
        grid_names=_AXES,
        kernel_name=f"attention_{name}",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(*arrays[:given])
    return jax.tree.unflatten(jax.tree.structure(outputs), found)


def walk(
    card: Hopper,
    count: Array,
    held: Sequence[Any],
    passing: Sources,
    step: Callable[..., Any],
    state: Any,
) -> Any:
    """The state after `step(number, state, *tiles)` for each of `count`, with the tiles in shared memory.

    Those that are `held` are copied once. Those `passing` have two slots, of which one fills meanwhile.
    """
    widths = [each.shape[-1] for each in passing(0)]

    def within(kept: Sequence[Any], slots: Sequence[Any], once: Any, barriers: Any) -> Any:
        def fetch(number: Any) -> None:
            @pl.when(number < count)
            def start() -> None:
                slot = jax.lax.rem(number, 2)
                for source, target in zip(passing(number), slots, strict=True):
                    card.start_copy(source, target.at[slot], barriers, slot)

        def turn(number: Array, state: Any) -> Any:
            card.finish_copies(barriers, slot := jax.lax.rem(number, 2))
            fetch(number + 1)
            return step(number, state, *kept, *(each.at[slot] for each in slots))

        for source, target in zip(held, kept, strict=True):
            card.start_copy(source, target, once, 0)
        fetch(jnp.int32(0))
        if held:
            card.finish_copies(once, 0)
        return jax.lax.fori_loop(0, count, turn, state)

    return pl.run_scoped(
        within,
        [shared_memory(*each.shape, dtype=card.dtype) for each in held],
        [shared_memory(2, BLOCK, width, dtype=card.dtype) for width in widths],
        card.barriers(len(held), 1) if held else None,
        card.barriers(len(widths), 2),
    )
