"""The tasks of a model with no encoder."""
