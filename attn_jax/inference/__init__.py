"""Runs a model over many inputs: batches, searches, and layouts of its weights. Knows no task."""
