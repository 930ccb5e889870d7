"""How likely an encoder-decoder finds given targets."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attn_jax import ops
from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers.base import start_token
from attn_jax.inference.batches import per_example, places_in
from attn_jax.inference.generation import Request
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.sides import encode_side
from attn_jax.models import Tokens, Transformer
from attn_jax.models.embeddings import AnyArray


class Batch(NamedTuple):
    source: Tokens
    target: Tokens
    """The decoder's input: each sentence of `labels`, one place later, after the start token."""
    labels: Int[AnyArray, "batch length"]


def log_probabilities(
    predictor: Predictor, pairs: Sequence[Sequence[str]], request: Request
) -> tuple[np.ndarray, np.ndarray]:
    """Of each target given its source, and each target's number of tokens."""
    encode = functools.partial(encode_side, predictor, special=request.special)
    sides = [
        Sequences.of(
            encode([pair[0] for pair in pairs], prefix=request.prefix, tag=request.tags.source)
        ),
        Sequences.of(encode([pair[1] for pair in pairs], tag=request.tags.target, target=True)),
    ]
    start = start_token(predictor.config.decode, predictor.tokenizer)
    given = len(request.tags.target)

    def losses(rows: Rows) -> np.ndarray:
        # Summaries fill little of a row, and the rest would be projected onto the vocabulary too.
        fullest = np.bincount(rows.rows, sides[1].lengths[rows.examples]).max()
        length = rows.length // 4 if 64 <= rows.length // 4 >= fullest else None
        return predictor.call(_losses, pair_batch(rows, sides, start, length), given=given)

    return -per_example(sides, losses, predictor.mesh).astype(float), sides[1].lengths - given


def pair_batch(
    rows: Rows, sides: Sequence[Sequences], start: int, target_length: int | None = None
) -> Batch:
    labels, segments, positions = rows._replace(length=target_length or rows.length).fill(sides[1])
    inputs = np.where(positions == 0, np.int32(start), np.roll(labels, 1, axis=1))
    return Batch(Tokens(*rows.fill(sides[0])), Tokens(inputs, segments, positions), labels)


def _losses(model: Transformer, batch: Batch, *, given: int) -> Float[Array, "batch places"]:
    """Without the first `given` tokens of each target, which the model is told."""
    losses = ops.cross_entropy(model(batch.source, batch.target), batch.labels)
    segments = jnp.where(batch.target.positions < given, 0, batch.target.segments)
    return summed_by_place(losses, segments, places_in(batch.source.ids.shape[1]))


def summed_by_place(
    values: Float[Array, "batch length"], segments: Int[Array, "batch length"], places: int
) -> Float[Array, "batch places"]:
    own = segments[:, None] == jnp.arange(1, places + 1)[:, None]
    return jnp.where(own, values[:, None], 0).sum(-1)
