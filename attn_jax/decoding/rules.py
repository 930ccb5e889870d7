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
    repetition_penalty: float = 1.0
    """Divides the positive logits of tokens that the text has already, and multiplies the negative."""
    stops: tuple[tuple[int, ...], ...] = ()
    """After any of these runs of tokens, an output ends."""
    first: int | None = None
    """Every output starts with this token."""
    last: int | None = None
    """An output that reaches its limit ends with this token."""

    @property
    def ends(self) -> tuple[int, ...]:
        return self.end if isinstance(self.end, tuple) else (self.end,)

    @property
    def read_prompts(self) -> bool:
        return bool(self.no_repeat_ngram) or self.repetition_penalty != 1


def penalise(
    scores: Float[Array, "batch beams vocab"], progress: Progress, penalty: float
) -> Float[Array, "batch beams vocab"]:
    """The repetition penalty of Keskar et al. (2019), as Transformers has it."""
    texts = _texts(progress)
    written = (
        jnp.arange(texts.shape[-1]) <= progress.prompts.shape[1] + progress.step[:, None, None]
    )
    seen = _marked(texts, written & (texts >= 0), scores.shape[-1])
    return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def stopped(progress: Progress, rules: Rules) -> Bool[Array, "batch beams 1"]:
    """Whether each prefix ends with one of `rules.stops`."""
    step, found = progress.step[:, None, None], jnp.zeros((*progress.log_probs.shape, 1), bool)
    for stop in rules.stops:
        last = jnp.take_along_axis(progress.prefixes, step + np.arange(1 - len(stop), 1), axis=-1)
        found |= (last == np.array(stop)).all(axis=-1, keepdims=True) & (step >= len(stop))
    return found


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
    room, before = progress.prefixes.shape[-1], progress.prompts.shape[1]
    if 0 < rules.no_repeat_ngram <= before + room:
        forbidden |= _repeats(
            _texts(progress), before + step, rules.no_repeat_ngram, len(vocabulary)
        )
    if rules.first is not None:
        forbidden = jnp.where(step == 0, vocabulary != rules.first, forbidden)
    if rules.last is not None:
        forbidden = jnp.where(at_limit, vocabulary != rules.last, forbidden)
    return jnp.where(forbidden, -jnp.inf, logits)


def _texts(progress: Progress) -> Int[Array, "batch beams length"]:
    """Each prefix after its prompt."""
    shape = (*progress.log_probs.shape, progress.prompts.shape[1])
    return jnp.concatenate(
        [jnp.broadcast_to(progress.prompts[:, None], shape), progress.prefixes], -1
    )


def _repeats(
    prefixes: Int[Array, "batch beams length"], step: Int[Array, "batch 1 1"], n: int, vocab: int
) -> Bool[Array, "batch beams vocab"]:
    """The tokens that would complete an n-gram for the second time."""
    starts = jnp.arange(prefixes.shape[-1] - n + 1)
    ngrams = prefixes[..., starts[:, None] + jnp.arange(n)]
    recent = jnp.take_along_axis(prefixes, step + 2 - n + jnp.arange(n - 1), axis=-1)[..., None, :]
    seen = (ngrams[..., :-1] == recent).all(axis=-1) & (starts + n - 1 <= step)
    seen &= ngrams[..., 0] >= 0  # and not the padding before a prompt
    return _marked(ngrams[..., -1], seen, vocab)


def _marked(
    tokens: Int[Array, "batch beams n"], where: Bool[Array, "batch beams n"], vocab: int
) -> Bool[Array, "batch beams vocab"]:
    # Not `jnp.indices`, which refuses the symbolic batch of a StableHLO export.
    rows, beams = jnp.arange(tokens.shape[0])[:, None, None], jnp.arange(tokens.shape[1])[:, None]
    none = jnp.zeros((*tokens.shape[:2], vocab), bool)
    return none.at[rows, beams, jnp.where(where, tokens, vocab)].set(True, mode="drop")
