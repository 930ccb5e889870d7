"""Causal attention of moderate length, in a few strips of queries that each stop at their last key.

That leaves out most of the masked half, as tiles do. The weights are kept, so the gradient computes
nothing twice, which on a CPU is worth more than the memory.
"""

import jax.numpy as jnp

from attn_jax.ops.backends import reference
from attn_jax.ops.backends.problem import Problem, Result, Shard
from attn_jax.ops.device import current_device
from attn_jax.ops.dropout import dropout_at
from attn_jax.ops.views import block_of, block_view

_STRIPS = 4


def suit(problem: Problem) -> bool:
    mask, is_square = problem.mask, problem.queries == problem.keys
    is_triangle = mask.causal and mask.offset is None and mask.window is None and is_square
    return (
        is_triangle
        and problem.queries >= current_device().causal_strips_from
        and not problem.is_long
    )


def attend(problem: Problem) -> Result:
    height, whole, outs, sums = -(-problem.queries // _STRIPS), Shard.whole(problem), [], []
    for start in range(0, problem.queries, height):
        end = min(start + height, problem.queries)
        corner, shape = jnp.array([start, 0]), (end - start, end)
        q, k, v = (
            problem.q[..., start:end, :, :],
            problem.k[..., :end, :, :],
            problem.v[..., :end, :, :],
        )
        bias = (
            None if problem.bias is None else block_of(jnp.atleast_2d(problem.bias), corner, shape)
        )
        view = block_view(problem.mask, corner, shape, problem.leading)
        scores = reference.scores_in(view, problem, q, k, bias)
        places = whole.indices(jnp.arange(start, end)[:, None], jnp.arange(end))
        weights = dropout_at(
            reference.softmax(scores), problem.dropout_rate, problem.key, whole.of, places
        )
        outs.append(reference.weighted_sum(weights, v))
        sums += [reference.log_sum_exp(scores)] if problem.wants_lse else []
    return jnp.concatenate(outs, axis=-3), jnp.concatenate(sums, axis=-1) if sums else None
