"""Checks of one device at a time: attention, and a matrix product."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax import ops
from attn_jax.ops import backends
from attn_jax.ops.backends.problem import Problem
from attn_jax.planning.chips import CHIPS
from attn_jax.runner.checks import Failure, compare

_LENGTH, _HEADS, _WIDTH = 512, 2, 64
_TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}
_LEAST_SHARE_OF_PEAK = 0.25  # a card that is limited by its power reaches about half


def reference() -> str:
    """In float64 on the host, so it also finds a device whose float32 is less than that."""
    q, k, v, _ = _inputs("float32")
    scores = np.einsum("bqhd,bkhd->bhqk", np.float64(q), np.float64(k), optimize=True)
    weights = np.exp(scores / _WIDTH**0.5) * np.tri(_LENGTH)
    weights /= weights.sum(axis=-1, keepdims=True)
    expected = np.einsum("bhqk,bkhd->bqhd", weights, np.float64(v), optimize=True)
    attend = jax.jit(functools.partial(ops.attention, backend="reference"))
    error = compare(attend(q, k, v, ops.causal_mask()), expected, 2e-5, "against NumPy")
    return f"float32 is within {error:.0e} of NumPy's float64"


def backend(name: str) -> str:
    """Values and gradients against the reference, in each precision that the back end takes."""
    packed = np.stack([np.repeat([1, 2, 3, 0], [200, 60, 180, 72]), np.zeros(_LENGTH, int)])
    masks = {
        "causal": ops.causal_mask(),
        "packed": ops.segment_mask(packed),
        "packed and causal": ops.segment_mask(packed) & ops.causal_mask(),
        "window and padding": ops.window_mask(40) & ops.padding_mask(packed[0] > 0),
    }
    found, more = [], {"score", "dropout"} <= backends.BACKENDS[name].UNDERSTANDS
    for dtype, tolerance in _TOLERANCES.items():
        inputs, errors = _inputs(dtype), []
        if why := backends.obstacle(name, Problem(inputs[0], inputs[1], inputs[2], ops.Mask())):
            found.append(f"not for {dtype}: {why}")
            continue
        exact = [x.astype(np.float32) for x in inputs]
        for case, mask in masks.items():
            pairs = zip(
                _attend(name, more, mask, *inputs),
                _attend("reference", more, mask, *exact),
                strict=True,
            )
            for part, (ours, expected) in zip(("output", "dq", "dk", "dv"), pairs, strict=True):
                errors.append(compare(ours, expected, tolerance, f"{part}, {case}, {dtype}"))
        found.append(f"{dtype} within {max(errors):.0e}")
    return "; ".join(found)


def product() -> str:
    """Of the slowest of this host's devices."""
    devices = jax.local_devices()
    on_cpu, chip = devices[0].platform == "cpu", CHIPS.get(devices[0].device_kind)
    size, dtype = (1024, "float32") if on_cpu else (8192, "bfloat16")
    rate = min(_product_rate(device, size, dtype) for device in devices[: 1 if on_cpu else None])
    speed = f"{rate / 1e12:.3g} TFLOP/s in {dtype}"
    if chip is None:
        return f"{speed}; this device's peak is not known"
    speed += f", {rate / chip.flops:.0%} of the peak"
    if rate < _LEAST_SHARE_OF_PEAK * chip.flops:
        raise Failure(f"only {speed}. Is the device shared, or throttled?")
    return speed


def _product_rate(device: Any, size: int, dtype: str) -> float:
    rows = (
        np.random.default_rng(0).standard_normal((size, size), np.float32).astype(jnp.dtype(dtype))
    )
    x, multiply, times = jax.device_put(rows, device), jax.jit(jnp.matmul), []
    expected = rows[:4].astype(np.float32) @ rows.astype(np.float32)
    compare(multiply(x, x)[:4], expected, _TOLERANCES[dtype], f"the product on {device}")
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([multiply(x, x) for _ in range(8)])
        times.append((time.perf_counter() - start) / 8)
    return 2 * size**3 / min(times)


def _inputs(dtype: str) -> list[Any]:
    """Q, K, V, and a cotangent for the output."""
    arrays = np.random.default_rng(0).normal(size=(4, 2, _LENGTH, _HEADS, _WIDTH))
    return list(arrays.astype(jnp.dtype(dtype)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(name: str, more: bool, mask: ops.Mask, *arrays: Any) -> tuple[Any, ...]:
    """With `more`, also with dropout and a score function."""

    def score(scores: Any, at: ops.At) -> Any:
        return scores - 0.01 * (at.head + 1) * abs(at.query - at.key)

    *qkv, cotangent = arrays
    options: Any = {"score": score, "dropout_rate": 0.1, "key": jax.random.key(0)} if more else {}
    out, backward = jax.vjp(
        functools.partial(ops.attention, mask=mask, backend=name, **options), *qkv
    )
    return out, *backward(cotangent)
