"""Plots and pages, from arrays and token strings. Plots need the `viz` extra."""

from attn_jax.viz.attention import Attention, AttentionMap
from attn_jax.viz.confusion import Confusion
from attn_jax.viz.curves import plot_curves
from attn_jax.viz.heat_maps import plot_head, plot_heads, plot_mask, plot_positions, plot_query
from attn_jax.viz.lengths import LengthScores
from attn_jax.viz.named_array import NamedArray

__all__ = [
    "Attention",
    "AttentionMap",
    "Confusion",
    "LengthScores",
    "NamedArray",
    "plot_curves",
    "plot_head",
    "plot_heads",
    "plot_mask",
    "plot_positions",
    "plot_query",
]
