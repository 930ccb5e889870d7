"""Dropout as a pure function of its key."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32


def dropout(
    x: Float[Array, "*shape"], rate: float, key: PRNGKeyArray | None
) -> Float[Array, "*shape"]:
    """`x`, with each element zeroed with probability `rate` and the rest scaled up. No key, no dropout.

    >>> sorted(set(dropout(jnp.ones(100), 0.5, jax.random.key(0)).tolist()))
    [0.0, 2.0]
    """
    return dropout_at(x, rate, key, x.shape, ())


def dropout_at(
    x: Array, rate: float, key: PRNGKeyArray | None, shape: Sequence[int], last: Sequence[Array]
) -> Array:
    """Drops what `dropout` of a whole array of this `shape` would, in a part `x` of it.

    `last` gives each element's indices along the last few axes. Along the others `x` is whole.
    """
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate is at least 0 and below 1, not {rate}.")
    if key is None or rate == 0:
        return x
    keep = is_kept(_flat_indices(x.shape, shape, last), *seeds(key, shape), rate)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


def seeds(key: PRNGKeyArray, shape: Sequence[int]) -> tuple[UInt32[Array, ""], UInt32[Array, ""]]:
    """The two numbers that decide the dropout of an array of this shape."""
    words = jax.random.key_data(key)
    part = words[1] if len(words) == 3 else jnp.uint32(0)
    return words[0] + part * jnp.uint32(math.prod(shape) % 2**32), words[-1]


def is_kept(index: UInt32[Array, "*shape"], first: Array, second: Array, rate: float) -> Array:
    """For the elements with these flat indices."""
    return _hash(index, first, second) >= jnp.uint32(rate * 2**32)


def for_part_of_batch(key: PRNGKeyArray, number: Int[Array, ""]) -> PRNGKeyArray:
    """A key for one of several equal runs of rows, which drops what the whole batch would drop there.

    The number stays with every key that is derived from it, also by `jax.random`.
    """
    return jax.random.wrap_key_data(_with_part(jax.random.key_data(key), number), impl=_OF_A_PART)


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """`count` keys for dropout, or `count` times None when dropout is off.

    Hashes rather than `jax.random.split`: a model splits hundreds of keys in a step, and XLA
    compiles a loop for each Threefry call.
    """
    if key is None:
        return [None] * count
    words = jax.random.key_data(key)
    pairs = _hash(_flat_indices((count, 2), (count, 2), ()), words[0], words[-1])
    if len(words) == 3:
        return [
            jax.random.wrap_key_data(each, impl=_OF_A_PART) for each in _with_part(pairs, words[1])
        ]
    return [jax.random.wrap_key_data(pair, impl="threefry2x32") for pair in pairs]


def _with_part(pairs: UInt32[Array, "*batch 2"], number: Array) -> UInt32[Array, "*batch 3"]:
    part = jnp.broadcast_to(jnp.uint32(number), pairs.shape[:-1])
    return jnp.stack([pairs[..., 0], part, pairs[..., 1]], axis=-1)


def _threefry(words: UInt32[Array, " 3"]) -> PRNGKeyArray:
    return jax.random.wrap_key_data(words[::2], impl="threefry2x32")


def _keeping_part(derive: Any) -> Any:
    return lambda words, how: _with_part(
        jax.random.key_data(derive(_threefry(words), how)), words[1]
    )


_OF_A_PART: Any = define_prng_impl(
    key_shape=(3,),
    seed=lambda seed: _with_part(jax.random.key_data(jax.random.key(seed)), jnp.uint32(0)),
    split=_keeping_part(jax.random.split),
    fold_in=_keeping_part(jax.random.fold_in),
    random_bits=lambda words, bits, shape: jax.random.bits(_threefry(words), shape, f"uint{bits}"),
    name="threefry of a part",
    tag="part",
)


def _flat_indices(own: Sequence[int], whole: Sequence[int], last: Sequence[Array]) -> Array:
    index, given = jnp.zeros(own, jnp.uint32), len(whole) - len(last)
    for axis in range(len(whole)):
        along = (
            last[axis - given] if axis >= given else jax.lax.broadcasted_iota(jnp.uint32, own, axis)
        )
        index += along.astype(jnp.uint32) * jnp.uint32(math.prod(whole[axis + 1 :]) % 2**32)
    return index


def _hash(index: UInt32[Array, "*shape"], first: Array, second: Array) -> UInt32[Array, "*shape"]:
    """A keyed hash of each element's index.

    It costs a few integer operations, fuses into its consumer, and is the same on every mesh.
    Threefry would take a quarter of a small model's training step.
    """
    return _avalanche(_avalanche(index + first) ^ second)


def _avalanche(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
