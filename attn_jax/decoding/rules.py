"""Which tokens may come next."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attn_jax.decoding.progress import Progress


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """The tokens that start and end an output, and limits on those between."""

    start: int
    """The step function's first input."""
    end: int | tuple[int, ...]
    """Any of several ends an output."""
    banned: tuple[int, ...] = ()
    blank: tuple[int, ...] | None = None
    """The tokens that print as nothing or as space. If given, no output has only these."""
    min_length: int = 0
    """Tokens to write before an `end` is allowed."""
    no_repeat_ngram: int = 0
    first: int | None = None
    """Every output starts with this token."""
    last: int | None = None
    """An output that reaches its limit ends with this token."""

    @property
    def ends(self) -> tuple[int, ...]:
        return self.end if isinstance(self.end, tuple) else (self.end,)


def restrict(
    logits: Float[Array, "batch beams vocab"], progress: Progress, rules: Rules
) -> Float[Array, "batch beams vocab"]:
    """`logits`, with -inf for what the rules forbid."""
    vocabulary, step = np.arange(logits.shape[-1]), progress.step[:, None, None]
    is_end = np.isin(vocabulary, rules.ends)
    at_limit = step + 1 >= progress.limits[:, None, None]
    forbidden = ((step < rules.min_length) & is_end) | np.isin(vocabulary, rules.banned)
    if rules.blank is not None:
        is_blank = jnp.asarray(np.isin(vocabulary, rules.blank))
        written = jnp.arange(progress.prefixes.shape[-1] - 1) < step
        empty = ~(written & ~is_blank[progress.prefixes[..., 1:]]).any(axis=-1, keepdims=True)
        forbidden |= empty & (is_end | (at_limit & is_blank))
    (rows, beams, room), before = progress.prefixes.shape, progress.prompts.shape[1]
    if 0 < rules.no_repeat_ngram <= before + room:
        prompts = jnp.broadcast_to(progress.prompts[:, None], (rows, beams, before))
        texts = jnp.concatenate([prompts, progress.prefixes], axis=-1)
        forbidden |= _repeats(texts, before + step, rules.no_repeat_ngram, len(vocabulary))
    if rules.first is not None:
        forbidden = jnp.where(step == 0, vocabulary != rules.first, forbidden)
    if rules.last is not None:
        forbidden = jnp.where(at_limit, vocabulary != rules.last, forbidden)
    return jnp.where(forbidden, -jnp.inf, logits)


def _repeats(
    prefixes: Int[Array, "batch beams length"], step: Int[Array, "batch 1 1"], n: int, vocab: int
) -> Bool[Array, "batch beams vocab"]:
    """The tokens that would complete an n-gram for the second time."""
    starts = jnp.arange(prefixes.shape[-1] - n + 1)
    ngrams = prefixes[..., starts[:, None] + jnp.arange(n)]
    recent = jnp.take_along_axis(prefixes, step + 2 - n + jnp.arange(n - 1), axis=-1)[..., None, :]
    seen = (ngrams[..., :-1] == recent).all(axis=-1) & (starts + n - 1 <= step)
    seen &= ngrams[..., 0] >= 0  # and not the padding before a prompt
    # Not `jnp.indices`, which refuses the symbolic batch of a StableHLO export.
    rows, beams = (
        jnp.arange(prefixes.shape[0])[:, None, None],
        jnp.arange(prefixes.shape[1])[:, None],
    )
    none = jnp.zeros((*prefixes.shape[:2], vocab), bool)
    return none.at[rows, beams, jnp.where(seen, ngrams[..., -1], vocab)].set(True, mode="drop")
