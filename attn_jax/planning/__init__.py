"""Chips, cards and slices, and how long a step will take on them, before it has run.

`compiled` or `traced` lists a program's kernels as `Work`, and `roofline` prices them.
`jax.experimental.roofline` would not do: it prices kernels and unknown operations at zero, counts
every elementwise result as stored, and knows no parts.
"""
