"""Multi-head attention (section 3.2.2), and attention as a way to pool a sequence."""

from jax.typing import ArrayLike
from jaxtyping import Array, Float

from attn_jax.ops.attention import attention
from attn_jax.ops.fast.products import matmul
from attn_jax.ops.masks import Mask


def split_heads(x: Float[Array, "*batch width"], heads: int) -> Float[Array, "*batch heads dim"]:
    """Cuts each vector into one piece per head.

    >>> split_heads(jnp.ones((9, 512)), 8).shape
    (9, 8, 64)
    """
    if x.shape[-1] % heads:
        raise ValueError(f"A width of {x.shape[-1]} does not divide into {heads} heads.")
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def join_heads(x: Float[Array, "*batch heads dim"]) -> Float[Array, "*batch width"]:
    """Concat(head_1, ..., head_h).

    >>> join_heads(jnp.ones((9, 8, 64))).shape
    (9, 512)
    """
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def multi_head_attention(
    x: Float[Array, "*batch query d_model"],
    memory: Float[Array, "*batch key d_memory"] | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    w_q: Float[Array, "d_model heads*d_k"],
    w_k: Float[Array, "d_memory heads*d_k"],
    w_v: Float[Array, "d_memory heads*d_v"],
    w_o: Float[Array, "heads*d_v d_model"],
    heads: int,
    bias: Float[Array, "... query key"] | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Float[Array, "*batch query d_model"]:
    """Concat(head_1, ..., head_h) W_O: `x` attends to `memory`, or else to itself.

    >>> w = jnp.eye(16)
    >>> multi_head_attention(jnp.ones((5, 16)), w_q=w, w_k=w, w_v=w, w_o=w, heads=4).shape
    (5, 16)
    """
    memory = x if memory is None else memory
    q, k, v = (
        split_heads(y, heads) for y in (matmul(x, w_q), matmul(memory, w_k), matmul(memory, w_v))
    )
    return matmul(
        join_heads(attention(q, k, v, mask, bias=bias, scale=scale, backend=backend)), w_o
    )


def attention_pool(
    x: Float[Array, "*batch length width"],
    query: Float[Array, " width"],
    mask: Mask | ArrayLike | None = None,
) -> Float[Array, "*batch width"]:
    """A sequence as one vector: its mean, weighted by how well each token matches `query`.

    >>> attention_pool(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.zeros(2)).tolist()
    [2.0, 3.0]
    """
    tokens = x[..., None, :]
    return attention(query[..., None, None, :], tokens, tokens, mask)[..., 0, 0, :]
