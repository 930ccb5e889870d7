"""Attention a block of queries at a time, on any platform.

Memory is linear in the length, because a block's weights are recomputed for the gradient rather
than kept. With a window a block sees only a band of keys, and time is linear too.
"""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from attn_jax.ops.backends import reference
from attn_jax.ops.backends.problem import Problem, Result
from attn_jax.ops.dropout import dropout_at
from attn_jax.ops.masks import view_at

UNDERSTANDS = reference.UNDERSTANDS
BLOCK = 128
_CAUSAL_STAGES = 4


def band_width(problem: Problem) -> int:
    """How many keys one block of queries can reach."""
    mask = problem.mask
    if mask.window is None:
        return problem.keys
    return min(problem.keys, BLOCK + mask.window * (1 if mask.causal else 2))


def obstacle(problem: Problem) -> str | None:
    return None


def attend(problem: Problem) -> Result:
    blocks, mask = -(-problem.queries // BLOCK), problem.mask
    if not mask.causal or mask.offset is not None or band_width(problem) < problem.keys:
        return _attend_blocks(problem, 0, blocks, problem.keys)
    # A causal block needs no key past its own end. Each stage is one loop, of one shape.
    ends = sorted({blocks * stage // _CAUSAL_STAGES for stage in range(_CAUSAL_STAGES + 1)})
    stages = [
        _attend_blocks(problem, start, end, min(end * BLOCK, problem.keys))
        for start, end in itertools.pairwise(ends)
    ]
    outs, lses = zip(*stages, strict=True)
    return jnp.concatenate(outs, axis=-3), jnp.concatenate(lses, -1) if problem.wants_lse else None


def _attend_blocks(problem: Problem, start: int, end: int, reach: int) -> Result:
    """The output for the blocks from `start` to `end`, which see no key from `reach` on."""
    mask, bias = problem.mask, problem.bias
    width, seen = band_width(problem), (problem.k[..., :reach, :, :], problem.v[..., :reach, :, :])
    # The last block repeats the last query to fill up; the repeats are cut off at the end.
    queries = (
        jnp.arange(start * BLOCK, end * BLOCK).clip(max=problem.queries - 1).reshape(-1, BLOCK)
    )
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*bias.shape[:-2], problem.queries, problem.keys))

    def cut(x: Array, indices: Array) -> Array:
        return jnp.moveaxis(jnp.take(x, indices, axis=-3, mode="clip"), -4, 0)

    bands = None
    if mask.window is not None and width < problem.keys:
        # Cut before the loop: a slice inside it would cost a full-length gradient per block.
        first = queries[:, :1] + (0 if mask.offset is None else mask.offset) - mask.window
        keys = jnp.clip(first, 0, problem.keys - width) + jnp.arange(width)
        bands = keys, cut(problem.k, keys), cut(problem.v, keys)

    @jax.checkpoint
    def attend_block(block: tuple) -> Result:
        queries, q, band = block
        keys, k, v = (jnp.arange(reach), *seen) if band is None else band
        pairs = queries[:, None], keys[None, :]
        block_bias = None if bias is None else bias[..., pairs[0], pairs[1]]
        view = view_at(mask, *pairs, problem.leading)
        scores = reference.scores_in(view, problem, q, k, block_bias)
        weights = reference.softmax(scores)
        if problem.key is not None:
            shape = (*problem.leading, problem.queries, problem.keys)
            weights = dropout_at(weights, problem.dropout_rate, problem.key, shape, pairs)
        lse = reference.log_sum_exp(scores) if problem.wants_lse else None
        return reference.weighted_sum(weights, v), lse

    out, lse = jax.lax.map(attend_block, (queries, cut(problem.q, queries), bands))
    out, count = jnp.moveaxis(out, 0, -4), problem.queries - start * BLOCK
    out = out.reshape(*out.shape[:-4], queries.size, *out.shape[-2:])[..., :count, :, :]
    if lse is not None:
        lse = jnp.moveaxis(lse, 0, -2).reshape(*problem.leading, queries.size)[..., :count]
    return out, lse
