"""How likely an encoder-decoder finds given targets."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attn_jax import ops
from attn_jax.data import Rows, Sequences, unicode_forms
from attn_jax.data.tokenizers.base import start_token
from attn_jax.inference.batches import per_example, places_in
from attn_jax.inference.generation import Request
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.translating import encode_side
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
    unicode_forms.check_pairs(predictor.tokenizer, pairs)
    encode = functools.partial(encode_side, predictor, special=request.special)
    sides = [
        Sequences.of(encode([source for source, _ in pairs], prefix=request.prefix)),
        Sequences.of(encode([target for _, target in pairs], target=True)),
    ]
    start = start_token(predictor.config.decode, predictor.tokenizer)
    losses = per_example(
        sides, lambda rows: predictor.call(_losses, pair_batch(rows, sides, start)), predictor.mesh
    )
    return -losses.astype(float), sides[1].lengths


def pair_batch(rows: Rows, sides: Sequence[Sequences], start: int) -> Batch:
    labels, segments, positions = rows.fill(sides[1])
    inputs = np.where(positions == 0, np.int32(start), np.roll(labels, 1, axis=1))
    return Batch(Tokens(*rows.fill(sides[0])), Tokens(inputs, segments, positions), labels)


def _losses(model: Transformer, batch: Batch) -> Float[Array, "batch places"]:
    losses = ops.cross_entropy(model(batch.source, batch.target), batch.labels)
    numbers = jnp.arange(1, places_in(losses.shape[1]) + 1)
    return jnp.where(batch.target.segments[:, None] == numbers[:, None], losses[:, None], 0).sum(-1)
