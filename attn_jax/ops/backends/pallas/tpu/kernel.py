"""The two kernels as one differentiable function of a device's arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from attn_jax.ops.backends.pallas.tpu.backward import backward
from attn_jax.ops.backends.pallas.tpu.forward import forward
from attn_jax.ops.backends.pallas.tpu.planning import Plan


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_laid_out(plan: Plan, *inputs: Array) -> tuple[Array, Array]:
    """The output and the log-sum-exp, from arrays with the layouts `plan.inputs`."""
    out, largest, total = forward(plan, inputs)
    return out, largest + jnp.log(total)


def _forward(plan: Plan, *primals: Any) -> tuple[tuple[Array, Array], Any]:
    inputs = [primal.value for primal in primals]
    out, largest, total = results = forward(plan, inputs)
    # A dictionary's keys stay known while the backward pass is traced.
    wanted = {
        number: ()
        for number, primal in enumerate(primals)
        if primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)
    }
    return (out, largest + jnp.log(total)), (inputs, wanted, results)


def _backward(plan: Plan, saved: Any, cotangents: tuple[Any, Any]) -> tuple[Array | None, ...]:
    inputs, wanted, results = saved
    d_out, d_lse = (
        jnp.zeros(each.shape, each.dtype) if isinstance(each, SymbolicZero) else each
        for each in cotangents
    )
    d_lse = jnp.where(results[2] > 0, d_lse, 0)  # an empty row's -inf may have led to NaN
    found = backward(plan, inputs, list(wanted), results, d_out, d_lse)
    return tuple(found.get(number) for number in range(len(inputs)))


attend_laid_out.defvjp(_forward, _backward, symbolic_zeros=True)
