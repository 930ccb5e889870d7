"""Searches that follow one output a sentence: the likeliest token, or a random one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attn_jax.decoding.progress import Hypotheses, Progress, appended, is_among
from attn_jax.errors import UserError
from attn_jax.ops.fast.folded import top_k

# Past these, logits over the temperature would leave the range of float32.
_COLDEST, _HOTTEST = 1e-10, 1e20


@dataclasses.dataclass(frozen=True)
class Greedy:
    """Always the likeliest token."""

    width = 1
    outputs = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling(Greedy):
    """A random token, from the `top_k` likeliest, and of those the fewest that reach `top_p`."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise UserError(f"The temperature must be above 0, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k must be at least 1, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")


def extend(
    strategy: Any,
    progress: Progress,
    logits: Float[Array, "batch 1 vocab"],
    log_sums: Float[Array, "batch 1"],
    ends: tuple[int, ...],
) -> tuple[Progress, None]:
    tokens, active = _pick(strategy, logits[:, 0], progress), ~progress.done[:, None]
    log_prob = jnp.take_along_axis(logits[:, 0], tokens[:, None], axis=1) - log_sums
    step, prefixes = (
        progress.step + ~progress.done,
        appended(progress.prefixes, tokens[:, None], progress),
    )
    log_probs = progress.log_probs + jnp.where(active, log_prob, 0)
    return progress._replace(
        step=step,
        prefixes=prefixes,
        log_probs=log_probs,
        found=Hypotheses(prefixes[..., 1:], step[:, None], log_probs),
        done=progress.done | is_among(tokens, ends) | (step >= progress.limits),
    ), None


def _pick(
    strategy: Greedy, logits: Float[Array, "batch vocab"], progress: Progress
) -> Int[Array, " batch"]:
    if not isinstance(strategy, Sampling) or strategy.temperature < _COLDEST:
        return top_k(logits, 1)[1][:, 0]
    logits, tokens = logits / min(strategy.temperature, _HOTTEST), None
    if strategy.top_k is not None or strategy.top_p is not None:
        vocab = logits.shape[-1]
        logits, tokens = top_k(logits, min(strategy.top_k or vocab, vocab))
    if strategy.top_p is not None:
        probabilities = jax.nn.softmax(logits)
        mass_before = probabilities.cumsum(axis=-1) - probabilities
        logits = jnp.where(mass_before < strategy.top_p, logits, -jnp.inf)

    def draw(words: Array, step: Array, logits: Array) -> Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return jax.random.categorical(jax.random.fold_in(key, step), logits)

    drawn = jax.vmap(draw)(progress.keys, progress.step, logits).astype(jnp.int32)
    return drawn if tokens is None else tokens[jnp.arange(drawn.shape[0]), drawn]
