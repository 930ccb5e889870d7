"""The state of a search. Every array has one row a sentence, so a row can go to another sentence."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32


class Hypotheses(NamedTuple):
    """Each sentence's outputs, best first. Where fewer exist, the rest score -inf."""

    tokens: Int[Array, "batch n length"]
    """Without the start token, and with the end token unless the limit came first."""
    lengths: Int[Array, "batch n"]
    scores: Float[Array, "batch n"]
    """The model's log-probability; from beam search, divided by the length penalty.

    NaN, if the model's logits were.
    """


class Progress(NamedTuple):
    step: Int[Array, " batch"]
    """The number of tokens written."""
    limits: Int[Array, " batch"]
    keys: UInt32[Array, "batch 2"]
    """The data of one random key a sentence, for sampling."""
    prefixes: Int[Array, "batch beams 1+length"]
    """The outputs that may still grow, each after the start token."""
    log_probs: Float[Array, "batch beams"]
    found: Hypotheses
    endings: Int[Array, " batch"]
    """How many prefixes have ended, in a beam search."""
    done: Bool[Array, " batch"]
    terms: Int[Array, "batch terms tokens"]
    """What a constrained search must write, filled up with -1."""
    prompts: Int[Array, "batch before"]
    """What a causal model has read before the start token, after padding of -1."""


def begin(
    limits: Int[Array, " batch"],
    keys: UInt32[Array, "batch 2"],
    *,
    start: int | Int[Array, "batch 1 1"],
    length: int,
    beams: int,
    outputs: int,
    terms: Int[Array, "batch terms tokens"] | None = None,
    prompts: Int[Array, "batch before"] | None = None,
) -> Progress:
    """Before the first token, with room for `length`. A sentence whose limit is 0 is already done."""
    rows = limits.shape[0]
    return Progress(
        step=jnp.zeros(rows, jnp.int32),
        limits=limits,
        keys=keys,
        prefixes=jnp.full((rows, beams, 1 + length), start, jnp.int32),
        # All beams start alike, so only one may count.
        log_probs=jnp.full((rows, beams), -jnp.inf, jnp.float32).at[:, 0].set(0),
        found=Hypotheses(
            jnp.zeros((rows, outputs, length), jnp.int32),
            jnp.zeros((rows, outputs), jnp.int32),
            jnp.full((rows, outputs), -jnp.inf, jnp.float32),
        ),
        endings=jnp.zeros(rows, jnp.int32),
        done=limits <= 0,
        terms=jnp.zeros((rows, 0, 0), jnp.int32) if terms is None else terms,
        prompts=jnp.zeros((rows, 0), jnp.int32) if prompts is None else prompts,
    )


def is_among(tokens: Int[Array, "*batch"], these: tuple[int, ...]) -> Bool[Array, "*batch"]:
    return functools.reduce(jnp.logical_or, [tokens == token for token in these])


def appended(
    prefixes: Int[Array, "batch n 1+length"], tokens: Int[Array, "batch n"], progress: Progress
) -> Int[Array, "batch n 1+length"]:
    """Each with one more token, unless its sentence is done."""
    place = jnp.where(progress.done, -1, progress.step + 1)[:, None, None]
    return jnp.where(jnp.arange(prefixes.shape[-1]) == place, tokens[..., None], prefixes)
