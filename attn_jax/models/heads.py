"""What tasks put on top of the encoder."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig, TaskConfig
from attn_jax.models.embeddings import Tokens
from attn_jax.models.layers import ACTIVATIONS, Linear, Norm
from attn_jax.models.weights import weight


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
        self.rate, self.pooling, self.activation = (
            config.dropout,
            task.pooling,
            task.pooler_activation,
        )
        self.query = (
            weight(jnp.zeros(config.d_model), "embed") if task.pooling == "attention" else None
        )
        self.pooler = Linear(config.d_model, config.d_model, gain=0.5, rngs=rngs)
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
        return self.classifier(ops.dropout(hidden, self.rate, key).astype(jnp.float32))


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
