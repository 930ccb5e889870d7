"""Texts, or pairs of texts, as input for an encoder with a head on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from attn_jax.config import EmbedConfig
from attn_jax.data import Tokenizer
from attn_jax.data.batching.masking import second_text
from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers import unicode_forms
from attn_jax.errors import UserError
from attn_jax.inference.batches import places_in
from attn_jax.models import Encoder, Tokens
from attn_jax.models.heads import EmbeddingHead


class Framed(NamedTuple):
    ids: list[int]
    second_start: int
    """Where the second text starts; the length, if there is none."""
    full_length: int
    """Before any cut."""


def encode_texts(
    tokenizer: Tokenizer, texts: Sequence[str | Sequence[str]], limit: int, *, edition: int = 2
) -> list[Framed]:
    """A pair that is over the limit is cut as by Transformers' `longest_first`.

    Args:
        edition: For training rows, the run's `data.edition`.
    """
    records = [(text,) if isinstance(text, str) else tuple(text) for text in texts]
    if any(len(record) not in (1, 2) for record in records):
        raise UserError("Each input is a text, or a pair of texts.")
    flat = [text for record in records for text in record]
    if edition == 1:
        encoded = iter(tokenizer.encode(flat))
    else:
        encoded = iter(tokenizer.encode_separated(unicode_forms.as_known(tokenizer, flat)))
    frame, framed = tokenizer.encoder_frame, []
    for record in records:
        first, second = next(encoded), next(encoded) if len(record) == 2 else None
        full = len(frame.around(first, second))
        room = limit - len(frame.around([], None if second is None else []))
        gets_odd_token = edition == 1 or len(first) > len(second or [])
        first = first[: max(room - len(second or []), (room + gets_odd_token) // 2)]
        ids = frame.around(first, None if second is None else second[: room - len(first)])
        start = len(ids) if second is None else len(frame.before) + len(first) + len(frame.between)
        framed.append(Framed(ids, start, full))
    return framed


def fill_tokens(rows: Rows, texts: Sequences, second_starts: np.ndarray) -> Tokens:
    ids, segments, positions = rows.fill(texts)
    starts = rows.table(second_starts[rows.examples], places_in(rows.length))
    return Tokens(ids, segments, positions, second_text(segments, positions, starts))


def pooled(model: Encoder, tokens: Tokens, *, way: Any) -> Float[Array, "batch places d_model"]:
    """By a recipe of nothing but this `way` to pool."""
    recipe = EmbedConfig(pooling=(way,), normalize=False)
    head = EmbeddingHead(model.config, recipe, rngs=nnx.Rngs(0))
    return head(model.encode(tokens), tokens, places_in(tokens.ids.shape[1]))
