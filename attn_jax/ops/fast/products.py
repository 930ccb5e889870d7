"""The layers' products and sums, as the device is best at them. Float32 is float32 on every device."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attn_jax.ops import layout
from attn_jax.ops.device import current_device
from attn_jax.ops.fast.chunked_loss import projected_cross_entropy
from attn_jax.ops.fast.low_precision_loss import narrow_cross_entropy
from attn_jax.ops.fast.low_precision_norm import narrow_norm
from attn_jax.ops.losses import cross_entropy
from attn_jax.ops.norms import layer_norm, rms_norm


def affine(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"], bias: Array | None
) -> Float[Array, "*batch outputs"]:
    """x W + b, in the precision of x."""
    rows = x.reshape(-1, x.shape[-1]) if current_device().flat_products else x
    y = matmul(rows, kernel.astype(x.dtype)).reshape(*x.shape[:-1], kernel.shape[1])
    return y if bias is None else y + per_token(bias.astype(x.dtype), y)


def per_token(vector: Array, x: Array) -> Array:
    """`vector`, for broadcasting against `x`.

    For flat products it is spread out by an outer product. XLA makes a plain broadcast of that, but
    keeps its gradient a product, which is eight times as fast as its sum over several axes.
    """
    if not current_device().flat_products:
        return vector
    ones = jnp.ones((math.prod(x.shape[:-1]), 1), vector.dtype)
    return (ones @ vector[None]).reshape(x.shape)


def normalised(
    x: Array, scale: Array, bias: Array | None, *, centre: bool, epsilon: float
) -> Array:
    """`layer_norm` or, without `centre`, `rms_norm`."""
    scale, shift = per_token(scale, x), 0.0 if bias is None else per_token(bias, x)
    if x.dtype == jnp.bfloat16:
        return narrow_norm(x, scale, shift, centre=centre, epsilon=epsilon)
    if centre:
        return layer_norm(x, scale, shift, epsilon=epsilon)
    return rms_norm(x, scale, epsilon=epsilon)


def left_product(rows: Array, x: Array) -> Array:
    """`x @ rows.T` in float32, with `rows` as the left factor, which need not be repacked."""
    flat = x.reshape(-1, x.shape[-1])
    product = jax.lax.dot_general(
        rows, flat, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
    )
    return swapped(product, 0, 1).reshape(*x.shape[:-1], len(rows))


def swapped(product: Array, axis: int, other: int) -> Array:
    """Without the barrier, XLA would swap the product's factors to spare the transpose."""
    return jax.lax.optimization_barrier(product).swapaxes(axis, other)


def narrow_product(
    x: Float[Array, "*batch inputs"], rows: Array, scales: Float[Array, " outputs"] | None
) -> Float[Array, "*batch outputs"]:
    """`x @ rows.T` in float32, with `x` rounded to the type of `rows`: to int8, vector by vector."""
    flat = x.reshape(-1, x.shape[-1]) if current_device().flat_products else x
    if scales is None:
        y = einsum("...d,vd->...v", flat.astype(rows.dtype), rows, jnp.float32)
    else:
        flat = flat.astype(jnp.float32)
        own = jnp.maximum(abs(flat).max(axis=-1, keepdims=True) / 127, jnp.finfo(jnp.float32).tiny)
        y = einsum("...d,vd->...v", jnp.rint(flat / own).astype(jnp.int8), rows, jnp.int32)
        y = y.astype(jnp.float32) * own * scales
    return y.reshape(*x.shape[:-1], len(rows))


def logits(
    x: Float[Array, "*batch width"], table: Float[Array, "vocab width"], bias: Array | None
) -> Float[Array, "*batch vocab"]:
    """`x @ table.T + bias`, in float32."""
    devices = max(1, jax.sharding.get_abstract_mesh().size)
    if math.prod(x.shape[:-1]) <= current_device().left_product_rows * devices:
        found = left_product(table.astype(x.dtype), x)
    else:
        found = einsum("...d,vd->...v", x, table.astype(x.dtype), jnp.float32)
    return layout.constrain(found if bias is None else found + bias, tensor_axis=-1)


def summed_loss(
    x: Float[Array, "*batch width"],
    table: Float[Array, "vocab width"],
    bias: Array | None,
    labels: Int[Array, "*batch"],
    counted: Bool[Array, "*batch"],
    smoothing: float,
) -> Float[Array, ""]:
    """The cross-entropy of `logits`, summed over the positions that are `counted`."""
    chunk = current_device().cache_tokens
    if chunk and layout.activation_spec(x.shape) is None and x.dtype == jnp.float32:
        weights = counted.astype(x.dtype)
        return projected_cross_entropy(
            x, table, bias, labels, weights, smoothing=smoothing, chunk=chunk
        )
    if x.dtype == jnp.bfloat16:
        each = narrow_cross_entropy(x, table, bias, labels, smoothing=smoothing)
    else:
        each = cross_entropy(logits(x, table, bias), labels, smoothing=smoothing)
    return jnp.where(counted, each, 0).sum()


def einsum(subscripts: str, x: Array, y: Array, dtype: Any = None) -> Array:
    return jnp.einsum(subscripts, x, y, precision=precision(x, y), preferred_element_type=dtype)


def precision(*factors: Array) -> str | None:
    """The `precision` for a product of these."""
    return "highest" if jnp.result_type(*factors) == jnp.float32 and _would_round() else None


def matmul(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=precision(x, y))


def true_float32(wanted: bool) -> contextlib.AbstractContextManager:
    """For tracing a whole program, with its optimizer and any layers of the user's own."""
    if wanted and _would_round():
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def in_true_float32(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """For a kernel that takes no `precision`, and whose gradient is traced after it has returned."""

    def precisely(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return function(*arguments)

        return call

    wrapped = jax.custom_vjp(precisely(kernel))
    wrapped.defvjp(
        precisely(lambda *arguments: jax.vjp(kernel, *arguments)),
        precisely(lambda backward, cotangent: backward(cotangent)),
    )
    return wrapped


def _would_round() -> bool:
    """A precision that the user has set for JAX as a whole stands."""
    return current_device().rounds_float32 and jax.config.jax_default_matmul_precision is None  # type: ignore[attr-defined]
