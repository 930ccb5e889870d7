"""The time that a model takes for its 1,000th and its 4,000th token, over that for its 10th.

    python -m experiments.benchmarks.recurrence

Each has a cache with just the room for that token, whose bytes are shown too.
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

ROWS, STEPS, ROUNDS, TOKENS = 16, 32, 25, (10, 1000, 4000)
MIXERS = ("attention=fading", "attention=delta", "window=8", "attention=softmax")


def timer(model: aj.models.Decoder, token: int) -> tuple[Callable[[], float], int]:
    """Seconds for each of a few steps that start with this token, and the bytes of a row's state."""
    prompt = jnp.full((1, token - 1), 7)
    one = jax.jit(lambda model: model.start_from(prompt, prompt > 0, STEPS))(model)

    def write(model: aj.models.Decoder, cache: aj.models.Cache) -> tuple:
        def step(_: int, carry: tuple) -> tuple:
            logits, cache = model.step(*carry)
            return cache, logits.argmax(axis=-1)

        return jax.lax.fori_loop(0, STEPS, step, (cache, jnp.full((ROWS, 1), 7)))

    in_place = jax.jit(write, donate_argnums=1)

    def seconds() -> float:
        cache = jax.block_until_ready(jax.tree.map(lambda a: jnp.repeat(a, ROWS, axis=0), one))
        start = time.perf_counter()
        jax.block_until_ready(in_place(model, cache))
        return (time.perf_counter() - start) / STEPS

    seconds()
    return seconds, sum(array.nbytes for array in jax.tree.leaves(one.past))


def compare(mixer: str) -> str:
    keys = (f"model.{mixer}", "model.max_length=4096", "model.vocab_size=4000")
    config = dataclasses.replace(aj.load_config("gpt-tiny", *keys).model, dtype="float32")
    model = jax.jit(lambda: aj.models.Decoder(config, rngs=nnx.Rngs(0)))()
    timers, sizes = zip(*(timer(model, token) for token in TOKENS), strict=True)
    turns = [[seconds() for seconds in timers] for _ in range(ROUNDS)]
    parts = [f"{mixer}: {1e3 * statistics.median(t[0] for t in turns):.2f} ms, {sizes[0]:,} bytes"]
    for n in range(1, len(TOKENS)):
        low, middle, high = statistics.quantiles([turn[n] / turn[0] for turn in turns], n=4)
        parts.append(f"token {TOKENS[n]}: {middle:.2f} ({low:.2f}-{high:.2f}), {sizes[n]:,} bytes")
    return "; ".join(parts)


if __name__ == "__main__":
    for mixer in MIXERS:
        print(compare(mixer), flush=True)
