"""A causal model's loss for each token of a text, read in windows of a given length."""

import numpy as np
from jaxtyping import Array, Float, Int

from attn_jax import notices, ops
from attn_jax.inference.batches import without_nan
from attn_jax.inference.continuing import document_start
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Decoder, Tokens
from attn_jax.ops.device import device_of
from attn_jax.parallel.mesh import whole_rows


def losses_by_position(
    predictor: Predictor, tokens: Int[np.ndarray, " tokens"], length: int
) -> tuple[Float[np.ndarray, " length"], Int[np.ndarray, " length"]]:
    """The summed loss at each position of a window, and how many tokens stood there.

    Windows do not overlap, and run on across documents, as in Press et al. (2022). Else short
    documents would pass for long contexts.
    """
    mesh, tokenizer = predictor.mesh, predictor.tokenizer
    rows = max(1, device_of(mesh).inference_tokens // length) * whole_rows(1, mesh)
    rows = min(rows, -(-len(tokens) // length))
    totals, counts = np.zeros(length), np.zeros(length, int)
    starts = range(0, len(tokens), rows * length)
    for start in notices.progress_bar(f"Length {length}", iterable=starts):
        places = np.arange(start, start + rows * length).reshape(rows, length)
        real = places < len(tokens)
        labels, ids = (tokens[(places - back) % len(tokens)].astype(np.int32) for back in (0, 1))
        ids[(ids == tokenizer.end) | (places == 0)] = document_start(tokenizer)
        losses = predictor.call(_losses, ids, np.where(real, labels, -1))
        totals, counts = totals + without_nan(losses).sum(axis=0), counts + real.sum(axis=0)
    return totals, counts


def _losses(model: Decoder, ids: Array, labels: Array) -> Float[Array, "batch length"]:
    return ops.cross_entropy(model(Tokens.padded(ids)), labels)
