"""The sizes of a kernel's job, and the kinds of its operands."""

import enum
from typing import Any, NamedTuple


class Kind(enum.Enum):
    """What an array varies with. A value says how a TPU lays out its last two axes."""

    QUERIES = "[height, query]"
    ALL_QUERIES = "[height, query], held whole"
    KEYS = "[height, key]"
    COLUMN = "[key, 1]"
    PAIRS = "[key, query]"
    DISTANCES = "[8, distance], each row one further to the right, held whole"
    TABLE = "[entry, 128], the same in all lanes, held whole"


class Sizes(NamedTuple):
    """Of one device's share of the problem."""

    rows: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    d_k: int
    d_v: int
    dtype: Any


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
