"""Flax NNX layers, and the encoder, the decoder and the encoder-decoder built from them."""

from attn_jax.models.attention import KeysAndValues, MultiHeadAttention, register_attention
from attn_jax.models.block import Block, BlockOutput, Context
from attn_jax.models.cache import Cache
from attn_jax.models.decoder import Decoder
from attn_jax.models.embeddings import Embedding, Tokens
from attn_jax.models.heads import ClassificationHead, EmbeddingHead, MaskedLMHead, TokenHead, pool
from attn_jax.models.layers import AddAndNorm, FeedForward, Linear, Norm
from attn_jax.models.stack import Stack
from attn_jax.models.transformer import Encoder, Transformer
from attn_jax.models.weights import (
    count_parameters,
    named_weights,
    weight,
    weight_axes,
    with_weights,
)

__all__ = [
    "AddAndNorm",
    "Block",
    "BlockOutput",
    "Cache",
    "ClassificationHead",
    "Context",
    "Decoder",
    "Embedding",
    "EmbeddingHead",
    "Encoder",
    "FeedForward",
    "KeysAndValues",
    "Linear",
    "MaskedLMHead",
    "MultiHeadAttention",
    "Norm",
    "Stack",
    "TokenHead",
    "Tokens",
    "Transformer",
    "count_parameters",
    "named_weights",
    "pool",
    "register_attention",
    "weight",
    "weight_axes",
    "with_weights",
]
