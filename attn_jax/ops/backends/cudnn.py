"""cuDNN's fused attention for NVIDIA GPUs, through `jax.nn.dot_product_attention`."""

from typing import Literal

import jax
import jax.numpy as jnp

from attn_jax.ops.backends.problem import Problem, Result
from attn_jax.ops.device import current_device

UNDERSTANDS = {"causal", "window", "offset", "valid", "segments", "arrays"}


def obstacle(problem: Problem) -> str | None:
    """Why cuDNN cannot do this job, if it cannot."""
    if current_device().platform != "gpu":
        return "it needs an NVIDIA GPU"
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    major = int(capability.partition(".")[0]) if capability[:1].isdigit() else 0
    widest, d_k = 256 if major == 9 else 128, problem.q.shape[-1]
    if major < 8:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    if problem.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, not {problem.q.dtype}"
    if d_k != problem.v.shape[-1] or d_k % 8 or d_k > widest:
        return f"d_k and d_v must be equal, a multiple of 8, and at most {widest}"
    if problem.queries % 2 or problem.keys % 2:
        return "lengths must be even"
    return None


def needs_dense_mask(problem: Problem) -> bool:
    """Whether the mask is more than the causal flag that cuDNN has, and so becomes an array."""
    mask = problem.mask
    structured = mask.window is None and mask.offset is None and mask.valid is None
    return not structured or bool(mask.segments or mask.arrays)


def attend(problem: Problem, implementation: Literal["cudnn", "xla"] = "cudnn") -> Result:
    """With `implementation="xla"`, the same call runs on a machine without a GPU."""
    q, k, v = (problem.flatten(x, 3) for x in (problem.q, problem.k, problem.v))
    allowed = None
    if needs_dense_mask(problem):
        allowed = problem.flatten(problem.mask.dense(problem.queries, problem.keys), 3)
        allowed |= ~allowed.any(axis=-1, keepdims=True)  # an empty row would come out as NaN
    out = jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=allowed,
        is_causal=problem.mask.causal and allowed is None,
        scale=problem.scale,
        implementation=implementation,
    ).reshape(problem.q.shape)
    return out if allowed is None else jnp.where(problem.attends(), out, 0), None
