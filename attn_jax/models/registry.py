"""The attentions that users have named, and what a plain function can be trusted with."""

import concurrent.futures
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.errors import UserError, suggestion
from attn_jax.ops.dropout import dropout

REGISTERED: dict[str, Any] = {}
_LONGEST_PROBE = 2048


def registered(name: str) -> Any:
    """A function, a class, or None for the paper's attention."""
    if name not in (known := ["softmax", *REGISTERED]):
        raise UserError(
            f"Unknown model.attention {name!r}. {suggestion(name, known)} If it is your own, first "
            "import the code that registers it: in a command, with --import FILE."
        )
    return REGISTERED.get(name)


@jax.tree_util.register_pytree_node_class
class NamedFunction:
    """Whichever function has this name now.

    That function is part of the model's structure, so running a notebook's cell again makes `jit`
    trace again.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def tree_flatten(self) -> tuple[tuple[()], tuple[str, Any]]:
        return (), (self.name, REGISTERED[self.name])

    @classmethod
    def tree_unflatten(cls, structure: tuple[str, Any], _: Any) -> "NamedFunction":
        return cls(structure[0])

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Any,
        *,
        dropout_rate: float,
        key: PRNGKeyArray | None,
        **options: Any,
    ) -> Array:
        function = REGISTERED[self.name]
        k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))
        if dropout_arguments(function):
            return function(q, k, v, mask, dropout_rate=dropout_rate, key=key, **options)
        out = function(q, k, v, mask, **options)
        if key is None or not dropout_rate:
            return out
        try:
            weights = weights_of(lambda values: function(q, k, values, mask, **options), k)
        except (TypeError, ValueError):
            raise UserError(
                f"The attention {self.name} does not show its weights, so they cannot be dropped "
                "for it. Give it the arguments dropout_rate and key, or set "
                "model.attention_dropout=0."
            ) from None
        change = dropout(weights, dropout_rate, key) - weights
        return out + jnp.einsum("...hqk,...khd->...qhd", change, v).astype(out.dtype)

    def ignores_order(self, config: ModelConfig) -> bool:
        """A cache gives it a few queries, and the keys of all beams interleaved."""
        shape = min(config.max_length, _LONGEST_PROBE), config.heads
        widths = config.key_width, config.value_width
        return _ignores_order(
            REGISTERED[self.name], *shape, *widths, config.positions == "relative"
        )


def dropout_arguments(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that switch dropout off, if it names both. `**options` might swallow them."""
    off = {"dropout_rate": 0.0, "key": None}
    return off if off.keys() <= inspect.signature(function).parameters.keys() else {}


def weights_of(attend: Callable[[Array], Array], k: Array) -> Array:
    """With one-hot values, an attention's output is its weights."""
    keys = k.shape[-3]
    one_hot = jnp.broadcast_to(jnp.eye(keys, dtype=k.dtype)[:, None], (*k.shape[:-1], keys))
    return attend(one_hot).swapaxes(-3, -2)


@functools.lru_cache(maxsize=32)
def _ignores_order(
    function: Callable[..., Array], length: int, heads: int, d_k: int, d_v: int, biased: bool
) -> bool:
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, length, heads, d), np.float32) for d in (d_k, d_k, d_v))
    every = np.arange(length, dtype=np.int32)
    some, shuffled = every[:: -max(1, length // 3)], rng.permutation(every)
    own = dropout_arguments(function)

    def call(rows: Any, columns: Any, q: Array, k: Array, v: Array) -> Array:
        rows, columns = jnp.asarray(rows), jnp.asarray(columns)
        mask = ops.Mask(positions=(rows, columns)) & (rows[:, None] >= columns)
        bias = jnp.zeros((heads, len(rows), len(columns))) if biased else None
        return function(
            q[:, rows], k[:, columns], v[:, columns], mask, bias=bias, scale=d_k**-0.5, **own
        )

    def both(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        return call(every, every, q, k, v)[:, some], call(some, shuffled, q, k, v)

    def compare() -> bool:
        try:
            with jax.default_matmul_precision("highest"):
                whole, in_steps = jax.jit(both)(q, k, v)
            return np.allclose(whole, in_steps, rtol=1e-4, atol=1e-5)
        except Exception:  # it needs a square, say; a fault of its own shows in the real call
            return False

    # A new thread is outside the caller's trace and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(compare).result()
