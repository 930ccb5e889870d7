"""What every back end is given."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax.ops.masks import Mask, parts
from attn_jax.ops.views import At, View, allowed_at, whole_view

Score = Callable[[Float[Array, "..."], At], Float[Array, "..."]]
Result = tuple[Float[Array, "*batch query heads d_v"], Float[Array, "*batch heads query"] | None]
"""The output, and if it is wanted, the log of each softmax's sum."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """The checked arguments of one call of `attention`. Q, K and V have the same batch axes.

    The mask's `causal` and `window` go by indices and its offset. Its `positions`, if it has any, are
    only for predicates and the score function.
    """

    q: Float[Array, "*batch query heads d_k"]
    k: Float[Array, "*batch key key_heads d_k"]
    v: Float[Array, "*batch key key_heads d_v"]
    mask: Mask
    bias: Float[Array, "... query key"] | None = None
    scale: float = 1.0
    score: Score | None = None
    dropout_rate: float = 0.0
    """0 when there is no key."""
    key: PRNGKeyArray | None = None
    wants_lse: bool = False

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def features(self) -> set[str]:
        """All that it asks of a back end. A new field of `Mask` is one without a word here."""
        used = {
            field.name
            for part in parts(self.mask)
            for field in dataclasses.fields(part)
            if (value := getattr(part, field.name)) is not field.default
            and not (isinstance(value, tuple) and not value)
        }
        asked = {
            "bias": self.bias is not None,
            "score": self.score is not None,
            "dropout": self.key is not None,
            "lse": self.wants_lse,
            "grouped heads": self.group > 1,
        }
        # Positions matter only to the score function and predicates, which are features themselves.
        return used - {"finite", "positions"} | {name for name in asked if asked[name]}

    @property
    def leading(self) -> tuple[int, ...]:
        """The sizes (*batch, heads) of the scores."""
        return (*self.q.shape[:-3], self.q.shape[-2])

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def queries(self) -> int:
        return self.q.shape[-3]

    @property
    def keys(self) -> int:
        return self.k.shape[-3]

    @property
    def is_long(self) -> bool:
        """Up to a million scores a head, holding them all is faster than recomputing them."""
        return self.queries * self.keys > 2**20

    def flatten(self, x: Array, trailing: int) -> Array:
        """`x` with exactly one batch axis before its last `trailing` axes, as kernels want it."""
        tail = x.shape[-trailing:]
        tail = (1,) * (trailing - len(tail)) + tail
        return jnp.broadcast_to(x, self.q.shape[:-3] + tail).reshape(-1, *tail)

    def attends(self) -> Bool[Array, "... query #heads 1"]:
        """Which queries have any key at all. Kernels leave the others' output undefined."""
        radius = self.mask.window
        if radius is None:
            allowed = self.mask.dense(self.queries, self.keys, leading=self.leading)  # XLA fuses it
        else:
            queries = jnp.arange(self.queries)[:, None]
            offset = 0 if self.mask.offset is None else self.mask.offset
            reach = min(radius, self.queries + self.keys)
            keys = jnp.clip(queries + offset + jnp.arange(-reach, reach + 1), 0, self.keys - 1)
            allowed = allowed_at(self.mask, queries, keys, self.leading)
        return jnp.atleast_2d(allowed.any(axis=-1)).swapaxes(-1, -2)[..., None]


class Shard(NamedTuple):
    """Where the arrays of a problem lie in those of a larger one, which has the same keys."""

    of: tuple[int, int, int, int]
    """The larger one's examples, heads, queries and keys."""
    batch: Int[Array, "..."]
    """As in `At`."""
    head: Int[Array, "..."]
    number: int | Int[Array, ""] = 0
    """Among the equal runs of queries."""
    first_query: int | Int[Array, ""] = 0

    @classmethod
    def whole(cls, problem: Problem) -> "Shard":
        *batch, heads = problem.leading
        at = whole_view(Mask(), 1, 1, problem.leading).at
        return cls((math.prod(batch), heads, problem.queries, problem.keys), at.batch, at.head)

    def moved(self, mask: Mask) -> Mask:
        offset = self.first_query + (0 if mask.offset is None else mask.offset)
        return dataclasses.replace(mask, offset=offset)

    def placed(self, view: View) -> View:
        index = self.first_query + view.at.query_index
        return view._replace(
            at=view.at._replace(batch=self.batch, head=self.head, query_index=index)
        )

    def indices(self, queries: Array, keys: Array) -> tuple[Array, ...]:
        """Into an array of the shape `of`."""
        return self.batch, self.head, self.first_query + queries, keys
