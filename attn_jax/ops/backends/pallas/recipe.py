"""Divides the pairwise function between XLA and the kernel.

What depends on the query or on the key, but not on both, is small: XLA computes it, with any
operation, and differentiates it. The kernel gets it as an operand, and does the rest elementwise.
It cannot gather, so XLA also lists all that an array indexed by both could give.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attn_jax.ops.backends.pallas import elementwise
from attn_jax.ops.backends.pallas.pairwise import SCORE, On, Pairwise
from attn_jax.ops.backends.pallas.programs import (
    Program,
    Unfit,
    bind,
    is_of_scalars,
    traced,
    variables,
)
from attn_jax.ops.backends.pallas.shapes import Kind

LARGEST_TABLE = 1024
_PLACE = On.QUERY | On.KEY | On.DISTANCE
_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "concatenate", "stack"}
_REARRANGING |= {"convert_element_type"}


class Operand(NamedTuple):
    variable: Any
    kind: Kind
    depends: On
    indices: tuple[tuple[Any, int], ...] = ()
    """Of a table: the variables that index it, each with the length of its axis."""

    @property
    def extents(self) -> list[int]:
        """A table also lists what lies just off each end of an axis, which may be a fill value."""
        return [length + 2 for _, length in self.indices]

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.variable.aval.dtype, jnp.floating)


class Recipe(NamedTuple):
    operands: Sequence[Operand]
    """A table comes after those that its indices need."""
    forward: Program
    """From the product and the operands to the pairwise results, and the tables' indices."""
    backward: Program
    """From those arguments and the score's gradient to their gradients; 0 for an integer."""


def recipe_for(pair: Pairwise) -> Recipe:
    program, depends = pair.program, _dependencies(pair)
    makers = {made: equation for equation in program.equations for made in equation.outvars}
    operands: dict[Any, Operand] = {}
    visited = {program.inputs[0]}

    def visit(variable: Any) -> None:
        if variable in visited:
            return
        visited.add(variable)
        on, maker = depends[variable], makers.get(variable)
        if maker is None or (on and not _of_both(on)):
            operands[variable] = Operand(variable, _kind(on), on)
        elif is_of_scalars(maker):
            for each in variables(maker.invars):
                visit(each)
        elif not on:
            operands[variable] = Operand(variable, Kind.QUERIES, on)
        elif not on & (On.QUERY | On.KEY | On.PRODUCT):
            operands[variable] = Operand(variable, Kind.DISTANCES, on)
        else:
            table = _table(variable, makers, depends)
            for index, _ in table.indices:
                visit(index)
            operands[variable] = table

    for output in variables(program.outputs):
        visit(output)
    inputs = [program.inputs[0], *operands]
    indices = [index for operand in operands.values() for index, _ in operand.indices]
    forward = program.part(inputs, [*program.outputs, *indices])._replace(outputs=program.outputs)
    elementwise.check(forward)
    return Recipe(list(operands.values()), forward, _backward(forward.giving(SCORE)))


def _of_both(on: On) -> bool:
    return bool(on & (On.PRODUCT | On.DISTANCE)) or On.QUERY | On.KEY in on


def _kind(on: On) -> Kind:
    if On.KEY not in on:
        return Kind.QUERIES
    return Kind.PAIRS if On.QUERY in on else Kind.COLUMN


def _dependencies(pair: Pairwise) -> dict[Any, On]:
    depends = {variable: source.depends for variable, source in pair.sources.items()}
    depends |= dict.fromkeys(pair.constants, On.ARRAY) | {pair.program.inputs[0]: On.PRODUCT}
    for equation in pair.program.equations:
        on, read = On.NOTHING, variables(equation.invars)
        for variable in read:
            on |= depends[variable]
        if equation.primitive.name == "sub" and set(read) == {pair.query_place, pair.key_place}:
            on = On.DISTANCE
        depends |= dict.fromkeys(equation.outvars, on)
    return depends


def _table(variable: Any, makers: dict[Any, Any], depends: dict[Any, On]) -> Operand:
    """Follows a scalar back, through the array that it was taken from, to its indices."""
    if On.PRODUCT in depends[variable]:
        raise Unfit("it can neither index an array by a score nor make one of scores")
    lengths: dict[Any, int] = {}
    rest = On.NOTHING

    def follow(atom: Any, length: int | None) -> None:
        """`length` is that of the axis which `atom` indexes, if it indexes one."""
        nonlocal rest
        if not variables([atom]):
            return
        maker = makers.get(atom)
        name = maker.primitive.name if maker else ""
        if not depends[atom] & _PLACE:
            rest |= depends[atom]
        elif length is not None and not atom.aval.shape:
            lengths[atom] = max(length, lengths.get(atom, 0))
        elif maker and length is None and name in ("dynamic_slice", "gather"):
            array, *indices = maker.invars
            shape = array.aval.shape
            if name == "gather":
                shape = [max(shape[a] for a in maker.params["dimension_numbers"].start_index_map)]
            follow(array, None)
            for index, size in zip(indices, shape, strict=True):
                follow(index, size)
        elif maker and (name in _REARRANGING or (name == "slice" and length is None)):
            for each in maker.invars:
                follow(each, length)
        else:
            raise Unfit(f"it has no `{name}` on arrays that depend on both the query and the key")

    follow(variable, None)
    if (size := math.prod(lengths.values())) > LARGEST_TABLE:
        raise Unfit(
            f"a table indexed by both the query and the key may have {LARGEST_TABLE} entries a "
            f"head, not {size} (pass it as `bias`, or as a mask)"
        )
    return Operand(variable, Kind.TABLE, rest, tuple(lengths.items()))


def _backward(score: Program) -> Program:
    dtypes = [variable.aval.dtype for variable in score.inputs]
    floats = [number for number, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.floating)]

    def gradients(*arguments: Array) -> list[Any]:
        def changed(varied: dict[int, Array]) -> Array:
            values = [varied.get(number, x) for number, x in enumerate(arguments[:-1])]
            return jnp.asarray(score.run(values, bind)[0])

        (found,) = jax.vjp(changed, {n: arguments[n] for n in floats})[1](arguments[-1])
        return [found.get(number, 0) for number in range(len(dtypes))]

    program, constants = traced(gradients, [*dtypes, jnp.float32])
    program = program.part(program.inputs, program.outputs)
    if program.used() & constants.keys():
        raise Unfit("a custom derivative in the score function closes over an array")
    elementwise.check(program)
    return program
