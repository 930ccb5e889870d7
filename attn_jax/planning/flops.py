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
    scanned = bool(scanning.scanned_lists(mixture.skeleton, device_of(mesh)))  # which traces sooner
    shapes = jax.tree.map(lambda a: a.update(shape=a.shape[1:]), mixture.feed(mesh).shapes())
    return mixture.config.train.microbatches * _flops(mixture, shapes, scanned=scanned)


def step_flops(mixture: Mixture) -> int:
    """The same without the rows that fill up a mesh, and so alike on any devices: a budget's count."""
    shapes = {
        name: jax.tree.map(
            lambda row, task=task: jax.ShapeDtypeStruct(
                (mixture.rows_per_step(task), *row.shape[1:]), row.dtype
            ),
            task.blank(),
        )
        for name, task in mixture.tasks.items()
    }
    return _flops(mixture, shapes, scanned=False)


def _flops(mixture: Mixture, batch: Any, *, scanned: bool) -> int:
    backend = "reference" if mixture.config.model.window is None else "blockwise"
    plain = mixture.with_model(remat=False, backend=backend, dtype="float32", scan=scanned)
    objective = plain.objective()

    def loss(own: dict, base: dict, batch: dict) -> jax.Array:
        losses = objective.losses(own | base, batch, jax.random.key(0))
        return jnp.stack([each.total for each in losses.values()]).sum()

    own = named_weights(plain.skeleton)
    base = {name: own.pop(name) for name in plain.base_names}
    return int(products_in(jax.make_jaxpr(jax.grad(loss, allow_int=True))(own, base, batch).jaxpr))
