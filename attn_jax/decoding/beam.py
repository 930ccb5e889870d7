"""Beam search with the length penalty of Wu et al., 2016 (section 6.1 of the paper)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from attn_jax.config.schema import MAX_BEAM
from attn_jax.decoding.progress import Hypotheses, Progress
from attn_jax.decoding.top_k import top_k
from attn_jax.errors import UserError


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


def extend(
    beam: Any,
    progress: Progress,
    logits: Float[Array, "batch beams vocab"],
    log_sums: Float[Array, "batch beams"],
    end: int,
) -> tuple[Progress, Int[Array, "batch beams"]]:
    # Each beam can end in one way, so twice the width always leaves enough to go on with.
    each, step = min(2 * beam.width, logits.shape[-1]), progress.step + 1
    best, tokens = top_k(logits, each)
    totals = (progress.log_probs - log_sums)[..., None] + best
    totals = jnp.where(progress.done[:, None], -jnp.inf, totals.reshape(len(totals), -1))
    totals, places = jax.lax.top_k(totals, min(2 * beam.width, totals.shape[1]))
    parents, tokens = places // each, take(tokens.reshape(len(tokens), -1), places)
    prefixes = take(progress.prefixes, parents).at[:, :, step].set(tokens)

    ends = (tokens == end) | (step >= progress.limits[:, None])
    in_beam = jnp.arange(ends.shape[1]) < beam.width
    scores = jnp.where(ends & in_beam, totals / _penalty(beam, step), -jnp.inf)
    ended = Hypotheses(prefixes[..., 1:], jnp.full_like(tokens, step), scores)
    found = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), progress.found, ended)
    found = take(found, jax.lax.top_k(found.scores, beam.outputs)[1])

    log_probs, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beam.width)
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
        done=progress.done | ~(log_probs[:, 0] / mildest > found.scores[:, -1]),
    ), take(parents, kept)


def take(arrays: Any, places: Int[Array, "batch n"]) -> Any:
    """Each sentence's own selection from axis 1."""
    return jax.tree.map(lambda array: array[jnp.arange(len(places))[:, None], places], arrays)
