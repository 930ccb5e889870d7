"""Beam search with the length penalty of Wu et al., 2016 (section 6.1 of the paper)."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attn_jax.config.schema import MAX_BEAM
from attn_jax.decoding.progress import Hypotheses, Progress, appended, is_among
from attn_jax.errors import UserError
from attn_jax.ops.fast.folded import top_k


@dataclasses.dataclass(frozen=True)
class Beam:
    """Keeps the `width` likeliest prefixes, and returns the best `outputs` that ended.

    An output's score is its log-probability over ((offset + length) / (offset + 1))^alpha. A
    sentence is done when no prefix could still beat its outputs at any length, or when `width`
    prefixes have ended and no other beats them at its present length.
    """

    width: int
    _: dataclasses.KW_ONLY
    alpha: float = 0.6
    offset: float = 5.0
    outputs: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.width <= MAX_BEAM:
            raise UserError(f"The beam must be from 1 to {MAX_BEAM} wide, not {self.width}.")
        if not abs(self.alpha) <= 10:  # the penalty would overflow, and all scores would tie
            raise UserError(f"The length penalty must be from -10 to 10, not {self.alpha}.")
        if not 1 <= self.outputs <= self.width:
            raise UserError(
                f"A beam of {self.width} gives from 1 to {self.width} outputs, not {self.outputs}."
            )


def _penalty(beam: Beam, length: Array) -> Array:
    return ((beam.offset + length) / (beam.offset + 1)) ** beam.alpha


class Candidates(NamedTuple):
    """Ways to go on by one token, in the order in which they get a place in the beam."""

    log_probs: Float[Array, "batch n"]
    parents: Int[Array, "batch n"]
    tokens: Int[Array, "batch n"]


def extend(
    beam: Any,
    progress: Progress,
    logits: Float[Array, "batch beams vocab"],
    log_sums: Float[Array, "batch beams"],
    ends: tuple[int, ...],
) -> tuple[Progress, Int[Array, "batch beams"]]:
    return settle(beam, progress, likeliest(progress, logits, log_sums, ends), ends)


def likeliest(
    progress: Progress,
    logits: Float[Array, "batch beams vocab"],
    log_sums: Float[Array, "batch beams"],
    ends: tuple[int, ...],
) -> Candidates:
    """So many that a whole beam is left to go on with, should every prefix end in every way."""
    rows, width, vocab = logits.shape
    count = (1 + len(ends)) * width
    best, tokens = top_k(logits, each := min(count, vocab))
    totals = ((progress.log_probs - log_sums)[..., None] + best).reshape(rows, -1)
    totals, places = jax.lax.top_k(totals, min(count, width * each))
    return Candidates(totals, places // each, take(tokens.reshape(rows, -1), places))


def settle(
    beam: Beam, progress: Progress, candidates: Candidates, ends: tuple[int, ...]
) -> tuple[Progress, Int[Array, "batch beams"]]:
    """Candidates that end become outputs, and the first of the others the next beam."""
    (totals, parents, tokens), step = candidates, progress.step + ~progress.done
    totals = jnp.where(progress.done[:, None], -jnp.inf, totals)
    prefixes = appended(take(progress.prefixes, parents), tokens, progress)

    stops = is_among(tokens, ends) | (step >= progress.limits)[:, None]
    places = jnp.arange(tokens.shape[1])
    lengths = jnp.broadcast_to(step[:, None], tokens.shape)
    scores = jnp.where(stops & (places < beam.width), totals / _penalty(beam, lengths), -jnp.inf)
    ended = Hypotheses(prefixes[..., 1:], lengths, scores)
    found = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), progress.found, ended)
    found = take(found, jax.lax.top_k(found.scores, beam.outputs)[1])

    totals = jnp.where(stops, -jnp.inf, totals)
    kept = jax.lax.top_k(jnp.where(totals > -jnp.inf, -1.0 * places, -jnp.inf), beam.width)[1]
    log_probs = take(totals, kept)
    endings = progress.endings + (scores > -jnp.inf).sum(axis=1, dtype=jnp.int32)
    # A log-probability only falls, so the mildest penalty bounds what a prefix can score. With
    # alpha near 1, that bound alone would keep every search going to its limit.
    furthest = jnp.where(endings < beam.width, progress.limits, step + 1)
    mildest = jnp.maximum(_penalty(beam, furthest), _penalty(beam, step + 1))
    return progress._replace(
        step=step,
        prefixes=take(prefixes, kept),
        log_probs=log_probs,
        found=found,
        endings=endings,
        done=progress.done | ~(log_probs.max(axis=1) / mildest > found.scores[:, -1]),
    ), take(parents, kept)


def take(arrays: Any, places: Int[Array, "batch n"]) -> Any:
    """Each sentence's own selection from axis 1."""
    return jax.tree.map(lambda array: array[jnp.arange(places.shape[0])[:, None], places], arrays)
