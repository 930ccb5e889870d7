"""What every back end is given."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from attn_jax.ops.masks import Mask


@dataclasses.dataclass(frozen=True)
class Problem:
    """The checked arguments of one call of `attention`. Q, K and V have the same batch axes."""

    q: Float[Array, "*batch query heads d_k"]
    k: Float[Array, "*batch key heads d_k"]
    v: Float[Array, "*batch key heads d_v"]
    mask: Mask
    bias: Float[Array, "... query key"] | None
    scale: float
    dropout_rate: float
    """0 when there is no key."""
    key: PRNGKeyArray | None

    @property
    def queries(self) -> int:
        return self.q.shape[-3]

    @property
    def keys(self) -> int:
        return self.k.shape[-3]

    def flatten(self, x: Array, trailing: int) -> Array:
        """`x` with exactly one batch axis before its last `trailing` axes, as kernels want it."""
        tail = x.shape[-trailing:]
        tail = (1,) * (trailing - len(tail)) + tail
        return jnp.broadcast_to(x, self.q.shape[:-3] + tail).reshape(-1, *tail)

    def attends(self) -> Bool[Array, "... query #heads 1"]:
        """Which queries have any key at all. Kernels leave the others' output undefined."""
        radius = self.mask.window
        if radius is None:
            allowed = self.mask.dense(self.queries, self.keys)  # XLA fuses it into the reduction
        else:
            queries = jnp.arange(self.queries)[:, None]
            offset = 0 if self.mask.offset is None else self.mask.offset
            reach = min(radius, self.queries + self.keys)
            keys = jnp.clip(queries + offset + jnp.arange(-reach, reach + 1), 0, self.keys - 1)
            allowed = self.mask._at(queries, keys)
        return jnp.atleast_2d(allowed.any(axis=-1)).swapaxes(-1, -2)[..., None]
