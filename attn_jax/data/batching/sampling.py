"""Which item a row gets, as a function of its number alone, in memory that does not grow with the data."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

_ROUNDS = 6
_CYCLE = 1024  # rows, after which sources take their turns in the same order again


def uniform(seed: Sequence[int], count: int) -> Float[np.ndarray, " count"]:
    """In [0, 1). NumPy keeps PCG64's bits the same in every version, but not `Generator`'s methods."""
    return (np.random.PCG64(list(seed)).random_raw(count) >> 11) * 2.0**-53


def shuffled(places: Int[np.ndarray, " n"], count: int, seed: Sequence[int]) -> np.ndarray:
    """What a random order of `range(count)` has at these places. A Feistel network finds each alone.

    >>> sorted(shuffled(np.arange(5), 5, [0]).tolist())
    [0, 1, 2, 3, 4]
    """
    bits = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    keys, low = np.random.PCG64(list(seed)).random_raw(_ROUNDS), np.uint64(2 ** int(bits) - 1)
    found, outside = places.astype(np.uint64), np.ones(len(places), bool)
    while outside.any():  # the network's range is a power of four, so some go round again
        left, right = found[outside] >> bits, found[outside] & low
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> np.uint64(32)) & low
        found[outside] = left << bits | right
        outside = found >= count
    return found.astype(np.int64)


def window_starts(
    numbers: Int[np.ndarray, " rows"], total: int, length: int, seed: int
) -> np.ndarray:
    """Of windows on `total` tokens. Each epoch cuts them at other places, and takes them in another order.

    The text is read as a ring, so that its first and last tokens come up as often as any.
    """
    count = -(-total // length)
    epochs, places = np.divmod(numbers, count)
    starts = np.zeros(len(numbers), np.int64)
    for epoch in np.unique(epochs).tolist():
        own, shift = epochs == epoch, int(uniform([seed, epoch, 0], 1)[0] * length)
        starts[own] = (shift + length * shuffled(places[own], count, [seed, epoch, 1])) % total
    return starts


class Turns:
    """Deals rows out among sources, evenly over time. Each gets one in a cycle at least.

    >>> [part.tolist() for part in Turns([3, 1]).of(np.arange(8))]
    [[0, 0, 1, 0, 0, 0, 1, 0], [0, 1, 0, 2, 3, 4, 1, 5]]
    """

    def __init__(self, shares: Sequence[float] | np.ndarray) -> None:
        cycle = _CYCLE * max(1, len(shares) // 4)
        self._counts = np.maximum(1, np.round(cycle * np.divide(shares, np.sum(shares)))).astype(
            int
        )
        sources = np.repeat(np.arange(len(shares)), self._counts)
        ranks = np.concatenate([np.arange(count) for count in self._counts])
        order = np.argsort((ranks + 0.5) / self._counts[sources], kind="stable")
        self._sources, self._ranks = sources[order], ranks[order]

    def of(self, numbers: Int[np.ndarray, " rows"]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's source, and its number among the rows of that source."""
        cycles, places = np.divmod(numbers, len(self._sources))
        sources = self._sources[places]
        return sources, cycles * self._counts[sources] + self._ranks[places]
