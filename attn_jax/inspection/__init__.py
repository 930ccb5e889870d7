"""Reads and patches a model's activations. A loaded model has each method, for texts."""

from attn_jax.inspection.running import Measure, Pass, run

__all__ = ["Measure", "Pass", "run"]
