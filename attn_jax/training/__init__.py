"""The optimizer, the step, the loop, checkpoints and metrics. They know no task."""
