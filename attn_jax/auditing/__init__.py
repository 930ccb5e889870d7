"""Tries a user's parts on a small model: for leaks, for NaN, for decoding and for a change of behaviour."""
