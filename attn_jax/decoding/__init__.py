"""Greedy search, beam search and sampling over a step function. They know no model."""

from attn_jax.decoding.beam import Beam
from attn_jax.decoding.loop import search
from attn_jax.decoding.progress import Hypotheses
from attn_jax.decoding.rules import Rules
from attn_jax.decoding.single_path import Greedy, Sampling

__all__ = ["Beam", "Greedy", "Hypotheses", "Rules", "Sampling", "search"]
