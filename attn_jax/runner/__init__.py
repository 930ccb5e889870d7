"""Runs and plans."""

from attn_jax.runner.planning import Plan, plan
from attn_jax.runner.run import Run, train

__all__ = ["Plan", "Run", "plan", "train"]
