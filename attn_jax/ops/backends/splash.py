"""The Pallas splash kernel for TPUs, which skips the blocks that a mask rules out."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array

from attn_jax.ops import layout
from attn_jax.ops.backends.problem import Problem, Result
from attn_jax.ops.device import current_device
from attn_jax.ops.fast.products import in_true_float32, precision

UNDERSTANDS = {"causal", "window", "offset", "valid", "segments"}
LANES = 128


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot do this job, if it cannot."""
    mask = problem.mask
    if current_device().platform == "gpu":
        return "it runs on a TPU (or, slowly, in an interpreter on the CPU)"
    if len(mask.segments) > 1:
        return "it takes one segment mask at most"
    if not isinstance(mask.offset, int | None):
        return "the mask's offset must be a Python integer"
    if problem.queries % LANES or problem.keys % LANES:
        return f"lengths must be multiples of {LANES}, not {problem.queries} and {problem.keys}"
    return None


def attend(problem: Problem) -> Result:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    mask, shape = problem.mask, (problem.queries, problem.keys)
    pattern: splash.Mask = splash.FullMask(shape)
    if mask.window is not None:
        reach = (mask.window, 0 if mask.causal else mask.window)
        pattern = splash.LocalMask(shape, reach, int(mask.offset or 0))
    elif mask.causal:
        pattern = splash.CausalMask(shape, int(mask.offset or 0))

    query_ids, key_ids = mask.segments[0] if mask.segments else (jnp.ones(n, int) for n in shape)
    if mask.valid is not None:
        key_ids = jnp.where(mask.valid, key_ids, 0)

    block_q, block_k = (next(b for b in (512, 256, LANES) if n % b == 0) for n in shape)
    block_sizes = splash.BlockSizes(
        block_q=block_q,
        block_kv=block_k,
        block_q_dkv=block_q,
        block_kv_dkv=block_k,
        block_q_dq=block_q,
        block_kv_dq=block_k,
    )
    interpret = current_device().platform != "tpu"

    def on_one_device(q: Array, k: Array, v: Array, query_ids: Array, key_ids: Array) -> Array:
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([pattern] * q.shape[1]),
            block_sizes=block_sizes,
            interpret=interpret,
        )
        return jax.vmap(kernel)(q, k, v, splash.SegmentIds(query_ids, key_ids))

    # The kernel wants [batch, heads, length, dim], and does not scale.
    inputs = (problem.q * problem.scale, problem.k, problem.v)
    q, k, v = (problem.flatten(x, 3).swapaxes(1, 2) for x in inputs)
    ids = [problem.flatten(x, 1).astype(jnp.int32) for x in (query_ids, key_ids)]
    run = on_one_device
    if (spec := layout.activation_spec(q.shape, tensor_axis=1)) is not None:
        in_specs = (spec,) * 3 + (PartitionSpec(spec[0]),) * 2
        run = jax.shard_map(on_one_device, in_specs=in_specs, out_specs=spec, check_vma=False)
    if precision(q):
        run = in_true_float32(run)
    out = run(q, k, v, *ids).swapaxes(1, 2).reshape(*problem.q.shape[:-1], -1)
    return jnp.where(problem.attends(), out, 0), None
