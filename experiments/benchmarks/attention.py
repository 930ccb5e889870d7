"""Times attention alone, forward and backward, against PyTorch's `scaled_dot_product_attention`.

    python -m experiments.benchmarks.attention

One sequence, 8 heads of 64. PyTorch gets a window or sinks as a boolean mask, and ALiBi as an array
to add, which is how its kernel takes them: on a CPU, FlexAttention has no backward pass.
"""

import argparse
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch

import attn_jax as aj
from attn_jax.cli.process import keep_freed_memory
from attn_jax.ops.masks import At
from experiments.benchmarks import common

HEADS, WIDTH, RADIUS = 8, 64, 128
SINKS, SLOPES = 4, 2 ** -np.arange(1, HEADS + 1, dtype=np.float32)
MASKS = {
    "full": None,
    "causal": aj.causal_mask(),
    "window": aj.window_mask(RADIUS),
    "causal-window": aj.causal_mask() & aj.window_mask(RADIUS),
    "alibi": aj.causal_mask() & aj.window_mask(RADIUS),
    "sinks": aj.causal_mask() & (aj.window_mask(RADIUS) | aj.mask_from(lambda at: at.key < SINKS)),
}
# Products a head, forward and backward, for each score that the mask allows.
_FLOPS_A_SCORE = 12 * WIDTH


def alibi(scores: jax.Array, at: At) -> jax.Array:
    return scores - jnp.asarray(SLOPES)[at.head] * abs(at.query - at.key)


def contestants(kind: str, length: int) -> tuple[Callable[[], object], Callable[[], object], int]:
    """Ours, PyTorch's, and the bytes that ours needs beside its inputs and outputs."""
    gpu, arrays = (
        torch.cuda.is_available(),
        np.random.default_rng(0).normal(size=(4, 1, length, HEADS, WIDTH)),
    )
    inputs = [jnp.asarray(array, jnp.bfloat16 if gpu else jnp.float32) for array in arrays]

    def both_ways(q: jax.Array, k: jax.Array, v: jax.Array, cotangent: jax.Array) -> object:
        score = alibi if kind == "alibi" else None
        out, back = jax.vjp(lambda *qkv: aj.attention(*qkv, MASKS[kind], score=score), q, k, v)
        return out, back(cotangent)

    compiled = jax.jit(both_ways).lower(*inputs).compile()
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    *tensors, cotangent = (
        torch.tensor(a, dtype=dtype, device=device).transpose(1, 2).contiguous().requires_grad_()
        for a in arrays
    )
    places = torch.arange(length, device=device)
    mask = None
    if kind not in ("full", "causal"):
        mask = torch.tensor(np.array(MASKS[kind].dense(length)), device=device)
    if kind == "alibi":
        slopes = torch.tensor(-SLOPES, device=device)[None, :, None, None]
        mask = (slopes * (places - places[:, None]).abs()).masked_fill_(~mask, -np.inf).to(dtype)

    def theirs() -> object:
        out = torch.nn.functional.scaled_dot_product_attention(
            *tensors, mask, is_causal=kind == "causal"
        )
        return torch.autograd.grad(out, tensors, cotangent)[0][0, 0, 0, 0].item()

    return (
        lambda: jax.block_until_ready(compiled(*inputs)),
        theirs,
        compiled.memory_analysis().temp_size_in_bytes,
    )


def seconds(function: Callable[[], object]) -> float:
    """The mean over at least a tenth of a second."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.1:
        function()
        calls += 1
    return elapsed / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 1024, 8192])
    parser.add_argument("--kinds", nargs="+", default=list(MASKS), choices=MASKS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, results = parser.parse_args(), {}
    keep_freed_memory()
    limit = common.matmul_rate()
    for kind in arguments.kinds:
        for length in arguments.lengths:
            *functions, memory = contestants(kind, length)
            for function in functions:
                function()
            ours, theirs = zip(
                *([seconds(f) for f in functions] for _ in range(arguments.rounds)), strict=True
            )
            scores = int((aj.Mask() & MASKS[kind]).dense(length, length).sum())
            results[f"{kind} {length}"] = {
                "milliseconds": common.spread([1000 * each for each in ours]),
                "speed_over_pytorch": common.ratios(theirs, ours),
                "working_megabytes": memory >> 20,
                "matmul_share": round(_FLOPS_A_SCORE * HEADS * scores / np.median(ours) / limit, 2),
            }
    common.report(results | {"matmul_gflops": round(limit / 1e9)}, "torch")


if __name__ == "__main__":
    main()
