"""Pure functions on arrays. All work under `jit`, `vmap` and `grad`, with any leading batch axes."""

from attn_jax.ops.attention import attention, attention_weights
from attn_jax.ops.convolution import causal_convolution
from attn_jax.ops.dropout import dropout
from attn_jax.ops.linear_attention import linear_attention
from attn_jax.ops.losses import cross_entropy
from attn_jax.ops.masks import Mask, causal_mask, mask_from, padding_mask, segment_mask, window_mask
from attn_jax.ops.multi_head import attention_pool, join_heads, multi_head_attention, split_heads
from attn_jax.ops.norms import layer_norm, rms_norm
from attn_jax.ops.positions import (
    RotaryScaling,
    learned_positions,
    relative_bias,
    rotary_positions,
    sinusoidal_positions,
)
from attn_jax.ops.schedules import paper_schedule
from attn_jax.ops.views import At

__all__ = [
    "At",
    "Mask",
    "RotaryScaling",
    "attention",
    "attention_pool",
    "attention_weights",
    "causal_convolution",
    "causal_mask",
    "cross_entropy",
    "dropout",
    "join_heads",
    "layer_norm",
    "learned_positions",
    "linear_attention",
    "mask_from",
    "multi_head_attention",
    "padding_mask",
    "paper_schedule",
    "relative_bias",
    "rms_norm",
    "rotary_positions",
    "segment_mask",
    "sinusoidal_positions",
    "split_heads",
    "window_mask",
]
