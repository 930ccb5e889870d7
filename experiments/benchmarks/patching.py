"""Patching each of GPT-2's 144 heads, against a loop of hooks on Transformers' model.

    python -m experiments.benchmarks.patching

The two take turns in one process. Like ours, the peer computes only the last token's logits.
"""

import functools
import os
import sys
import time

import numpy as np
import torch
import transformers

import attn_jax as aj
from experiments.benchmarks.common import ENVIRONMENT, ratios, report, spread
from experiments.benchmarks.linear_attention import seconds

NAME, ROUNDS = "openai-community/gpt2", 3
PEOPLE = [(" Mary", " John"), (" Tom", " James"), (" Dan", " Sid"), (" Martin", " Amy")]


@torch.inference_mode()
def with_hooks(
    peer: torch.nn.Module, clean: np.ndarray, corrupted: np.ndarray, measure: aj.inspection.Measure
) -> np.ndarray:
    def logits(ids: np.ndarray) -> np.ndarray:
        return peer(torch.tensor(ids), logits_to_keep=1, use_cache=False).logits[:, 0].numpy()

    def patched(layer: int, head: int, _: object, given: tuple[torch.Tensor]) -> torch.Tensor:
        own = slice(64 * head, 64 * head + 64)
        given[0][..., own] = kept[layer][..., own]
        return given[0]

    projections, kept = [block.attn.c_proj for block in peer.transformer.h], []
    hooks = [each.register_forward_pre_hook(lambda _, x: kept.append(x[0])) for each in projections]
    logits(clean)
    for hook in hooks:
        hook.remove()
    found = np.zeros((12, 12))
    for layer, head in np.ndindex(found.shape):
        with projections[layer].register_forward_pre_hook(functools.partial(patched, layer, head)):
            found[layer, head] = measure(logits(corrupted)).mean()
    return found


def race(model: aj.pipelines.Pipeline, peer: torch.nn.Module, count: int) -> dict[str, object]:
    def ids(giver: int) -> np.ndarray:
        texts = [
            f"When{pair[0]} and{pair[1]} went to the store,{pair[giver]} gave a drink to"
            for pair in PEOPLE[:count]
        ]
        return np.array(model.tokenizer.encode(texts))

    given = ids(1), ids(0), model.logit_difference(*zip(*PEOPLE[:count], strict=True))
    ours, theirs = (
        functools.partial(model.patch_heads, *given),
        functools.partial(with_hooks, peer, *given),
    )
    start, found = time.perf_counter(), ours()
    first = time.perf_counter() - start
    np.testing.assert_allclose(found, theirs(), atol=1e-3)
    own, other = zip(*((seconds(ours), seconds(theirs)) for _ in range(ROUNDS)), strict=True)
    return {"first call": round(first, 1), "seconds": spread(own), "speed": ratios(other, own)}


if __name__ == "__main__":
    if "MALLOC_MMAP_MAX_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, ENVIRONMENT)
    both = aj.load(NAME), transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    report({f"{n} prompt(s)": race(*both, n) for n in (1, 4)}, "torch", "transformers")
