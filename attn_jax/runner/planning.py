"""Lowers and compiles the real training step, to see what it needs before paying for devices."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable

import jax

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.config.schema import replace_keys
from attn_jax.data import load_tokenizer
from attn_jax.errors import UserError, is_out_of_memory
from attn_jax.models import count_parameters
from attn_jax.ops.device import device_of
from attn_jax.parallel import make_mesh
from attn_jax.parallel.chips import CHIPS, memory_bytes
from attn_jax.parallel.mesh import (
    AnyMesh,
    as_overrides,
    count_slices,
    possible_shapes,
    whole_rows,
)
from attn_jax.parallel.slices import Slices
from attn_jax.pipelines import load
from attn_jax.pipelines.loading import shape_of
from attn_jax.runner import trial, warm_start
from attn_jax.runner.flops import model_flops
from attn_jax.runner.run import make_program
from attn_jax.tasks import Task
from attn_jax.tasks.mixture import Mixture
from attn_jax.training.program import bytes_needed

MeshMaker = Callable[..., AnyMesh]

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What one training step needs. None stands for what is not known."""

    device: str
    devices: int
    slices: int = 1
    mesh: dict[str, int]
    parameters: int
    compiled: bool = True
    """False where there is no compiler for the device, and the step was only lowered."""
    state_bytes_per_device: int | None = None
    """Of the weights and the optimizer's state."""
    bytes_per_device: int | None
    """With gradients and activations, which only a compiler can tell."""
    capacity: int | None
    """Bytes of memory a device."""
    fits: bool | None
    """Without a compiler: False where the state alone is too large, and else None."""
    flops_per_step: int
    """Of the model's matrix products, over all devices, without recomputation."""
    collectives: dict[str, int]
    """How many of each are in the compiled program, if there is one."""
    attention: list[str]
    seconds_per_step: float | None
    """A lower bound: the arithmetic at the chips' peak rate, or one pass over the state."""
    suggestion: str | None = None
    """Where it does not fit: overrides with which it was planned again, and nothing was too large."""


def plan(config: Config, *, tpu: str | None = None, gpu: str | None = None) -> Plan:
    """For a slice such as "v5e-16", for several as in "2xv5e-16", or for the devices at hand.

    No TPU need be attached. Reads no data for the built-in tasks: the vocabulary is taken to reach
    `tokenizer.size`.
    """
    target = None if tpu is None else Slices.named(tpu)
    arrange = make_mesh if target is None else target.mesh
    slices = count_slices(jax.devices()) if target is None else target.count
    config = without_data(config)
    result = dataclasses.replace(_plan(config, arrange), slices=slices)
    if result.fits is False:
        result = dataclasses.replace(result, suggestion=_remedy(config, arrange, result))
    return result


def without_data(config: Config) -> Config:
    """`config` with what a run would fill in, as far as that is known before its data is read."""
    size = config.tokenizer.size
    if config.init is not None:
        config = warm_start.inherit(config, shape_of(config.init))
    elif config.tokenizer.path is not None:
        size = load_tokenizer(config.tokenizer.path).size
    return replace_keys(config, "model", vocab_size=config.model.vocab_size or size)


def _plan(config: Config, arrange: MeshMaker, *, on_trial: bool = True) -> Plan:
    mixture = Mixture(config)
    mixture.check_lengths()
    mesh = arrange(config.mesh, mixture.config.model)
    if any(type(task).blank is Task.blank for task in mixture.tasks.values()):
        mixture = mixture.prepared(
            load(config.init).tokenizer if config.init else mixture.make_tokenizer()
        )
    program, chip = make_program(mixture, mesh), CHIPS.get(device_of(mesh).kind)
    lowered, attention = _lowered(mixture, mesh) if on_trial else program.lower()
    capacity, state = _capacity(mesh), program.state_bytes
    has_compiler, collectives = isinstance(mesh, jax.sharding.Mesh), collections.Counter[str]()
    needed, fits = None, False if capacity and state > capacity else None
    if has_compiler:
        try:
            compiled = program.compile(lowered)
        except jax.errors.JaxRuntimeError as error:
            if "pallas" in attention and (
                "vmem" in str(error).lower() or not is_out_of_memory(error)
            ):
                notices.say(
                    f"The pallas kernel does not compile, so a run would not take it: {error}"
                )
                return _plan(replace_keys(config, "model", backend="auto"), arrange, on_trial=False)
            if not is_out_of_memory(error):
                raise
            needed, fits = _bytes_in(str(error)), False
        else:
            needed = bytes_needed(compiled)
            fits = capacity is None or needed <= capacity
            collectives.update(_COLLECTIVE.findall(compiled.as_text() or ""))
    flops = model_flops(mixture, mesh)
    return Plan(
        device=device_of(mesh).kind,
        devices=mesh.size,
        mesh=dict(mesh.shape),
        parameters=count_parameters(mixture.skeleton),
        compiled=has_compiler,
        state_bytes_per_device=state,
        bytes_per_device=needed,
        capacity=capacity,
        fits=fits,
        flops_per_step=flops,
        collectives=dict(collectives),
        attention=attention,
        seconds_per_step=chip and max(flops / mesh.size / chip.flops, 2 * state / chip.bandwidth),
    )


