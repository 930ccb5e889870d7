"""Scores from outputs and references, which know no model."""
