"""Dropout as a pure function of its key."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

_part: contextvars.ContextVar[Array] = contextvars.ContextVar("part of the batch")


def dropout(
    x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None
) -> Float[Array, "*shape"]:
    """Zeroes each element with probability `rate` and scales up the rest. No key, no dropout.

    >>> sorted(set(dropout(jnp.ones(100), 0.5, jax.random.key(0)).tolist()))
    [0.0, 2.0]
    """
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate is at least 0 and below 1, not {rate}.")
    if key is None or rate == 0:
        return x
    first = jnp.uint32(_part.get(0)) * jnp.uint32(x.size % 2**32)
    keep = _random_bits(key, x.shape, first) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


@contextlib.contextmanager
def part_of_batch(number: Array) -> Iterator[None]:
    """While tracing one of several equal runs of rows: drop what the whole batch would drop there."""
    token = _part.set(number)
    try:
        yield
    finally:
        _part.reset(token)


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """`count` keys for dropout, or `count` times None when dropout is off.

    Hashes rather than `jax.random.split`: a model splits hundreds of keys in a step, and XLA
    compiles a loop for each Threefry call.
    """
    if key is None:
        return [None] * count
    words = _random_bits(key, (count, 2))
    return [jax.random.wrap_key_data(pair, impl="threefry2x32") for pair in words]


def _random_bits(
    key: PRNGKeyArray, shape: tuple[int, ...], first: Array | int = 0
) -> UInt32[Array, "*shape"]:
    """A keyed hash of each element's index.

    It costs a few integer operations, fuses into its consumer, and is the same on every mesh.
    Threefry would take a quarter of a small model's training step.
    """
    words = jax.random.key_data(key)
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = jnp.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return _avalanche(_avalanche(index + (words[0] + first)) ^ words[-1])


def _avalanche(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
