"""Shards one array as another is, where only the compiler knows how that is."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from attn_jax.ops.linear_map import linear_map


@jax.custom_jvp
def placed_like(x: Array, model: Array) -> Array:
    """`x`, sharded like `model`, which has its shape and type. So is its cotangent."""
    return _tied([model], [x])[0]


@placed_like.defjvp
def _placed_like_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    return placed_like(*primals), linear_map(_tied, _tied, primals[1:], tangents[:1], 1)[0]


def _tied(models: Sequence[Array], xs: Sequence[Array]) -> list[Array]:
    (model,), (x,) = models, xs
    if not any(isinstance(each, jax.core.Tracer) for each in (model, x)):
        return [jax.device_put(x, model.sharding) if len(model.sharding.device_set) > 1 else x]
    # The layout spreads from the model through a `where`, which XLA then removes.
    tied = jnp.where(jnp.ones_like(model, bool), _barrier.bind(x, direction=_NEITHER), model)
    return [_barrier.bind(tied, direction=_FORWARD)]


def _lower_barrier(context: Any, x: Any, direction: int) -> list[Any]:
    if not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        return [x]
    allowed = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), direction)
    return [sdy.propagation_barrier(x, allowed)]


# The identity, through which layouts spread only in the direction given, by Shardy's numbers.
_NEITHER, _FORWARD = 0, 1
_barrier = core.Primitive("layout_barrier")
_barrier.def_impl(lambda x, direction: x)
_barrier.def_abstract_eval(lambda x, direction: x)
mlir.register_lowering(_barrier, _lower_barrier)
ad.deflinear2(_barrier, lambda cotangent, x, direction: [cotangent])
batching.defvectorized(_barrier)
