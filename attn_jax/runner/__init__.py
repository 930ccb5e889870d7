"""Runs, plans, studies and their reports."""

from attn_jax.auditing.checks import Audit, AuditCheck
from attn_jax.runner.auditing import audit
from attn_jax.runner.checking import Check, Checkup, check
from attn_jax.runner.planning import Plan, plan
from attn_jax.runner.reporting import report
from attn_jax.runner.run import Run, train
from attn_jax.runner.sweeping import Sweep, Trial, sweep
from attn_jax.viz.report import Report, Row

__all__ = [
    "Audit",
    "AuditCheck",
    "Check",
    "Checkup",
    "Plan",
    "Report",
    "Row",
    "Run",
    "Sweep",
    "Trial",
    "audit",
    "check",
    "plan",
    "report",
    "sweep",
    "train",
]
