"""Beam search whose outputs hold given terms.

Prefixes compete only with those that owe as many tokens of terms, and the beam is dealt out among
these groups in turn (Post and Vilar, 2018; Hu et al., 2019).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attn_jax.decoding.beam import Beam, Candidates, likeliest, settle, take
from attn_jax.decoding.progress import Progress, appended
from attn_jax.ops.fast.folded import top_k


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constrained(Beam):
    """Writes each of `Progress.terms`, and finds nothing for a sentence whose limit is too low."""

    joining: tuple[int, ...] = ()
    """The tokens that would make the word before them longer, and so may not follow a term."""
    spare: int = 0
    """Tokens to leave free at the limit."""
    afterthought: float = 0.0
    """What going on for a term's sake costs, in log-probability, where the model is sure to end."""


class _Debt(NamedTuple):
    tokens: Int[Array, "batch n"]
    """How many are still to be written."""
    wanted: Int[Array, "batch n terms"]
    """The token that takes each term further; -1 if it is written."""
    after_term: Bool[Array, "batch n"]


def extend(
    beam: Constrained,
    progress: Progress,
    logits: Float[Array, "batch beams vocab"],
    log_sums: Float[Array, "batch beams"],
    ends: tuple[int, ...],
) -> tuple[Progress, Int[Array, "batch beams"]]:
    (rows, width, vocab), step = logits.shape, progress.step
    joins = jnp.asarray(np.isin(np.arange(vocab), beam.joining))
    debt = _debt(progress.prefixes, step, progress.terms, joins)
    ending = sum(jnp.exp(logits[..., end] - log_sums) for end in ends)
    would_end = jnp.where(debt.tokens > 0, ending, 0)
    log_sums += beam.afterthought * would_end
    too_early = (debt.tokens > 0)[..., None] & np.isin(np.arange(vocab), ends)
    logits = jnp.where(too_early | (debt.after_term[..., None] & joins), -jnp.inf, logits)

    # Beside the likeliest of all: each beam's own likeliest token, and those that its terms want.
    tokens = jnp.concatenate([top_k(logits, 1)[1], debt.wanted], axis=-1)
    totals = (progress.log_probs - log_sums)[..., None] + jnp.take_along_axis(logits, tokens, -1)
    parents = jnp.broadcast_to(jnp.arange(width)[:, None], tokens.shape)
    own = Candidates(jnp.where(tokens < 0, -jnp.inf, totals), parents, tokens)
    totals, parents, tokens = jax.tree.map(
        lambda first, rest: jnp.concatenate([first, rest.reshape(rows, -1)], axis=1),
        likeliest(progress, logits, log_sums, ends),
        own,
    )

    prefixes = appended(take(progress.prefixes, parents), tokens, progress)
    owed = _debt(prefixes, step + 1, progress.terms, joins).tokens
    room = jnp.maximum(progress.limits - beam.spare - step - 1, 0)[:, None]
    earlier = np.tri(tokens.shape[1], k=-1, dtype=bool)
    repeated = (_equal(parents) & _equal(tokens) & earlier).any(axis=-1)
    totals = jnp.where(repeated | (owed > room), -jnp.inf, totals)

    better = (totals[:, None] > totals[..., None]) | (_equal(totals) & earlier)
    rank = (better & _equal(owed)).sum(axis=-1)
    order = jnp.lexsort((owed, rank, totals == -jnp.inf))[:, : (1 + len(ends)) * width]
    return settle(beam, progress, take(Candidates(totals, parents, tokens), order), ends)


def _equal(x: Array) -> Bool[Array, "batch n n"]:
    return x[:, None] == x[..., None]


def _debt(
    prefixes: Int[Array, "batch n length"],
    written: Int[Array, " batch"],
    terms: Int[Array, "batch terms tokens"],
    joins: Bool[Array, " vocab"],
) -> _Debt:
    """Read from the prefixes themselves, so that terms may overlap and repeat their own starts."""
    sizes, places = (terms >= 0).sum(axis=-1)[:, None], jnp.arange(prefixes.shape[-1])
    last = written[:, None, None, None]
    text = jnp.where((places > 0) & (places <= last), prefixes[:, :, None], -2)
    # In turn k, `ends` marks where the first k tokens of each term end, as [batch, n, term, place].
    ends = jnp.ones((*prefixes.shape[:2], terms.shape[1], len(places)), bool)
    whole, begun = jnp.zeros_like(ends), jnp.zeros(ends.shape[:-1], jnp.int32)
    for k in range(1, terms.shape[-1] + 1):
        ends = jnp.roll(ends, 1, axis=-1) & (text == terms[:, None, :, k - 1, None])
        whole |= ends & (sizes == k)[..., None]
        begun = jnp.where((ends & (places == last)).any(axis=-1), k, begun)
    met = whole.any(axis=-1) | (sizes == 0)
    after_term = (whole.any(axis=-1) & (whole.argmax(axis=-1) == last[..., 0])).any(axis=-1)

    def following(begun: Array) -> Array:
        return jnp.take_along_axis(terms[:, None], begun[..., None], -1, mode="clip")[..., 0]

    begun = jnp.where(met | (after_term[..., None] & joins[following(begun)]), 0, begun)
    tokens = jnp.where(met, 0, sizes).sum(axis=-1) - begun.max(axis=-1)
    return _Debt(tokens, jnp.where(met, -1, following(begun)), after_term)
