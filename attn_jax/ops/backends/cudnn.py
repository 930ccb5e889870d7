"""cuDNN's fused attention for NVIDIA GPUs, through `jax.nn.dot_product_attention`.

It knows causality, a causal window, a count of keys and grouped heads. Any other mask becomes an
array of queries by keys. Its own dropout would drop other weights than ours.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from attn_jax.ops.backends.problem import Problem, Result
from attn_jax.ops.device import current_device

_AS_ARRAY = {"offset", "segments", "arrays", "predicates", "either", "excluded"}
UNDERSTANDS = _AS_ARRAY | {"causal", "window", "valid", "bias", "grouped heads"}


def obstacle(problem: Problem) -> str | None:
    """Why cuDNN cannot do this job, if it cannot."""
    device, d_k = current_device(), problem.q.shape[-1]
    if device.platform != "gpu":
        return "it needs an NVIDIA GPU"
    if device.compute_capability < 8:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    if problem.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, not {problem.q.dtype}"
    widest = 256 if device.compute_capability == 9 else 128
    if d_k != problem.v.shape[-1] or d_k % 8 or d_k > widest:
        return f"d_k and d_v must be equal, a multiple of 8, and at most {widest}"
    if problem.bias is not None and problem.bias.dtype != problem.q.dtype:
        return f"it would round a {problem.bias.dtype} bias to {problem.q.dtype}"
    if _has_array(problem) and (problem.queries % 2 or problem.keys % 2):
        return "with a bias or this mask, lengths must be even"
    return None


def needs_dense_mask(problem: Problem) -> bool:
    """Whether it makes an array of queries by keys that it was not given."""
    mask, bias = problem.mask, problem.bias
    if problem.features & _AS_ARRAY or mask.window != _own_window(problem):
        return True
    if bias is not None and bias.shape[-2:] != (problem.queries, problem.keys):
        return True
    return mask.valid is not None and (mask.causal or bias is not None)


def _has_array(problem: Problem) -> bool:
    return problem.bias is not None or needs_dense_mask(problem)


def _is_causal(problem: Problem) -> bool:
    return problem.mask.causal and problem.mask.offset is None


def _own_window(problem: Problem) -> int | None:
    """The radius, if it is cuDNN's kind of window, which leaves every query a key."""
    return problem.mask.window if _is_causal(problem) and problem.queries <= problem.keys else None


def attend(problem: Problem, implementation: Literal["cudnn", "xla"] = "cudnn") -> Result:
    """With `implementation="xla"`, the same call runs on a machine without a GPU."""
    q, k, v = (problem.flatten(x, 3) for x in (problem.q, problem.k, problem.v))
    arrays, attends = dict[str, Array](), None
    if _has_array(problem):
        arrays, attends = _as_array(problem)
    elif problem.mask.valid is not None:
        # Nothing here depends on the keys' order, so the real ones can go first, and be counted.
        valid = problem.flatten(problem.mask.valid, 1)
        order, count = jnp.argsort(~valid, stable=True), valid.sum(axis=-1, dtype=jnp.int32)
        real = (jnp.arange(problem.keys) < count[:, None])[..., None, None]
        k, v = (jnp.where(real, jax.vmap(_permuted)(x, order), 0) for x in (k, v))
        arrays["key_value_seq_lengths"] = jnp.maximum(count, 1)  # one key of zeros gives zeros
    radius = _own_window(problem)
    kernel = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=_is_causal(problem),
        local_window_size=None if radius is None or radius >= problem.keys else (radius, 0),
        scale=problem.scale,
        implementation=implementation,
    )
    out = _mappable(kernel)({"query": q, "key": k, "value": v, **arrays})
    return (out if attends is None else jnp.where(attends, out, 0)).reshape(problem.q.shape), None


def _permuted(x: Array, order: Array) -> Array:
    return x.at[order].get(unique_indices=True, mode="promise_in_bounds")


def _as_array(problem: Problem) -> tuple[dict[str, Array], Array]:
    """The mask, or the bias with the mask in it; and which queries have any key.

    cuDNN computes the gradient of whatever comes as a bias, so a mask alone must not. JAX 0.10.2
    makes a bias of it all the same.
    """
    dtype, bias = problem.q.dtype, problem.bias
    allowed = problem.mask.dense(problem.queries, problem.keys, leading=problem.leading)
    allowed &= True if bias is None else bias != -jnp.inf
    attends = allowed.any(axis=-1, keepdims=True)
    if bias is None:
        name, array = "mask", allowed | ~attends
    else:  # cuDNN makes NaN of -inf, and of the difference of two scores near it
        hidden = jnp.asarray(-(2.0**15) if dtype == jnp.float16 else -(2.0**41), dtype)
        name, array = (
            "bias",
            jnp.where(allowed, jnp.maximum(bias, hidden / 2), jnp.where(attends, hidden, 0)),
        )

    def with_four_axes(x: Array) -> Array:
        return problem.flatten(x, 3) if x.ndim > 3 else x.reshape((1,) * (4 - x.ndim) + x.shape)

    return {name: with_four_axes(array)}, with_four_axes(attends).swapaxes(1, 2)


def _mappable(kernel: Callable[..., Array]) -> Callable[[dict[str, Array]], Array]:
    """Under `vmap`, a call for each element: JAX's own rule fails unless all inputs are mapped."""

    def call(arrays: dict[str, Array]) -> Array:
        return kernel(**arrays)

    def backward(back: Any, cotangent: Array) -> tuple[dict[str, Array | None]]:
        found = back(cotangent)[0].items()
        return ({name: None if x.dtype == jax.dtypes.float0 else x for name, x in found},)

    def forward(arrays: dict[str, Array]) -> tuple[Array, Any]:
        structures: list[Any] = []  # Those of two traces are alike, but do not compare equal.

        def flat(arrays: dict[str, Array]) -> list[Array]:
            leaves, structure = jax.tree.flatten(jax.vjp(call, arrays))
            structures.append(structure)
            return leaves

        leaves = sequential_vmap(flat)(arrays)
        return structures[0].unflatten(leaves)

    wrapped = jax.custom_vjp(lambda arrays: sequential_vmap(call)(arrays))
    wrapped.defvjp(forward, lambda back, cotangent: sequential_vmap(backward)(back, cotangent))
    return wrapped
