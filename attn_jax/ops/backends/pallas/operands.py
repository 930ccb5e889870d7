"""XLA's share: computes the kernel's operands."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attn_jax.ops.backends.finite_gradients import bind_finitely
from attn_jax.ops.backends.pallas.pairwise import Pairwise
from attn_jax.ops.backends.pallas.recipe import Operand
from attn_jax.ops.backends.pallas.shapes import Kind


def is_known(pair: Pairwise, operand: Operand) -> bool:
    """Whether its values can be had while compiling."""
    used = pair.program.part([], [operand.variable]).used()
    arrays = pair.constants | {variable: source.array for variable, source in pair.sources.items()}
    return not any(
        isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True)
        for variable, array in arrays.items()
        if variable in used
    )


def values_of(pair: Pairwise, operand: Operand) -> Array:
    """`[#batch, #heads, #query, #key]`. Distances and a table's entries take the query's axis."""
    given: dict[Any, Any] = {}
    if operand.kind is Kind.TABLE:
        grid = np.indices(operand.extents, np.int32).reshape(len(operand.indices), 1, 1, -1, 1) - 1
        for (index, _), entries in zip(operand.indices, grid, strict=True):
            dtype = index.aval.dtype
            given[index] = entries.clip(np.iinfo(dtype).min // 2, None).astype(dtype)
    if operand.kind is Kind.DISTANCES:
        sides = (pair.sources[side] for side in (pair.query_place, pair.key_place))
        queries, keys = (source.arrange(source.array) for source in sides)
        distances = jnp.arange(1 - keys.size, queries.size)[:, None]
        given = {pair.query_place: queries[:, :, :1] + distances, pair.key_place: keys[..., :1]}
    program = pair.program.part(list(given), [operand.variable])
    used = program.used()
    for variable, source in pair.sources.items():
        if variable in used and variable not in given:
            given[variable] = source.arrange(source.array).astype(source.dtype)
    program = program._replace(inputs=[*pair.constants, *given])

    def one(*scalars: Array) -> Array:
        return jnp.asarray(program.run([*pair.constants.values(), *scalars], bind_finitely)[0])

    return _broadcasting(one, 4, *given.values())


def _broadcasting(function: Callable[..., Array], rank: int, *arrays: Array) -> Array:
    """A function of scalars on arrays of one rank, without repeating what does not vary."""
    if rank == 0:
        return function(*arrays)
    inner = functools.partial(_broadcasting, function, rank - 1)
    axes = [0 if len(x) > 1 else None for x in arrays]
    squeezed = [x if len(x) > 1 else x.reshape(x.shape[1:]) for x in arrays]
    return jax.vmap(inner, axes)(*squeezed) if 0 in axes else inner(*squeezed)[None]
