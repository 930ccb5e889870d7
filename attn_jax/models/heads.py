"""What tasks put on top of the encoder."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import EmbedConfig, ModelConfig, TaskConfig
from attn_jax.models.embeddings import Tokens
from attn_jax.models.layers import ACTIVATIONS, Linear, Norm
from attn_jax.models.weights import weight
from attn_jax.ops.products import einsum


def pool(
    x: Float[Array, "batch length width"],
    segments: Int[Array, "batch length"],
    count: int,
    *,
    query: Float[Array, " width"] | None = None,
    first: bool = False,
) -> Float[Array, "batch count width"]:
    """One vector for each of a row's first `count` sequences.

    It is the sequence's `first` token, its mean weighted by attention from `query`, or its mean.
    """
    numbers = jnp.arange(1, count + 1)
    if first:
        starts = (segments[:, None, :] == numbers[:, None]).argmax(axis=-1)
        return jnp.take_along_axis(x, starts[..., None], axis=1)
    # A zero query attends to all tokens alike, which is the mean.
    queries = jnp.zeros((count, 1, x.shape[-1]), x.dtype) + (0 if query is None else query)
    tokens, mask = x[:, :, None], ops.segment_mask(numbers, segments)
    return ops.attention(queries.astype(x.dtype), tokens, tokens, mask, backend="reference")[
        :, :, 0
    ]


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
        self.norm = Norm(config) if task.head_norm else None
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
        pooled = pool(x, tokens.segments, count, query=query, first=self.pooling == "first")
        hidden = ACTIVATIONS[self.activation](self.pooler(pooled))
        hidden = hidden if self.norm is None else self.norm(hidden)
        return self.classifier(ops.dropout(hidden, self.rate, key).astype(jnp.float32))


class TokenHead(nnx.Module):
    """Logits for each token: those of its tags, or of an answer's starting and ending there."""

    def __init__(
        self, config: ModelConfig, task: TaskConfig, outputs: int, *, rngs: nnx.Rngs
    ) -> None:
        self.rate, self.activation, width = config.dropout, config.activation, config.d_model
        self.transform = Linear(width, width, rngs=rngs) if task.head_norm else None
        self.norm = Norm(config) if task.head_norm else None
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
        segments = jnp.where(tokens.positions >= skipped, tokens.segments, 0)
        x = x.astype(jnp.float32)
        x = jnp.concatenate(
            [_pooled(x, segments, tokens.positions, count, way) for way in self.pooling], axis=-1
        )
        for layer, activation in zip(self.dense, self.activations, strict=True):
            x = layer(x) if activation == "identity" else ACTIVATIONS[activation](layer(x))
        return unit_length(x) if self.normalize else x


def _pooled(x: Array, segments: Array, positions: Array, count: int, way: str) -> Array:
    own = segments[:, None, :] == jnp.arange(1, count + 1)[:, None]
    if way == "max":
        largest = jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids - 1, count))(x, segments)
        return jnp.where(own.any(axis=-1, keepdims=True), largest, 0)
    ranks, sizes = own.cumsum(axis=-1), own.sum(axis=-1, keepdims=True)
    ways = {"first": ranks == 1, "last": ranks == sizes, "weighted_mean": positions[:, None] + 1}
    shares = (own * ways.get(way, 1)).astype(x.dtype)
    total = jnp.maximum(shares.sum(axis=-1, keepdims=True), 1)
    return einsum("bcl,bld->bcd", shares / (jnp.sqrt(total) if way == "sqrt_mean" else total), x)


def unit_length(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """A vector of zeros stays one, with a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True), 1e-24))


class MaskedLMHead(nnx.Module):
    """BERT's layer before the tied output projection, and its next-sentence classifier."""

    def __init__(self, config: ModelConfig, task: TaskConfig, *, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.transform = Linear(config.d_model, config.d_model, rngs=rngs)
        self.norm = Norm(config)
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
