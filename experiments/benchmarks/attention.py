"""Times attention alone, forward and backward, against PyTorch's `scaled_dot_product_attention`.

    python -m experiments.benchmarks.attention

One sequence, 8 heads of 64. PyTorch gets a window or sinks as a boolean mask, and ALiBi as an array
to add, which is how its kernel takes them. With --peer flex, FlexAttention gets them as functions. On
a CPU that has no backward pass, so there both go forward only. On a GPU, this sets our kernel against
FlexAttention, and against cuDNN wherever that can do the job:

    python -m experiments.benchmarks.attention --peer flex --backends pallas cudnn --lengths 4096
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attn_jax as aj
from attn_jax.cli.process import keep_freed_memory
from attn_jax.ops.backends import BACKENDS
from attn_jax.ops.views import At
from experiments.benchmarks import common

HEADS, WIDTH, RADIUS = 8, 64, 128
SINKS, SLOPES = 4, 2 ** -np.arange(1, HEADS + 1, dtype=np.float32)
MASKS = {
    "full": None,
    "causal": aj.causal_mask(),
    "window": aj.window_mask(RADIUS),
    "causal-window": aj.causal_mask() & aj.window_mask(RADIUS),
    "causal-alibi": aj.causal_mask(),
    "alibi": aj.causal_mask() & aj.window_mask(RADIUS),
    "sinks": aj.causal_mask() & (aj.window_mask(RADIUS) | aj.mask_from(lambda at: at.key < SINKS)),
}
# Products a head, forward and backward, for each score that the mask allows.
_FLOPS_A_SCORE = 12 * WIDTH


def alibi(scores: jax.Array, at: At) -> jax.Array:
    return scores - jnp.asarray(SLOPES)[at.head] * abs(at.query - at.key)


def flex(kind: str, length: int, device: str) -> Callable[..., torch.Tensor]:
    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        near, before = (query - key).abs() <= RADIUS, key <= query
        others = {"full": key >= 0, "causal": before, "causal-alibi": before, "window": near}
        return others.get(kind, before & ((near | (key < SINKS)) if kind == "sinks" else near))

    def score(scores: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return scores - torch.exp2(-1.0 - head) * (query - key).abs()

    return functools.partial(
        torch.compile(flex_attention, dynamic=False),
        block_mask=create_block_mask(sees, None, None, length, length, device),
        score_mod=score if "alibi" in kind else None,
    )


def fused(kind: str, length: int, device: str, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    places, mask = torch.arange(length, device=device), None
    if kind not in ("full", "causal"):
        mask = torch.tensor(np.array(MASKS[kind].dense(length)), device=device)
    if "alibi" in kind:
        slopes = torch.tensor(-SLOPES, device=device)[None, :, None, None]
        mask = (slopes * (places - places[:, None]).abs()).masked_fill_(~mask, -np.inf).to(dtype)
    attend = torch.nn.functional.scaled_dot_product_attention
    return functools.partial(attend, attn_mask=mask, is_causal=kind == "causal")


def contestants(
    kind: str, length: int, peer: str, backend: str
) -> tuple[Callable[[], object], Callable[[], object], int]:
    """Ours, PyTorch's, and the bytes that ours needs beside its inputs and outputs."""
    gpu, arrays = (
        torch.cuda.is_available(),
        np.random.default_rng(0).normal(size=(4, 1, length, HEADS, WIDTH)),
    )
    inputs = [jnp.asarray(array, jnp.bfloat16 if gpu else jnp.float32) for array in arrays]

    backward = gpu or peer != "flex"

    def both_ways(q: jax.Array, k: jax.Array, v: jax.Array, cotangent: jax.Array) -> object:
        score = alibi if "alibi" in kind else None
        out, back = jax.vjp(
            lambda *qkv: aj.attention(*qkv, MASKS[kind], score=score, backend=backend), q, k, v
        )
        return out, back(cotangent) if backward else None

    compiled = jax.jit(both_ways).lower(*inputs).compile()
    device, dtype = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    *tensors, cotangent = (
        torch.tensor(a, dtype=dtype, device=device)
        .transpose(1, 2)
        .contiguous()
        .requires_grad_(backward)
        for a in arrays
    )
    attend = flex(kind, length, device) if peer == "flex" else fused(kind, length, device, dtype)

    def theirs() -> object:
        out = attend(*tensors)
        last = torch.autograd.grad(out, tensors, cotangent)[0] if backward else out
        return last[0, 0, 0, 0].item()

    # Unless both compute the same, their times mean nothing.
    found = attend(*tensors).detach().transpose(1, 2).float().cpu()
    np.testing.assert_allclose(np.float32(compiled(*inputs)[0]), found, atol=0.05)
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
    parser.add_argument("--peer", choices=("fused", "flex"), default="fused")
    parser.add_argument("--backends", nargs="+", default=["auto"], choices=["auto", *BACKENDS])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, results = parser.parse_args(), {}
    keep_freed_memory()
    limit = common.matmul_rate()
    for kind in arguments.kinds:
        for length, backend in itertools.product(arguments.lengths, arguments.backends):
            name = f"{kind} {length} {backend}".removesuffix(" auto")
            try:
                *functions, memory = contestants(kind, length, arguments.peer, backend)
            except aj.UserError as refusal:
                results[name] = {"refused": str(refusal)}
                continue
            for function in functions:
                function()
            ours, theirs = zip(
                *([seconds(f) for f in functions] for _ in range(arguments.rounds)), strict=True
            )
            scores = int((aj.Mask() & MASKS[kind]).dense(length, length).sum())
            results[name] = {
                "milliseconds": common.spread([1000 * each for each in ours]),
                "speed_over_pytorch": common.ratios(theirs, ours),
                "working_megabytes": memory >> 20,
                "matmul_share": round(_FLOPS_A_SCORE * HEADS * scores / np.median(ours) / limit, 2),
            }
    common.report(results | {"matmul_gflops": round(limit / 1e9)}, "torch")


if __name__ == "__main__":
    main()
