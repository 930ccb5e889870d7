"""The gated delta rule, forward and backward, against Transformers' and against our causal softmax.

    python -m experiments.benchmarks.linear_attention

The three take turns in one process, on the same row with 8 heads of 64, in float32.
"""

import os
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

import attn_jax as aj
from experiments.benchmarks.common import ENVIRONMENT, ratios, report, spread

ROUNDS = {1024: 15, 8192: 5}


def contestants(length: int) -> dict[str, Callable[[], object]]:
    random = np.random.default_rng(0)
    q, k, v = random.normal(size=(3, 1, length, 8, 64))
    decay, beta = random.uniform(size=(2, 1, length, 8))
    arrays = [
        np.float32(x) for x in (q, k / np.linalg.norm(k, axis=-1)[..., None], v, -decay / 5, beta)
    ]
    ours, theirs = jax.device_put(arrays), [torch.tensor(x, requires_grad=True) for x in arrays]
    delta = jax.jit(jax.grad(lambda x: (aj.linear_attention(*x) ** 2).sum()))
    softmax = jax.jit(jax.grad(lambda x: (aj.attention(*x, aj.causal_mask()) ** 2).sum()))

    def peer() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad((torch_chunk_gated_delta_rule(*theirs)[0] ** 2).sum(), theirs)

    for found, expected in zip(delta(ours), peer(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * float(abs(expected).max()))
    jax.block_until_ready(softmax(ours[:3]))
    return {
        "ours": lambda: jax.block_until_ready(delta(ours)),
        "transformers": peer,
        "softmax": lambda: jax.block_until_ready(softmax(ours[:3])),
    }


def seconds(work: Callable[[], object]) -> float:
    time.sleep(0.2)  # until the last one's threads have stopped spinning
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    if "MALLOC_MMAP_MAX_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, ENVIRONMENT)
    results = {}
    for length, rounds in ROUNDS.items():
        named = contestants(length)
        turns = [{name: seconds(work) for name, work in named.items()} for _ in range(rounds)]
        times = {name: [turn[name] for turn in turns] for name in named}
        ours = times.pop("ours")
        results[f"{length} tokens"] = {"seconds": spread(ours)} | {
            f"speed over {name}": ratios(theirs, ours) for name, theirs in times.items()
        }
    report(results, "torch", "transformers")
