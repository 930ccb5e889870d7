"""Runs, plans, studies and their reports."""

from attn_jax.auditing.checks import Audit, AuditCheck
from attn_jax.runner.auditing import audit
from attn_jax.runner.checking import Check, Checkup, check
from attn_jax.runner.comparing import compare
from attn_jax.runner.planning import Plan, plan
from attn_jax.runner.reporting import report
from attn_jax.runner.run import Run, train
from attn_jax.runner.study_runs import Trial
from attn_jax.runner.sweeping import Sweep, sweep
from attn_jax.viz.comparison import Comparison
from attn_jax.viz.report import Report
from attn_jax.viz.rows import Difference, Row

__all__ = [
    "Audit",
    "AuditCheck",
    "Check",
    "Checkup",
    "Comparison",
    "Difference",
    "Plan",
    "Report",
    "Row",
    "Run",
    "Sweep",
    "Trial",
    "audit",
    "check",
    "compare",
    "plan",
    "report",
    "sweep",
    "train",
]
