"""A linear function with a hand-written transpose.

In a `custom_jvp` rule it gives what `custom_vjp` gives, without losing forward mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Linear = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
"""Of (fixed arrays, the arrays in which it is linear). It closes over no tracer."""

_primitive = core.Primitive("linear_map")
_primitive.multiple_results = True


def linear_map(
    forward: Linear, transposed: Linear, fixed: Sequence[Array], xs: Sequence[Array], results: int
) -> list[Array]:
    """`forward(fixed, xs)`, whose results have the types of the first `results` fixed arrays."""
    return _primitive.bind(
        *fixed, *xs, forward=forward, transposed=transposed, split=len(fixed), results=results
    )


def _apply(*arrays: Array, forward: Linear, split: int, **_: Any) -> list[Array]:
    return list(forward(arrays[:split], arrays[split:]))


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moving(changed: dict[int, Array]) -> list[Array]:
        return _apply(*(changed.get(i, array) for i, array in enumerate(arrays)), **params)

    return jax.jvp(of_moving, ({i: arrays[i] for i in moving},), (moving,))


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, transposed: Linear, split: int, **_: Any
) -> list[Array | None]:
    found = transposed(arrays[:split], [ad.instantiate_zeros(each) for each in cotangents])
    pairs = zip(arrays, [None] * split + list(found), strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]


def _batch(
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    *,
    forward: Linear,
    transposed: Linear,
    split: int,
    results: int,
) -> Any:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)

    def in_front(x: Array, axis: int | None) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)

    def mapped(function: Linear) -> Linear:
        in_axes = ([0] * results + list(axes[results:split]), 0)
        return lambda fixed, xs: jax.vmap(function, in_axes)(list(fixed), xs)

    fixed = [*(in_front(*pair) for pair in pairs[:results]), *arrays[results:split]]
    xs = [in_front(*pair) for pair in pairs[split:]]
    return linear_map(mapped(forward), mapped(transposed), fixed, xs, results), [0] * results


_primitive.def_impl(_apply)
_primitive.def_abstract_eval(lambda *types, results, **_: types[:results])
mlir.register_lowering(_primitive, mlir.lower_fun(_apply))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = lambda _, *args, **params: _batch(*args, **params)
