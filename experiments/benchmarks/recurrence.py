"""The time that a model of `examples/fading.py` takes for its 1,000th token, over that for its 10th.

    python -m experiments.benchmarks.recurrence

Softmax attention is timed beside it, with a cache that has just the room for each.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

import attn_jax as aj
import examples.fading  # noqa: F401  (it registers itself)

ROWS, STEPS, ROUNDS = 16, 8, 200


def timer(attention: str, token: int) -> Callable[[], float]:
    """Seconds for each of a few steps that start with this token."""
    keys = (f"model.attention={attention}", "model.max_length=1024", "model.vocab_size=4000")
    config = dataclasses.replace(aj.load_config("gpt-tiny", *keys).model, dtype="float32")
    model, prompts = aj.models.Decoder(config, rngs=nnx.Rngs(0)), jnp.full((ROWS, token - 1), 7)
    cache = jax.jit(lambda model: model.start_from(prompts, prompts > 0, STEPS))(model)

    @jax.jit
    def write(model: aj.models.Decoder, cache: aj.models.Cache) -> jax.Array:
        def step(_: int, carry: tuple) -> tuple:
            logits, cache = model.step(*carry)
            return cache, logits.argmax(axis=-1)

        return jax.lax.fori_loop(0, STEPS, step, (cache, prompts[:, :1]))[1]

    def seconds() -> float:
        start = time.perf_counter()
        write(model, cache).block_until_ready()
        return (time.perf_counter() - start) / STEPS

    seconds()
    return seconds


if __name__ == "__main__":
    for attention in ("fading", "softmax"):
        early, late = timer(attention, 10), timer(attention, 1000)
        pairs = [(early(), late()) for _ in range(ROUNDS)]
        low, middle, high = statistics.quantiles([b / a for a, b in pairs], n=4)
        first = 1e3 * statistics.median(a for a, _ in pairs)
        print(
            f"{attention}: 10th {first:.2f} ms; 1,000th {middle:.2f} times that ({low:.2f}-{high:.2f})"
        )
