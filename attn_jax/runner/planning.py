"""Compiles the real training step for some devices, to see what it needs before paying for them."""

import collections
import dataclasses
import re
from typing import Any

import jax
from jax.sharding import Mesh

from attn_jax import notices
from attn_jax.config import Config, MeshConfig
from attn_jax.config.schema import replace_keys
from attn_jax.data import load_tokenizer
from attn_jax.errors import is_out_of_memory
from attn_jax.models import count_parameters
from attn_jax.parallel import make_mesh
from attn_jax.parallel.chips import chip_of, memory_bytes, slice_devices
from attn_jax.parallel.mesh import as_overrides, possible_shapes, whole_rows
from attn_jax.pipelines import load
from attn_jax.runner import warm_start
from attn_jax.runner.flops import model_flops
from attn_jax.runner.run import make_program
from attn_jax.tasks import Task
from attn_jax.tasks.mixture import Mixture
from attn_jax.training.program import bytes_needed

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
    mesh: dict[str, int]
    parameters: int
    bytes_per_device: int | None
    capacity: int | None
    """Bytes of memory a device."""
    fits: bool
    flops_per_step: int
    """Of the model's matrix products, over all devices, without recomputation."""
    collectives: dict[str, int]
    """How many of each are in the compiled program."""
    attention: list[str]
    seconds_per_step: float | None
    """A lower bound: the arithmetic at the chips' peak rate, or one pass over the state."""
    suggestion: str | None = None
    """Where it does not fit: overrides with which it was compiled again, and did."""


def plan(config: Config, *, tpu: str | None = None) -> Plan:
    """For a slice such as "v5e-16", with no TPU attached, or for the devices at hand.

    Reads no data for the built-in tasks: the vocabulary is taken to reach `tokenizer.size`.
    """
    devices = jax.devices() if tpu is None else slice_devices(tpu)
    config = without_data(config)
    result = _compile(config, devices)
    if not result.fits:
        result = dataclasses.replace(result, suggestion=_remedy(config, devices, result))
    return result


def without_data(config: Config) -> Config:
    """`config` with what a run would fill in, as far as that is known before its data is read."""
    size = config.tokenizer.size
    if config.init is not None:
        config = warm_start.inherit(config, load(config.init).config)
    elif config.tokenizer.path is not None:
        size = load_tokenizer(config.tokenizer.path).size
    return replace_keys(config, "model", vocab_size=config.model.vocab_size or size)


def _compile(config: Config, devices: list[Any]) -> Plan:
    mixture = Mixture(config)
    mixture.check_lengths()
    mesh = make_mesh(config.mesh, mixture.config.model, devices=devices)
    if any(type(task).blank is Task.blank for task in mixture.tasks.values()):
        mixture.prepare(load(config.init).tokenizer if config.init else mixture.make_tokenizer())
    program, chip = make_program(mixture, mesh), chip_of(devices[0])
    lowered, attention = program.lower()
    capacity, collectives = _capacity(mesh), collections.Counter[str]()
    try:
        compiled = program.compile(lowered)
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        needed, fits = _bytes_in(str(error)), False
    else:
        needed = bytes_needed(compiled)
        fits = capacity is None or needed <= capacity
        collectives.update(_COLLECTIVE.findall(compiled.as_text() or ""))
    flops = model_flops(mixture, mesh)
    state = program.state_bytes
    return Plan(
        device=devices[0].device_kind,
        devices=mesh.size,
        mesh=dict(mesh.shape),
        parameters=count_parameters(mixture.skeleton),
        bytes_per_device=needed,
        capacity=capacity,
        fits=fits,
        flops_per_step=flops,
        collectives=dict(collectives),
        attention=attention,
        seconds_per_step=chip and max(flops / mesh.size / chip.flops, 2 * state / chip.bandwidth),
    )


def _remedy(config: Config, devices: list[Any], failed: Plan) -> str | None:
    """Shards the state as far as it needs, then splits the batch until the rest fits."""
    capacity, state = (
        failed.capacity or 0,
        16 * failed.parameters,
    )  # weights, gradients, two moments
    shapes = sorted(possible_shapes(len(devices), config.model), key=lambda s: (s[1] * s[2], s[2]))
    shapes = [s for s in shapes if s[1] * s[2] >= failed.mesh["fsdp"] * failed.mesh["tensor"]]
    widest = min(shapes, key=lambda shape: shape[0])
    data, fsdp, tensor = next((s for s in shapes if state / (s[1] * s[2]) < capacity / 4), widest)
    if state / (fsdp * tensor) >= capacity:
        return None
    overrides = []
    if fsdp * tensor > failed.mesh["fsdp"] * failed.mesh["tensor"]:
        overrides = [as_overrides((data, fsdp, tensor))]
        config = dataclasses.replace(config, mesh=MeshConfig(data=data, fsdp=fsdp, tensor=tensor))
    mesh = make_mesh(config.mesh, config.model, devices=devices)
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
        failed = _compile(config, devices)
        if failed.fits or remat:
            return " ".join(changes) if failed.fits else None
        needed = max(failed.bytes_per_device or 0, int(1.5 * capacity))
    return None


def _capacity(mesh: Mesh) -> int | None:
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return (size := memory_bytes()) and size // mesh.size
    if device.platform == "gpu":
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return chip.memory if (chip := chip_of(device)) else None


def _bytes_in(message: str) -> int | None:
    """The size that the TPU compiler names when it gives up."""
    if match := re.search(r"(?:Used |required for [\w ]+\()([\d.]+)([KMGT]?)", message):
        return int(float(match[1]) * _UNITS[match[2]])
    match = re.search(r"Allocation \(size=(\d+)\)", message)
    return int(match[1]) if match else None
