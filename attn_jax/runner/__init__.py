"""Runs, plans, studies and their reports."""

from attn_jax.runner.checking import Check, Checkup, check
from attn_jax.runner.planning import Plan, plan
from attn_jax.runner.reporting import report
from attn_jax.runner.run import Run, train
from attn_jax.runner.sweeping import Sweep, Trial, sweep
from attn_jax.viz.report import Report, Row

__all__ = [
    "Check",
    "Checkup",
    "Plan",
    "Report",
    "Row",
    "Run",
    "Sweep",
    "Trial",
    "check",
    "plan",
    "report",
    "sweep",
    "train",
]
