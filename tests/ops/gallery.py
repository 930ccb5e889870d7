"""Well-known variants of attention: as a user writes each, and as a formula on whole matrices."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax import ops

RADIUS, SINKS, CAP, DILATION, REACH, IMAGE_WIDTH = 20, 4, 2.0, 3, 12, 16


class Variant(NamedTuple):
    options: Callable
    """From `arrays(...)` to the keyword arguments of `attention`."""
    formula: Callable
    """From those arrays, the scores `[batch, heads, i, j]`, i and j to (new scores, who sees whom)."""


def arrays(batch, heads, length):
    """What the variants close over: those that are learned, and those that come with the data."""
    random = np.random.default_rng(0)
    learned = {
        "slopes": 2.0 ** -np.linspace(1, 8, heads),
        "table": random.normal(size=(heads, 2 * REACH + 1)),
    }
    starts = random.random((batch, length)) < 4 / length
    starts[:, 0] = True
    places = np.arange(length)
    given = {
        "prefix": random.integers(1, length, batch),
        "is_global": random.random(length) < 3 / length,
        "document": starts.cumsum(-1),
        "position": places - np.maximum.accumulate(starts * places, axis=-1),
    }
    return jax.tree.map(jnp.asarray, (learned, given))


def _alibi(a):
    return {
        "mask": ops.causal_mask(),
        "score": lambda s, at: s - a["slopes"][at.head] * abs(at.query - at.key),
    }


def _soft_capping(a):
    return {"score": lambda s, at: CAP * jnp.tanh(s / CAP)}


def _prefix_lm(a):
    return {"mask": ops.causal_mask() | ops.mask_from(lambda at: at.key < a["prefix"][at.batch])}


def _sinks(a):
    sinks = ops.mask_from(lambda at: at.key < SINKS)
    return {"mask": ops.causal_mask() & (ops.window_mask(RADIUS) | sinks)}


def _dilated_window(a):
    in_step = ops.mask_from(lambda at: (at.query - at.key) % DILATION == 0)
    return {"mask": ops.window_mask(RADIUS * DILATION) & in_step}


def _global_tokens(a):
    either = ops.mask_from(lambda at: a["is_global"][at.query] | a["is_global"][at.key])
    return {"mask": ops.window_mask(RADIUS) | either}


def _packed_documents(a):
    def same(at):
        return a["document"][at.batch, at.query] == a["document"][at.batch, at.key]

    return {"mask": ops.causal_mask() & ops.mask_from(same)}


def _packed_alibi(a):
    mask = ops.causal_mask() & ops.segment_mask(a["document"])
    return {**_alibi(a), "mask": mask, "positions": (a["position"], a["position"])}


def _neighbourhood(a):
    def near(at):
        down = at.query // IMAGE_WIDTH - at.key // IMAGE_WIDTH
        across = at.query % IMAGE_WIDTH - at.key % IMAGE_WIDTH
        return (abs(down) <= 2) & (abs(across) <= 2)

    return {"mask": ops.mask_from(near)}


def _relative_table(a):
    def score(s, at):
        return s + a["table"][at.head, jnp.clip(at.query - at.key, -REACH, REACH) + REACH]

    return {"score": score}


def _same_document(a):
    return a["document"][:, None, :, None] == a["document"][:, None, None, :]


def _sloped(a, s, i, j):
    return s + a["slopes"][:, None, None] * (j - i)


def _from_table(a, s, i, j):
    chosen = jax.nn.one_hot(np.minimum(np.maximum(i - j + REACH, 0), 2 * REACH), 2 * REACH + 1)
    return s + (chosen * a["table"][:, None, None]).sum(-1), True


def _chebyshev(i, j):
    (y, x), (v, u) = np.divmod(i, IMAGE_WIDTH), np.divmod(j, IMAGE_WIDTH)
    return np.maximum(abs(y - v), abs(x - u))


GALLERY = {
    "alibi": Variant(_alibi, lambda a, s, i, j: (_sloped(a, s, i, j), j <= i)),
    "soft capping": Variant(
        _soft_capping, lambda a, s, i, j: (CAP * (2 * jax.nn.sigmoid(2 * s / CAP) - 1), True)
    ),
    "prefix LM": Variant(
        _prefix_lm,
        lambda a, s, i, j: (s, j <= jnp.maximum(i, a["prefix"][:, None, None, None] - 1)),
    ),
    "sinks": Variant(_sinks, lambda a, s, i, j: (s, (j <= i) & ((j >= i - RADIUS) | (j < SINKS)))),
    "dilated window": Variant(
        _dilated_window,
        lambda a, s, i, j: (s, np.isin(i - j, DILATION * np.arange(-RADIUS, RADIUS + 1))),
    ),
    "global tokens": Variant(
        _global_tokens,
        lambda a, s, i, j: (s, a["is_global"][:, None] | a["is_global"] | (abs(i - j) <= RADIUS)),
    ),
    "packed documents": Variant(
        _packed_documents, lambda a, s, i, j: (s, _same_document(a) & (j <= i))
    ),
    "packed alibi": Variant(
        _packed_alibi, lambda a, s, i, j: (_sloped(a, s, i, j), _same_document(a) & (j <= i))
    ),
    "neighbourhood": Variant(_neighbourhood, lambda a, s, i, j: (s, _chebyshev(i, j) <= 2)),
    "relative table": Variant(_relative_table, _from_table),
}


def with_attention(name, q, k, v, learned, given, **more):
    """The variant's output from `attention`, for q, k and v of shape `[batch, length, heads, d]`."""
    return ops.attention(q, k, v, **GALLERY[name].options(learned | given), **more)


def by_brute_force(name, q, k, v, learned, given):
    """The same, with none of our code. In every variant, each query sees some key."""
    i, j = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])[None]
    plain = jnp.einsum("bihd,bjhd->bhij", q, k, precision="highest") / math.sqrt(q.shape[-1])
    scores, seen = GALLERY[name].formula(learned | given, plain, i, j)
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
    return jnp.einsum("bhij,bjhd->bihd", weights, v, precision="highest")