def _lowered(mixture: Mixture, mesh: AnyMesh) -> tuple[jax.stages.Lowered, list[str]]:
    """With the kernel that a run would put on trial, if that can take this model."""
    if kernel := trial.candidate(mixture.config.model, mesh):
        try:
            return make_program(mixture.with_model(backend=kernel), mesh).lower()
        except UserError as error:
            notices.say(f"Planned without the {kernel} kernel. {error}")
            mixture = mixture.with_model(backend="auto")
    return make_program(mixture, mesh).lower()


def _remedy(config: Config, arrange: MeshMaker, failed: Plan) -> str | None:
    """Shards the state as far as it needs, then splits the batch until the rest fits."""
    capacity, state = (
        failed.capacity or 0,
        16 * failed.parameters,
    )  # weights, gradients, two moments
    shapes = sorted(
        possible_shapes(failed.devices // config.mesh.sequence, failed.slices, config.model),
        key=lambda s: (s[1] * s[2], s[2]),
    )
    shapes = [s for s in shapes if s[1] * s[2] >= failed.mesh["fsdp"] * failed.mesh["tensor"]]
    widest = min(shapes, key=lambda shape: shape[0])
    data, fsdp, tensor = next((s for s in shapes if state / (s[1] * s[2]) < capacity / 4), widest)
    if state / (fsdp * tensor) >= capacity:
        return None
    overrides = []
    if fsdp * tensor > failed.mesh["fsdp"] * failed.mesh["tensor"]:
        overrides = [as_overrides((data, fsdp, tensor))]
        config = replace_keys(config, "mesh", data=data, fsdp=fsdp, tensor=tensor)
    if not failed.compiled:  # nothing is known of the activations
        return overrides[0] if overrides and _plan(config, arrange).fits is None else None
    mesh = arrange(config.mesh, config.model)
    most = -(-config.train.batch_tokens // config.data.row_length // whole_rows(1, mesh))
    needed, parts = failed.bytes_per_device or 4 * capacity, config.train.microbatches
    for _ in range(_ATTEMPTS):
        activations = needed - state / (failed.mesh["fsdp"] * failed.mesh["tensor"])
        excess = activations / (0.8 * (capacity - state / (fsdp * tensor)))
        wanted = max(parts, int(parts * excess) + 1)
        parts, remat = max(1, min(wanted, most)), wanted > most
        changes = [*overrides, f"train.microbatches={parts}"] + ["model.remat=true"] * remat
        notices.say(f"It does not fit. Trying {' '.join(changes)}")
        config = replace_keys(
            replace_keys(config, "train", microbatches=parts),
            "model",
            remat=remat or config.model.remat,
        )
        failed = _plan(config, arrange)
        if failed.fits:
            return " ".join(changes)
        if remat:
            return _with_rows_split(config, arrange, failed)
        needed = max(failed.bytes_per_device or 0, int(1.5 * capacity))
    return None


def _with_rows_split(config: Config, arrange: MeshMaker, failed: Plan) -> str | None:
    """One row is too much for a device, so the devices of `data` share each row instead."""
    data, fsdp, tensor, *_ = failed.mesh.values()
    parts = math.gcd(data // math.gcd(data, failed.slices), config.data.row_length)
    if parts == 1:
        return None
    data, sequence = data // parts, parts * config.mesh.sequence
    microbatches = -(-config.train.batch_tokens // (config.data.row_length * data * fsdp))
    config = replace_keys(config, "mesh", data=data, sequence=sequence)
    changes = as_overrides((data, fsdp, tensor, sequence))
    changes += f" train.microbatches={microbatches} model.remat=true"
    notices.say(f"It does not fit. Trying {changes}")
    config = replace_keys(config, "train", microbatches=microbatches)
    return changes if _plan(config, arrange).fits else None


def _capacity(mesh: AnyMesh) -> int | None:
    device = device_of(mesh)
    if device.shares_host_memory:
        return (size := memory_bytes()) and size // mesh.size
    if device.platform != "tpu":
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return chip.memory if (chip := CHIPS.get(device.kind)) else None


def _bytes_in(message: str) -> int | None:
    """The size that the TPU compiler names when it gives up."""
    if match := re.search(r"(?:Used |required for [\w ]+\()([\d.]+)([KMGT]?)", message):
        return int(float(match[1]) * _UNITS[match[2]])
    match = re.search(r"Allocation \(size=(\d+)\)", message)
    return int(match[1]) if match else None
