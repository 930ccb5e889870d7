"""Counts the arithmetic of a step from its matrix products.

XLA's own count takes a loop's body once and a kernel as nothing, so it misses microbatches, the
chunked loss and fused attention.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from attn_jax.config import ModelConfig
from attn_jax.models import Decoder, Tokens, named_weights, scanning
from attn_jax.ops.device import device_of
from attn_jax.planning.traced import products_in
from attn_jax.tasks.mixture import Mixture


def model_flops(mixture: Mixture, mesh: Mesh) -> int:
    """Of one step, by the usual convention: what is recomputed or fused counts as if it were not."""
    config = mixture.config
    backend = _unfused(config.model)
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


def flops_per_token(model: Decoder, length: int) -> int:
    """By the same convention, for one text of this length."""
    plain = {"remat": False, "dtype": "float32", "max_length": max(length, model.config.max_length)}
    config = dataclasses.replace(model.config, backend=_unfused(model.config), **plain)  # type: ignore[arg-type]

    def loss(model: Decoder) -> jax.Array:
        ids = jnp.zeros((1, length), jnp.int32)
        return model.loss(Tokens.padded(ids), ids, key=jax.random.key(0))

    shapes = jax.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    return int(products_in(jax.make_jaxpr(jax.grad(loss, allow_int=True))(shapes).jaxpr)) // length


def _unfused(config: ModelConfig) -> Any:
    return "reference" if config.window is None else "blockwise"
