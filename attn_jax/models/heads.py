"""What tasks put on top of the encoder."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import EmbedConfig, ModelConfig, TaskConfig
from attn_jax.models.embeddings import Tokens
from attn_jax.models.layers import ACTIVATIONS, Linear, make_norm
from attn_jax.models.weights import weight
from attn_jax.ops.fast.products import einsum


def pool(
    x: Float[Array, "batch length width"],
    tokens: Tokens,
    count: int,
    way: str = "mean",
    *,
    query: Float[Array, " width"] | None = None,
) -> Float[Array, "batch count width"]:
    """One vector for each of a row's first `count` sequences.

    The `way` is one of `embed.pooling`, or "attention", which weights the tokens by a `query`.
    """
    numbers, segments = jnp.arange(1, count + 1), tokens.segments
    if query is not None:
        queries, each = (
            jnp.broadcast_to(query.astype(x.dtype), (count, 1, len(query))),
            x[:, :, None],
        )
        mask = ops.segment_mask(numbers, segments)
        return ops.attention(queries, each, each, mask, backend="reference")[:, :, 0]
    own = segments[:, None, :] == numbers[:, None]
    if way == "max":
        largest = jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids - 1, count))(x, segments)
        return jnp.where(own.any(axis=-1, keepdims=True), largest, 0)
    if way in ("first", "last"):
        places = (own if way == "first" else own.cumsum(axis=-1)).argmax(axis=-1)
        return jnp.take_along_axis(x, places[..., None], axis=1) * own.any(axis=-1, keepdims=True)
    shares = own * (tokens.positions[:, None] + 1.0 if way == "weighted_mean" else 1.0)
    total = jnp.maximum(shares.sum(axis=-1, keepdims=True), 1)
    shares /= jnp.sqrt(total) if way == "sqrt_mean" else total
    return einsum("bcl,bld->bcd", shares.astype(x.dtype), x)


class ClassificationHead(nnx.Module):
    """Pooling, a hidden layer, and a logit for each class."""

    def __init__(
        self, config: ModelConfig, task: TaskConfig, classes: int, *, rngs: nnx.Rngs
    ) -> None:
        self.rate, self.pooling = config.dropout, task.pooling
        self.activation = config.activation if task.head_norm else task.pooler_activation
        self.query = (
            weight(jnp.zeros(config.d_model), "embed") if task.pooling == "attention" else None
        )
        self.pooler = Linear(config.d_model, config.d_model, gain=0.5, rngs=rngs)
        self.norm = make_norm(config, rngs) if task.head_norm else None
        self.classifier = Linear(config.d_model, classes, gain=0.25, rngs=rngs)

    @jax.named_scope("classification_head")
    def __call__(
        self,
        x: Float[Array, "batch length d_model"],
        tokens: Tokens,
        count: int,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch count classes"]:
        """The logits of each of a row's first `count` sequences."""
        query = None if self.query is None else self.query[...]
        pooled = pool(x, tokens, count, self.pooling, query=query)
        hidden = ACTIVATIONS[self.activation](self.pooler(pooled))
        hidden = hidden if self.norm is None else self.norm(hidden)
        return self.classifier(ops.dropout(hidden, self.rate, key).astype(jnp.float32))


class DecoderClassificationHead(ClassificationHead):
    """BART's, on the last output of a decoder that reads the text once more."""

    @staticmethod
    def decoder_inputs(tokens: Tokens) -> Tokens:
        """Each text one place later, after its own end token."""
        ends = jnp.take_along_axis(
            tokens.ids, (tokens.segments == 1).sum(-1, keepdims=True) - 1, -1
        )
        ids = jnp.where(tokens.positions == 0, ends, jnp.roll(tokens.ids, 1, axis=-1))
        return Tokens(ids, tokens.segments, tokens.positions)


class TokenHead(nnx.Module):
    """Logits for each token: those of its tags, or of an answer's starting and ending there."""

    def __init__(
        self, config: ModelConfig, task: TaskConfig, outputs: int, *, rngs: nnx.Rngs
    ) -> None:
        self.rate, self.activation, width = config.dropout, config.activation, config.d_model
        self.transform = Linear(width, width, rngs=rngs) if task.head_norm else None
        self.norm = make_norm(config, rngs) if task.head_norm else None
        self.classifier = Linear(width, outputs, gain=0.25, rngs=rngs)

    @jax.named_scope("token_head")
    def __call__(
        self, x: Float[Array, "batch length d_model"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch length outputs"]:
        if self.transform is not None and self.norm is not None:
            x = self.norm(ACTIVATIONS[self.activation](self.transform(x)))
        return self.classifier(ops.dropout(x, self.rate, key).astype(jnp.float32))


class EmbeddingHead(nnx.Module):
    """A text's vector by a recipe: pooling, dense layers, and scaling to length 1."""

    def __init__(self, config: ModelConfig, recipe: EmbedConfig, *, rngs: nnx.Rngs) -> None:
        self.pooling, self.activations, self.normalize = (
            recipe.pooling,
            recipe.activations,
            recipe.normalize,
        )
        sizes = itertools.pairwise(recipe.widths(config.d_model))
        self.dense = nnx.List([Linear(*size, axes=(None, None), rngs=rngs) for size in sizes])

    @jax.named_scope("embedding_head")
    def __call__(
        self,
        x: Float[Array, "batch length d_model"],
        tokens: Tokens,
        count: int,
        *,
        skipped: Int[Array, "batch 1"] | int = 0,
    ) -> Float[Array, "batch count width"]:
        """Of each of a row's first `count` sequences, without its first `skipped` tokens."""
        tokens = tokens._replace(
            segments=jnp.where(tokens.positions >= skipped, tokens.segments, 0)
        )
        x = x.astype(jnp.float32)
        x = jnp.concatenate([pool(x, tokens, count, way) for way in self.pooling], axis=-1)
        for layer, activation in zip(self.dense, self.activations, strict=True):
            x = layer(x) if activation == "identity" else ACTIVATIONS[activation](layer(x))
        return unit_length(x) if self.normalize else x


def unit_length(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """A vector of zeros stays one, with a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True), 1e-24))


class MaskedLMHead(nnx.Module):
    """BERT's layer before the tied output projection, and its next-sentence classifier."""

    def __init__(self, config: ModelConfig, task: TaskConfig, *, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.transform = Linear(config.d_model, config.d_model, rngs=rngs)
        self.norm = make_norm(config, rngs)
        self.bias = weight(jnp.zeros(config.vocab_size), None)
        self.next_sentence = (
            ClassificationHead(config, TaskConfig(), 2, rngs=rngs) if task.next_sentence else None
        )

    @jax.named_scope("masked_lm_head")
    def __call__(
        self, x: Float[Array, "batch length d_model"], places: Int[Array, "batch chosen"]
    ) -> Float[Array, "batch chosen d_model"]:
        """The vectors to project onto the vocabulary, at the chosen places only."""
        chosen = jnp.take_along_axis(x, places[..., None], axis=1)
        return self.norm(ACTIVATIONS[self.activation](self.transform(chosen)))
