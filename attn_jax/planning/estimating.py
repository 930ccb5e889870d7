"""The time of a training step on a known chip, from its compiled or its traced program."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from attn_jax.ops.device import device_of
from attn_jax.planning.chips import CHIPS
from attn_jax.planning.compiled import compiled_work
from attn_jax.planning.roofline import Exchange, Network, Work, seconds_by_part
from attn_jax.planning.traced import Share, traced_work
from attn_jax.training.optimizer import trainable_names
from attn_jax.training.program import Program
from attn_jax.training.splitting import share_kept, whole

Items = list[Work | Exchange]


class Estimate(NamedTuple):
    by_part: dict[str, float]
    """Seconds."""
    moved: float
    """Bytes that one device reads and writes."""
    compiled: bool
    """Whether it is of the compiled program, rather than the traced one."""

    @property
    def seconds(self) -> float:
        return sum(self.by_part.values())


def estimate(
    program: Program, step: jax.stages.Compiled | None, islands: int = 1
) -> Estimate | None:
    """None for a device of unknown rates. `islands` counts a TPU's slices, or the hosts of GPUs."""
    mesh, device = program.mesh, device_of(program.mesh)
    if (chip := CHIPS.get(device.kind)) is None:
        return None
    jaxpr = program.traced.jaxpr.jaxpr
    traced = traced_work(jaxpr, _share(program), mesh.size, tile=device.product_tile)
    compiled = step and _from_compiled(step, traced, mesh.size)
    items = compiled or [*traced, *_implied_exchanges(program)]
    outermost = next((size for size in mesh.shape.values() if size > 1), 1)
    network = Network(islands=islands, devices=mesh.size, outermost=outermost)
    by_part = seconds_by_part(items, chip, network, float32=_activation_bytes(program) == 4)
    return Estimate(by_part, sum(w.times * w.moved for w in _kernels(items)), bool(compiled))


def _from_compiled(step: jax.stages.Compiled, traced: Items, devices: int) -> Items | None:
    """None if the text cannot be read, or lacks the step's arithmetic: each XLA may print another."""
    with contextlib.suppress(LookupError, ValueError):
        items = compiled_work(step.as_text() or "", devices)
        # Opaque kernels share out the arithmetic that the trace gives them, by their sizes.
        hidden = sum(w.times * w.flops for w in _kernels(traced) if w.opaque)
        sizes = sum(w.times * w.moved for w in _kernels(items) if w.opaque)
        items = [
            w._replace(flops=hidden * w.moved / sizes) if isinstance(w, Work) and w.opaque else w
            for w in items
        ]
        found, due = (sum(w.times * w.flops for w in _kernels(each)) for each in (items, traced))
        return items if found >= 0.7 * due else None
    return None


def _kernels(items: Items) -> list[Work]:
    return [item for item in items if isinstance(item, Work)]


def _share(program: Program) -> Share:
    """A trace has whole shapes. One like a weight's lies as that does, and all else is split evenly."""
    mesh, state = program.mesh, program.state_shapes
    named = state.base | state.weights
    weights = (named | program.stacking.stacked(named)).values()
    kept = {w.shape: w.sharding for w in weights}
    kept = {shape[::-1]: sharding for shape, sharding in kept.items()} | kept

    def share(shape: tuple[int, ...], part: str) -> float:
        if shape not in kept:
            return 1 / mesh.size
        if part == "optimizer":
            return share_kept(kept[shape])
        return min(1, share_kept(whole(kept[shape])) * mesh.shape["fsdp"])  # it has been gathered

    return share


def _implied_exchanges(program: Program) -> Iterator[Exchange]:
    """The collectives that the compiler will add for this mesh, which no trace has."""
    config, mesh, state = program.config, program.mesh, program.state_shapes
    weights = program.stacking.stacked(state.weights)
    gathered = sum(
        weights[name].size
        * share_kept(whole(sharding))
        * jnp.dtype(program.splitting.travels_as(name)).itemsize
        for name, sharding in program.splitting.shardings.items()
    )
    if gathered:
        yield Exchange("all-gather", gathered, mesh.shape["data"])
    if config.train.reduce_dtype != "auto":
        return
    fsdp, tensor, parts = mesh.shape["fsdp"], mesh.shape["tensor"], config.train.microbatches
    narrow, copies = _activation_bytes(program), mesh.size // (fsdp * tensor)
    trainable, gradients = set(trainable_names(state.weights, config.train.freeze)), [0.0, 0.0]
    tokens = config.train.batch_tokens * len(program.batch_shapes) / (parts * copies * fsdp)
    for name, weight in (state.base | state.weights).items():
        spec, own = (
            tuple(whole(weight.sharding).spec),
            weight.size * share_kept(whole(weight.sharding)),
        )
        is_table = "vocab" in program.weight_axes.get(name, ())
        width = (4 if is_table else narrow) * (name in trainable)
        gradients[share_kept(weight.sharding) * weight.size < own] += own * width
        if fsdp > 1 and "fsdp" in spec:
            yield Exchange("all-gather", own * fsdp * narrow, fsdp, 2 * parts)
            yield Exchange("reduce-scatter", own * fsdp * width, fsdp, parts)
        if tensor > 1 and weight.ndim == 2 and spec[0] == "tensor":  # a sub-layer's last product
            yield Exchange("all-reduce", tokens * config.model.d_model * narrow, tensor, 2 * parts)
    for kind, size in zip(("all-reduce", "reduce-scatter"), gradients, strict=True):
        yield from [Exchange(kind, size, copies)] * (copies > 1 and size > 0)


def _activation_bytes(program: Program) -> int:
    return jnp.dtype(program.activations).itemsize
