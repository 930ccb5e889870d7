"""The mesh, the table of sharding rules, and several hosts acting as one."""

from attn_jax.parallel.hosts import connect
from attn_jax.parallel.mesh import make_mesh
from attn_jax.parallel.rules import batch_sharding, weight_shardings

__all__ = ["batch_sharding", "connect", "make_mesh", "weight_shardings"]
