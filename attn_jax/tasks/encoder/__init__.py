"""The tasks that need only an encoder, and put a head on it."""
