"""All that happens to one pair of a query and a key, as one function of scalars."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from attn_jax.ops import dropout
from attn_jax.ops.backends.pallas.programs import Program, Unfit, traced
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.masks import parts
from attn_jax.ops.views import At, View, render

SCORE, ALLOWED = range(2)
"""The function's results. With dropout, a third says whether the weight is kept."""


class On(enum.Flag):
    """What a value depends on."""

    NOTHING = 0
    BATCH = enum.auto()
    HEAD = enum.auto()
    QUERY = enum.auto()
    KEY = enum.auto()
    DISTANCE = enum.auto()
    """On the indices of the query and the key, but only through their difference."""
    PRODUCT = enum.auto()
    ARRAY = enum.auto()
    """On one that is closed over."""


class Source(NamedTuple):
    """Where an argument of the function comes from."""

    array: Any
    arrange: Callable[[Any], Array]
    """Gives it the axes `[#batch, #heads, #query, #key]`."""
    depends: On
    dtype: Any = jnp.int32


class Pairwise(NamedTuple):
    program: Program
    """Takes the product of the query and the key, and then the sources."""
    sources: dict[Any, Source]
    constants: dict[Any, Any]
    query_place: Any
    """The variable for the query's index plus the offset."""
    key_place: Any


def pairwise_of(problem: Problem) -> Pairwise:
    mask, sources = problem.mask, _sources(problem)

    def function(product: Array, *values: Array) -> list[Array]:
        given = dict(zip(sources, values, strict=True))

        def picker(side: str) -> Callable[[Array], Array]:
            return lambda array: given[side, id(array)]

        of_query, of_key = picker("query"), picker("key")
        places = given["query place"], given["key"]
        distance = places[0] - places[1]
        if mask.positions is not None:
            places = of_query(mask.positions[0]), of_key(mask.positions[1])
        at = At(given["batch"], given["head"], *places, given["query"], given["key"])
        score = product * problem.scale
        if problem.bias is not None:
            score += given["bias"]
        if problem.score is not None:
            score = problem.score(score, at)
        allowed = render(mask, View(distance, at, of_query, of_key, picker("pair")))
        kept = [] if problem.key is None else [_kept(problem, problem.key, given)]
        return [jnp.asarray(score, jnp.float32), allowed, *kept]

    try:
        program, constants = traced(function, [jnp.float32, *(s.dtype for s in sources.values())])
    except (TypeError, ValueError, IndexError) as error:
        raise Unfit(
            f"the score function or a predicate fails on a single score ({error})"
        ) from error
    # A reduction or a random draw would silently mean something else for a single score.
    if any(equation.primitive.name == "random_bits" for equation in program.primitives()):
        raise Unfit("the score function or a predicate draws random numbers")
    reduces = any(equation.params.get("axes") == () for equation in program.equations)
    if reduces or any(output.aval.shape for output in program.outputs):
        raise Unfit(
            "the score function or a predicate is not elementwise (index its arrays by `at`, and "
            "neither broadcast them against the scores nor reduce over the scores)"
        )
    named = dict(zip(sources, program.inputs[1:], strict=True))
    by_variable = {named[name]: source for name, source in sources.items()}
    return Pairwise(program, by_variable, constants, named["query place"], named["key"])


def _kept(problem: Problem, random_key: Array, given: dict[Any, Array]) -> Array:
    shape = (*problem.leading, problem.queries, problem.keys)
    index = given["batch"].astype(jnp.uint32)
    for axis, size in zip(("head", "query", "key"), shape[-3:], strict=True):
        index = index * jnp.uint32(size) + given[axis].astype(jnp.uint32)
    return dropout.is_kept(index, *dropout.seeds(random_key, shape), problem.dropout_rate)


def _sources(problem: Problem) -> dict[Any, Source]:
    sizes = (math.prod(problem.leading[:-1]), problem.leading[-1], problem.queries, problem.keys)
    axes = (On.BATCH, On.HEAD, On.QUERY, On.KEY)

    def counting(axis: int, first: Any = 0) -> Source:
        shape = [size if each == axis else 1 for each, size in enumerate(sizes)]
        return Source(
            first,
            lambda start: (jnp.arange(sizes[axis]) + jnp.int32(start)).reshape(shape),
            axes[axis] if axis > 1 or sizes[axis] > 1 else On.ARRAY,
        )

    def of(array: Array, batch: tuple[int, ...], tail: tuple[int, ...]) -> Source:
        shape = (sizes[0] if math.prod(batch) > 1 else 1, *tail)

        def arrange(x: Array) -> Array:
            x = x.reshape(*batch, *tail)
            return problem.flatten(x, 3) if shape[0] > 1 else x.reshape(shape)

        depends = On.ARRAY
        for axis, size in zip(axes, shape, strict=True):
            depends |= axis if size > 1 else On.NOTHING
        return Source(array, arrange, depends, array.dtype)

    def of_pairs(array: Array) -> Source:
        return of(array, array.shape[:-3], (1, 1, 1, *array.shape)[-3:])

    mask = problem.mask
    found: dict[Any, Source] = {
        name: counting(axis) for axis, name in enumerate(("batch", "head", "query", "key"))
    }
    found["query place"] = counting(2, 0 if mask.offset is None else mask.offset)
    if problem.bias is not None:
        bias = of_pairs(problem.bias)
        found["bias"] = bias if bias.dtype == jnp.bfloat16 else bias._replace(dtype=jnp.float32)
    for part in parts(mask):
        sides = [*part.segments, *filter(None, [part.positions])]
        for ids, _ in sides:
            found["query", id(ids)] = of(ids, ids.shape[:-1], (1, problem.queries, 1))
        for ids in [side[1] for side in sides] + ([] if part.valid is None else [part.valid]):
            found["key", id(ids)] = of(ids, ids.shape[:-1], (1, 1, problem.keys))
        found |= {("pair", id(array)): of_pairs(array) for array in part.arrays}
    return found
