"""Overlapping windows on a text that is too long to be read at once."""

import itertools
from typing import NamedTuple

_MOST_OVERLAP = 128  # tokens, as in BERT's own question answering


class Window(NamedTuple):
    start: int
    end: int
    own: slice
    """The tokens that have more context here than in any other window. These cover the text once."""


def windows(length: int, room: int) -> list[Window]:
    """Neighbours share half of the `room`, up to 128 tokens.

    >>> [(w.start, w.end, w.own.start, w.own.stop) for w in windows(9, 4)]
    [(0, 4, 0, 3), (2, 6, 3, 5), (4, 8, 5, 7), (6, 9, 7, 9)]
    """
    overlap = min(room // 2, _MOST_OVERLAP)
    starts = range(0, max(1, length - overlap), room - overlap)
    edges = [0, *(start + overlap // 2 for start in starts[1:]), length]
    return [
        Window(start, min(start + room, length), slice(*own))
        for start, own in zip(starts, itertools.pairwise(edges), strict=True)
    ]
