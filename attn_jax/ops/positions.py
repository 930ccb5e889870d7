"""The ways to tell a Transformer about word order (section 3.5, and two later ones)."""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int

from attn_jax.ops.device import current_device


def sinusoidal_positions(
    positions: Int[ArrayLike, "*shape"], width: int, *, dtype: DTypeLike = jnp.float32
) -> Float[Array, "*shape width"]:
    """PE(pos, 2i) = sin(pos / 10000^(2i / width)), and PE(pos, 2i + 1) is the cosine.

    >>> sinusoidal_positions(jnp.arange(3), 5)[0].tolist()
    [0.0, 1.0, 0.0, 1.0, 0.0]
    """
    angles = _angles(positions, _frequencies(width))
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return pairs.reshape(*angles.shape[:-1], 2 * angles.shape[-1])[..., :width].astype(dtype)


def fairseq_positions(positions: Int[Array, "*shape"], width: int) -> Float[Array, "*shape width"]:
    """M2M-100's: all sines first, the slowest of period 2π · 10000, and positions counted from 2."""
    frequencies = 10000.0 ** -np.linspace(0, 1, width // 2)
    angles = jnp.float32(positions + 2)[..., None] * frequencies.astype(np.float32)
    odd = jnp.zeros((*positions.shape, width % 2))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles), odd], axis=-1)


def learned_positions(
    positions: Int[ArrayLike, "*shape"], table: Float[Array, "limit width"]
) -> Float[Array, "*shape width"]:
    """Rows of a trained table. A position past its end raises, or under `jit` gives NaN.

    >>> learned_positions(jnp.array([1]), jnp.eye(2)).tolist()
    [[0.0, 1.0]]
    """
    if not isinstance(positions, jax.core.Tracer):
        needed = np.max(np.asarray(positions), initial=-1) + 1
        if needed > len(table):
            raise ValueError(
                f"These learned positions have a limit of {len(table)} tokens, and the input has "
                f"{needed}. Shorten it, or use sinusoids, which have no limit."
            )
    return jnp.take(table, jnp.asarray(positions), axis=0, mode="fill", fill_value=jnp.nan)


class RotaryScaling(NamedTuple):
    """Slows rotary positions down by `factor`, so that a longer text has angles that the model knows.

    "linear" slows every channel (Chen et al., 2023). "yarn" (Peng et al., 2023) and "llama3" slow
    those that make under `turns[0]` turns in the trained `length`, leave those that make over
    `turns[1]`, and blend the rest. "yarn" also multiplies queries and keys by `gain`.
    """

    kind: Literal["linear", "yarn", "llama3"]
    factor: float
    length: int | None = None
    turns: tuple[float, ...] | None = None
    gain: float | None = None

    def apply(self, width: int, base: float) -> tuple[np.ndarray, float]:
        """The frequencies of a head of this width, and the factor on its channels."""
        frequencies, gain = _frequencies(width, base), 1.0
        if self.kind == "linear":
            return frequencies / self.factor, gain
        if self.kind not in ("yarn", "llama3") or not self.length:
            raise ValueError(
                f'Rotary scaling is "linear", or "yarn" or "llama3" with a length: {self}.'
            )
        turns = frequencies * self.length / math.tau
        if self.kind == "llama3":
            slowed = np.interp(turns, self.turns or (1, 4), (1, 0))
        else:  # it blends by a channel's number, between whole channels
            last, first = (
                np.log(turns[0] / np.array(self.turns or (1, 32))) * width / 2 / np.log(base)
            )
            first, last = max(math.floor(first), 0), min(math.ceil(last), width - 1)
            slowed = np.clip((np.arange(len(turns)) - first) / ((last - first) or 1e-3), 0, 1)
            gain = self.gain or 1 + 0.1 * math.log(self.factor)
        return frequencies * (1 - slowed + slowed / self.factor), gain


