"""Flax NNX layers, the interface of a block's parts, and the models that are built from them."""

from attn_jax.models.attention import KeysAndValues, MultiHeadAttention
from attn_jax.models.block import Block
from attn_jax.models.cache import Cache
from attn_jax.models.context import Context
from attn_jax.models.decoder import Decoder
from attn_jax.models.embeddings import Embedding, Tokens
from attn_jax.models.functions import register_attention
from attn_jax.models.layers import AddAndNorm, FeedForward, Linear
from attn_jax.models.parts import Mixer, Part, register_feed_forward, register_norm
from attn_jax.models.transformer import Encoder, Transformer
from attn_jax.models.weights import count_parameters, named_weights, weight, with_weights

__all__ = [
    "AddAndNorm",
    "Block",
    "Cache",
    "Context",
    "Decoder",
    "Embedding",
    "Encoder",
    "FeedForward",
    "KeysAndValues",
    "Linear",
    "Mixer",
    "MultiHeadAttention",
    "Part",
    "Tokens",
    "Transformer",
    "count_parameters",
    "named_weights",
    "register_attention",
    "register_feed_forward",
    "register_norm",
    "weight",
    "with_weights",
]

# Last, since the built-in parts are written against the names above.
import attn_jax.variants  # noqa: F401
