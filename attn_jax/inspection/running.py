"""One pass through any model, with its activations read and patched. All else here is built on it."""

import collections
import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attn_jax.errors import UserError, suggestion
from attn_jax.models import Decoder, Encoder, Tokens, Transformer
from attn_jax.models.context import Patch, Watcher, watched
from attn_jax.models.heads import (
    ClassificationHead,
    DecoderClassificationHead,
    MaskedLMHead,
    TokenHead,
)

Measure = Callable[[Any], Any]
"""From logits to a number, or to one for each text."""
KINDS = {
    "encoder": ("encoder", "self_attention"),
    "decoder": ("decoder", "self_attention"),
    "cross": ("decoder", "cross_attention"),
}


class Pass(NamedTuple):
    """What `run` returns."""

    logits: Float[Array, "rows ..."] | None
    """Of the vocabulary or the tags at each position, or of a text's classes. None without a head."""
    outputs: Float[Array, "rows length d_model"]
    """Of the last stack."""
    activations: Mapping[str, Array]
    """Those that were read, in the order in which they were computed."""


def run(
    model: Any,
    *tokens: Tokens | Int[Array, "rows length"],
    read: str | Iterable[str] = (),
    patch: Mapping[str, Patch] | None = None,
    head: str | None = None,
) -> Pass:
    """A pure function of a Flax model, its tokens and the patches, for `jit`, `vmap` and `grad`.

    Args:
        tokens: For an encoder-decoder, the source and then the decoder's inputs.
        read: Names of activations, or patterns such as `"*.layers.5.*"`. Nothing else is kept.
        patch: By name or pattern: an array to put in an activation's place, or a function of it.
        head: Of an encoder with several in `model.heads`, the one that gives the logits.

    >>> from attn_jax.config import ModelConfig
    >>> model = Decoder(ModelConfig(vocab_size=9, decoder_layers=1, d_model=8), rngs=nnx.Rngs(0))
    >>> found = run(model, jnp.array([[2, 6]]), read="*.heads", patch={"*.values": 1.0})
    >>> found.activations["decoder.layers.0.self_attention.heads"].shape
    (1, 2, 8, 1)
    """
    rows = [each if isinstance(each, Tokens) else Tokens.padded(each) for each in tokens]
    outputs, activations = through(model, rows, read, patch or {})
    return Pass(logits_of(model, outputs, rows[-1], head), outputs, activations)


def through(
    model: Any, tokens: Sequence[Tokens], read: str | Iterable[str], patch: Mapping[str, Patch]
) -> tuple[Array, Mapping[str, Array]]:
    """`run` without the logits."""
    if len(tokens) != 1 + isinstance(model, Transformer):
        raise UserError("Give an encoder-decoder two arrays of tokens, and any other model one.")
    watcher = Watcher(read=[read] if isinstance(read, str) else list(read), patch=patch)
    model = watched(model, watcher)
    outputs = (model.decode if hasattr(model, "decoder") else model.encode)(*tokens)
    for pattern in (*watcher.read, *patch):
        if not fnmatch.filter(watcher.offered, pattern):
            raise UserError(
                f"No activation matches {pattern}. {_nearest(pattern, watcher.offered)}"
            )
    names = (name for name in watcher.offered if name in watcher.activations)
    return outputs, collections.OrderedDict((name, watcher.activations[name]) for name in names)


def logits_of(
    model: Any,
    outputs: Float[Array, "rows length d_model"],
    tokens: Tokens,
    head: str | None,
    at: Int[Array, " rows"] | None = None,
) -> Array | None:
    """With `at`, only those of one position in each row."""
    layer = None if hasattr(model, "decoder") and head is None else _head(model, head)
    if isinstance(layer, ClassificationHead):
        return layer(outputs, tokens, 1)[:, 0]
    places = jnp.arange(outputs.shape[1])[None] if at is None else at[:, None]
    if isinstance(layer, MaskedLMHead):
        found = model.embedding.logits(layer(outputs, places), bias=layer.bias[...])
    elif layer is None and not hasattr(model, "decoder"):
        return None
    else:
        found = (layer or model.logits)(jnp.take_along_axis(outputs, places[..., None], axis=1))
    return found if at is None else found[:, 0]


def is_by_token(model: Any, head: str | None) -> bool:
    """Whether it is an encoder with logits for each token, so that the last is no special one."""
    return not hasattr(model, "decoder") and isinstance(
        _head(model, head), MaskedLMHead | TokenHead
    )


def attentions(model: Any, kind: str | None) -> list[str]:
    """The names of one kind of attention, layer by layer. By default it is the last stack's own."""
    has = ["decoder"] if isinstance(model, Decoder) else ["encoder"]
    has = list(KINDS) if isinstance(model, Transformer) else has
    if (kind := kind or ("decoder" if "decoder" in has else "encoder")) not in has:
        raise UserError(f"This model has no {kind!r} attention. {suggestion(kind, has)}")
    stack, part = KINDS[kind]
    return [f"{stack}.layers.{n}.{part}" for n in range(len(getattr(model, stack).layers))]


def encoder_of(model: Transformer) -> Encoder:
    """With the same weights and heads, for a task that does without the decoder."""
    if any(isinstance(head, DecoderClassificationHead) for head in model.heads.values()):
        raise UserError(
            "This model classifies through its decoder, so only its attention can be looked into."
        )
    alone = jax.eval_shape(lambda: Encoder(model.config, rngs=nnx.Rngs(0)))
    alone.embedding, alone.encoder, alone.heads = model.embedding, model.encoder, model.heads
    return alone


def _head(model: Any, name: str | None) -> Any:
    kinds = ClassificationHead, MaskedLMHead, TokenHead
    heads = {own: layer for own, layer in model.heads.items() if isinstance(layer, kinds)}
    if name not in heads and (name is not None or len(heads) > 1):
        raise UserError(f"Choose whose logits are meant, with task= or head=: {', '.join(heads)}.")
    return heads.get(name or next(iter(heads), ""))


def _nearest(pattern: str, names: Iterable[str]) -> str:
    names, wanted = list(names), pattern.strip("*")
    close = difflib.get_close_matches(wanted, names, n=3, cutoff=0) if names else []
    ends = dict.fromkeys(re.sub(r"^\w+\.layers\.\d+\.", "", name) for name in names)
    return f"The nearest are {', '.join(close)}. A layer has: {', '.join(ends)}."