def rotary_positions(
    x: Float[Array, "*batch length heads dim"],
    positions: Int[ArrayLike, "*#batch length"],
    *,
    base: float = 10000.0,
    scaling: RotaryScaling | None = None,
) -> Float[Array, "*batch length heads dim"]:
    """Turns queries or keys by their position, so that their products depend on distance alone.

    Channel i is paired with channel i + dim / 2, and turns by position / base^(2i / dim)
    (Su et al., 2021).

    >>> rotary_positions(jnp.ones((1, 1, 2)), jnp.array([0])).tolist()
    [[[1.0, 1.0]]]
    """
    if x.shape[-1] % 2:
        raise ValueError(f"Rotary positions turn pairs of channels; {x.shape[-1]} is odd.")
    width = x.shape[-1]
    frequencies, gain = scaling.apply(width, base) if scaling else (_frequencies(width, base), 1.0)
    angles = _angles(positions, frequencies)[..., None, :]
    sin, cos = gain * jnp.sin(angles), gain * jnp.cos(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def relative_bias(
    query_positions: Int[ArrayLike, "*batch query"],
    key_positions: Int[ArrayLike, "*batch key"],
    table: Float[Array, "buckets heads"],
    *,
    bidirectional: bool = True,
    max_distance: int = 128,
) -> Float[Array, "*batch heads query key"]:
    """A learned score for each head and distance, to pass as `bias` (Raffel et al., 2020).

    Short distances have a bucket each; longer ones share buckets that widen up to `max_distance`.
    If `bidirectional`, the second half of the table is for keys that follow the query.

    >>> relative_bias(jnp.arange(2), jnp.arange(2), jnp.arange(8.0)[:, None]).tolist()
    [[[0.0, 5.0], [1.0, 0.0]]]
    """
    ahead = jnp.asarray(key_positions)[..., None, :] - jnp.asarray(query_positions)[..., None]
    buckets = len(table) // 2 if bidirectional else len(table)
    exact = buckets // 2
    if not 0 < exact < max_distance:
        raise ValueError(f"{len(table)} buckets do not suit a max_distance of {max_distance}.")
    # Worked out in NumPy, so that no device's logarithm can move a bucket's edge.
    distances = np.arange(max_distance + 1)
    growth = np.log(np.maximum(distances, exact) / exact) / math.log(max_distance / exact)
    shared = np.minimum(exact + (growth * (buckets - exact) + 1e-9).astype(int), buckets - 1)
    starts = np.where(distances < exact, distances, shared).searchsorted(np.arange(1, buckets))
    distance = abs(ahead) if bidirectional else jnp.maximum(-ahead, 0)
    bucket = sum(
        (distance >= start for start in starts[starts <= max_distance]), jnp.zeros_like(ahead)
    )
    if bidirectional:
        bucket += buckets * (ahead > 0)
    if not current_device().looks_up_by_product:
        return jnp.moveaxis(jnp.asarray(table)[bucket], -1, -3)
    rows = jax.nn.one_hot(bucket, len(table), dtype=table.dtype)
    return jnp.einsum("...qkb,bh->...hqk", rows, table, precision="highest")


def _frequencies(width: int, base: float = 10000.0) -> Float[np.ndarray, " half"]:
    return base ** (-np.arange(0, width, 2) / width)


def _angles(positions: ArrayLike, frequencies: np.ndarray) -> Float[Array, "... half"]:
    """Always float32: bfloat16 cannot tell position 256 from 257."""
    return jnp.asarray(positions, jnp.float32)[..., None] * frequencies.astype(np.float32)


def alibi_slopes(heads: int) -> Float[Array, " heads"]:
    """What a unit of distance takes from each head's scores (Press, Smith and Lewis, 2022).

    Heads beyond a power of two take every other slope of twice as many heads, as in their code.

    >>> alibi_slopes(3).tolist()
    [0.0625, 0.00390625, 0.25]
    """
    whole = 2 ** (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return jnp.array([2 ** (-4 * step / whole) for step in steps])
