"""Flax NNX layers, and the encoder, the decoder and the encoder-decoder built from them."""

from attn_jax.models.attention import KeysAndValues, MultiHeadAttention, register_attention
from attn_jax.models.block import Block, BlockOutput, Context
from attn_jax.models.cache import Cache
from attn_jax.models.decoder import Decoder
from attn_jax.models.embeddings import Embedding, Tokens
from attn_jax.models.layers import AddAndNorm, FeedForward, Linear
from attn_jax.models.transformer import Encoder, Transformer
from attn_jax.models.weights import (
    count_parameters,
    named_weights,
    weight,
    with_weights,
)

__all__ = [
    "AddAndNorm",
    "Block",
    "BlockOutput",
    "Cache",
    "Context",
    "Decoder",
    "Embedding",
    "Encoder",
    "FeedForward",
    "KeysAndValues",
    "Linear",
    "MultiHeadAttention",
    "Tokens",
    "Transformer",
    "count_parameters",
    "named_weights",
    "register_attention",
    "weight",
    "with_weights",
]
