"""Reaches the arrays that a user's function closes over, which JAX's transformations must be given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding
from jaxtyping import Array


def without_closure(
    function: Callable[..., Any], *examples: Any
) -> tuple[Callable[..., Any], list[Array]]:
    """A function that takes the arrays that this one closes over first, and those arrays.

    `jax.closure_convert` would leave in the tracers that are not differentiated.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    structure, jaxpr = jax.tree.structure(shapes), traced.jaxpr

    def call(closed: list[Array], *arguments: Any) -> Any:
        found = jax.core.eval_jaxpr(jaxpr, closed, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, found)

    return call, list(traced.consts)


def closed_over(function: Callable[..., Any], *examples: Any) -> list[Array]:
    return list(_trace_off_mesh(function, examples).consts)


def with_stand_ins(
    function: Callable[..., Array], stand_ins: Mapping[int, Array]
) -> Callable[..., Array]:
    """For the inside of a `shard_map`, where an array from the outside cannot be indexed.

    Args:
        stand_ins: What to use for arrays that the function closes over, by their `id`.
    """

    def call(*arguments: Any) -> Array:
        traced = _trace_off_mesh(function, arguments)
        closed = [stand_ins.get(id(array), array) for array in traced.consts]
        return _replay(traced.jaxpr, closed, jax.tree.leaves(arguments))[0]

    return call


def _trace_off_mesh(function: Callable[..., Any], examples: Sequence[Any]) -> Any:
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype), examples
    )
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        # A new function each time: JAX would remember what an old one once closed over.
        return jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes)


def _replay(jaxpr: Any, closed: Sequence[Array], arguments: Sequence[Array]) -> list[Array]:
    """As `eval_jaxpr`, but on the present mesh and not on the one that it was traced on."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, [read(atom) for atom in equation.invars]
        if primitive.name == "jit":
            inner = equation.params["jaxpr"]
            found = _replay(inner.jaxpr, inner.consts, inputs)
        elif primitive.name == "custom_jvp_call":
            found = _with_own_derivative(equation)(*inputs)
        else:
            params = primitive.get_bind_params(equation.params)
            meshed = [name for name in params if isinstance(params[name], NamedSharding)]
            result = primitive.bind(*inputs, **params | dict.fromkeys(meshed))
            found = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, found, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _with_own_derivative(equation: Any) -> Callable[..., list[Array]]:
    """Replays a `custom_jvp` function, such as softplus, and its rule too."""
    inner, primitive = equation.params["call_jaxpr"], equation.primitive
    replayed = jax.custom_jvp(lambda *inputs: _replay(inner.jaxpr, inner.consts, inputs))

    def original(*inputs: Array) -> list[Array]:
        return primitive.bind(*inputs, **primitive.get_bind_params(equation.params))

    @replayed.defjvp
    def rule(*arguments: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
        traced = _trace_off_mesh(lambda *both: jax.jvp(original, *both), arguments)
        found = _replay(traced.jaxpr, traced.consts, jax.tree.leaves(arguments))
        return found[: len(found) // 2], found[len(found) // 2 :]

    return replayed
