"""Our export format, and other people's checkpoints."""
