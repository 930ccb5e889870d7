"""`batch_gradient` where each device works through its own rows, and they all meet once a step.

That is how a CPU is fastest, with its rows taken a few at a time so that their activations stay in
the cache. On any device, it is how the precision of that one sum can be chosen.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from attn_jax.errors import UserError
from attn_jax.models.weights import Weights
from attn_jax.ops.device import current_device
from attn_jax.ops.dropout import for_part_of_batch
from attn_jax.training.gradients import Losses, Objective, accumulate


def applies(objective: Objective, reduce_dtype: str) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    possible = objective.separable and mesh.size == mesh.shape.get("data")
    asked = reduce_dtype != "auto" and mesh.size > 1
    if asked and not possible:
        raise UserError(
            f"train.reduce_dtype={reduce_dtype} needs every device on mesh.data, and tasks whose "
            "rows do not depend on each other. Set train.reduce_dtype=auto."
        )
    return possible and (asked or bool(current_device().cache_tokens))


def batch_gradient(
    objective: Objective,
    trainable: Weights,
    frozen: Weights,
    batch: Any,
    key: PRNGKeyArray,
    *,
    width: int,
    dtype: DTypeLike = jnp.float32,
) -> tuple[Losses, Weights]:
    devices = jax.sharding.get_abstract_mesh().size
    # Fewer tokens than this, and reading the weights and adding up gradients would take over.
    tokens = max(current_device().cache_tokens or 2**31, width) * (2 if devices == 1 else 1)

    def total(sums: Any) -> Any:
        return sums if devices == 1 else jax.lax.psum(sums, "data")  # which would copy them

    def on_one_device(trainable: Weights, frozen: Weights, batch: Any, key: PRNGKeyArray) -> Any:
        shapes = [array.shape for array in jax.tree.leaves(batch)]
        rows, slots = math.gcd(*(s[1] for s in shapes)), max(math.prod(s[1:3]) for s in shapes)
        chunks = max(n for n in range(1, max(1, slots // tokens) + 1) if rows % n == 0)
        parts = jax.tree.map(lambda a: a.reshape(-1, a.shape[1] // chunks, *a.shape[2:]), batch)

        microbatches, within = jnp.divmod(jnp.arange(shapes[0][0] * chunks), chunks)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, microbatches)
        numbers = jax.lax.axis_index("data") * chunks + within

        def losses_of(trainable: Weights, part: Any) -> Losses:
            rows, key, number = part
            return objective.losses(frozen | trainable, rows, for_part_of_batch(key, number))

        losses, gradients = accumulate(
            losses_of, objective.factor, trainable, (parts, keys, numbers), across_devices=total
        )
        summed = total(optax.tree.cast(gradients, dtype))
        return total(losses), optax.tree.cast(summed, jnp.float32)

    whole, by_rows = PartitionSpec(), PartitionSpec(None, "data")
    return jax.shard_map(
        on_one_device, in_specs=(whole, whole, by_rows, whole), out_specs=whole, check_vma=False
    )(trainable, frozen, batch, key)
