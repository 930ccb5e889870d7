"""Counts the arithmetic of a step from its matrix products.

XLA's own count takes a loop's body once and a kernel as nothing, so it misses microbatches, the
chunked loss and fused attention.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from attn_jax.models import named_weights, scanning
from attn_jax.ops.device import device_of
from attn_jax.planning.traced import products_in
from attn_jax.tasks.mixture import Mixture


def model_flops(mixture: Mixture, mesh: Mesh) -> int:
    """Of one step, by the usual convention: what is recomputed or fused counts as if it were not."""
    config = mixture.config
    backend: Any = "reference" if config.model.window is None else "blockwise"
    scanned = bool(scanning.scanned_lists(mixture.skeleton, device_of(mesh)))  # which traces sooner
    plain = mixture.with_model(remat=False, backend=backend, dtype="float32", scan=scanned)
    objective = plain.objective()

    def loss(own: dict, base: dict, batch: dict) -> jax.Array:
        losses = objective.losses(
            own | base, jax.tree.map(lambda array: array[0], batch), jax.random.key(0)
        )
        return jnp.stack([each.total for each in losses.values()]).sum()

    own = named_weights(plain.skeleton)
    base = {name: own.pop(name) for name in plain.base_names}
    traced = jax.make_jaxpr(jax.grad(loss))(own, base, plain.feed(mesh).shapes())
    return config.train.microbatches * int(products_in(traced.jaxpr))
