"""Lowers and compiles the real training step, to see what it needs before paying for devices."""

import collections
import contextlib
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.config.schema import replace_keys
from attn_jax.errors import UserError, is_out_of_memory
from attn_jax.models import count_parameters
from attn_jax.ops import backends
from attn_jax.ops.device import device_of
from attn_jax.parallel import make_mesh
from attn_jax.parallel.machine import memory_bytes
from attn_jax.parallel.mesh import (
    AnyMesh,
    as_overrides,
    count_islands,
    count_slices,
    possible_shapes,
    whole_rows,
)
from attn_jax.pipelines.loading import load_init
from attn_jax.planning.cards import Cards
from attn_jax.planning.chips import CHIPS
from attn_jax.planning.compiled import COLLECTIVES
from attn_jax.planning.estimating import estimate
from attn_jax.planning.flops import model_flops
from attn_jax.planning.slices import Slices
from attn_jax.planning.state import decoding_state_bytes
from attn_jax.runner import trial
from attn_jax.runner.run import make_program
from attn_jax.runner.warm_start import without_data
from attn_jax.tasks import Task
from attn_jax.tasks.mixture import Mixture
from attn_jax.training.program import Program, bytes_needed


class _Target(NamedTuple):
    arrange: Callable[..., AnyMesh]
    slices: int
    islands: int


_COLLECTIVE = re.compile(rf" ({'|'.join(COLLECTIVES)})(?:-start)?\(")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_ATTEMPTS = 3
_BYTES_A_SCORE = 32  # over four times what the reference back end takes in bert-base, with dropout
_TAKEN_OF_A_GPU = 0.75  # by JAX, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What one training step needs. None stands for what is not known."""

    device: str
    devices: int
    slices: int = 1
    mesh: dict[str, int]
    parameters: int
    compiled: bool = True
    """False where there is no compiler for the device, and the step was only lowered or traced."""
    state_bytes_per_device: int | None = None
    """Of the weights and the optimizer's state."""
    bytes_per_device: int | None
    """With gradients and activations, which only a compiler can tell."""
    capacity: int | None
    """Bytes of memory a device."""
    fits: bool | None
    """Without a compiler: False where the state and its gathered weights are too large, else None."""
    fits_without_kernel: bool | None = None
    """Where the plan is with our kernel: whether the step fits too if that fails its trial."""
    flops_per_step: int
    """Of the model's matrix products, over all devices, without recomputation."""
    decoding_state_bytes: int | None = None
    """What decoding keeps of one text of `decoding_state_length` tokens, which is the model's limit."""
    decoding_state_length: int | None = None
    collectives: dict[str, int]
    """How many of each are in the compiled program, if there is one."""
    attention: list[str]
    seconds_per_step: float | None
    """A lower bound: the arithmetic at the chips' peak rate, or one pass over the state."""
    estimated_seconds_per_step: float | None = None
    """From a roofline over the program's kernels. It has not been checked against a chip."""
    estimated_seconds_by_part: dict[str, float] | None = None
    """Of "attention", "feed_forward", "vocabulary", "optimizer", "collectives" and the "rest"."""
    estimated_share_of_peak: float | None = None
    """The time of `flops_per_step` at the chips' peak rate, over the estimate."""
    estimated_hours: float | None = None
    """Of the whole run's steps, where `train.steps` or `train.minutes` gives its length."""
    suggestion: str | None = None
    """Where it does not fit: overrides with which it was planned again, and nothing was too large."""


def plan(config: Config, *, tpu: str | None = None, gpu: str | None = None) -> Plan:
    """For the devices at hand, or for others, which need not be attached.

    Reads no data for the built-in tasks: the vocabulary is taken to reach `tokenizer.size`.

    Args:
        tpu: A slice such as "v5e-16", or several, as in "2xv5e-16".
        gpu: A card and how many, such as "h100-8".
    """
    if tpu is not None and gpu is not None:
        raise UserError("A plan is for a TPU or for GPUs. Name only one of them.")
    with contextlib.ExitStack() as stack:
        if tpu is not None:
            slices = Slices.named(tpu)
            target = _Target(slices.mesh, slices.count, slices.count)
        elif gpu is not None:
            cards = Cards.named(gpu)
            target = _Target(cards.mesh, 1, cards.hosts)
            stack.enter_context(cards.as_if_attached())
        else:
            target = _Target(make_mesh, count_slices(jax.devices()), count_islands(jax.devices()))
        result = _plan(config := without_data(config), target)
        if result.fits is False:
            return dataclasses.replace(result, suggestion=_remedy(config, target, result))
        return result


def _plan(config: Config, target: _Target) -> Plan:
    mixture = Mixture(config)
    mixture.check()
    mesh = target.arrange(config.mesh, mixture.config.model)
    if any(type(task).blank is Task.blank for task in mixture.tasks.values()):
        mixture = mixture.prepared(
            load_init(config.init).tokenizer if config.init else mixture.make_tokenizer()
        )
    if empty := mixture.feed(mesh).note_on_empty_rows():
        notices.say(empty)
    program, attention, outcome = _built(mixture, mesh)
    capacity, state, chip = _capacity(mesh), program.state_bytes, CHIPS.get(device_of(mesh).kind)
    step = outcome if isinstance(outcome, jax.stages.Compiled) else None
    weights = program.stacking.stacked(program.state_shapes.weights)
    needed, fits = _fit(outcome, state + program.splitting.gathered_bytes(weights), capacity)
    fits_without = None
    if step and fits and "pallas" in attention and config.model.backend == "auto":
        has_room = (needed or 0) + _most_for_scores(mixture, mesh) <= (capacity or 0)
        rivals = (make_program(mixture.with_model(backend=name), mesh) for name in trial.RIVALS)
        fits_without = has_room or any(_fit(_compiled(r)[2], state, capacity)[1] for r in rivals)
    flops = model_flops(mixture, mesh)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        kept = decoding_state_bytes(mixture.skeleton, length := mixture.config.model.max_length)
    result = Plan(
        device=device_of(mesh).kind,
        devices=mesh.size,
        slices=target.slices,
        mesh=dict(mesh.shape),
        parameters=count_parameters(mixture.skeleton),
        compiled=outcome is not None,
        state_bytes_per_device=state,
        bytes_per_device=needed,
        capacity=capacity,
        fits=fits,
        fits_without_kernel=fits_without,
        flops_per_step=flops,
        decoding_state_bytes=kept,
        decoding_state_length=None if kept is None else length,
        collectives=dict(collections.Counter(_COLLECTIVE.findall((step and step.as_text()) or ""))),
        attention=attention,
        seconds_per_step=chip and max(flops / mesh.size / chip.flops, 2 * state / chip.bandwidth),
    )
    if not (chip and (found := estimate(program, step, target.islands))):
        return result
    train = program.config.train
    lengths = [(train.steps or math.inf) * found.seconds, 60 * (train.minutes or math.inf)]
    return dataclasses.replace(
        result,
        estimated_seconds_per_step=found.seconds,
        estimated_seconds_by_part=found.by_part,
        estimated_share_of_peak=flops / mesh.size / chip.flops / found.seconds,
        estimated_hours=min(lengths) / 3600 if math.isfinite(min(lengths)) else None,
    )


def _most_for_scores(mixture: Mixture, mesh: AnyMesh) -> float:
    """Bytes on a device, were every score kept. Where those fit, the step need not be compiled twice."""
    model, parts = mixture.config.model, mixture.config.train.microbatches * mesh.size
    slots = mixture.feed(mesh).shapes()
    tokens = (
        max(jax.tree.leaves(slots[name]), key=lambda a: a.size).size for name in mixture.tasks
    )
    pairs = sum(
        n * task.data.row_length for n, task in zip(tokens, mixture.tasks.values(), strict=True)
    )
    return (
        _BYTES_A_SCORE
        * pairs
        * model.heads
        * (model.encoder_layers + 2 * model.decoder_layers)
        / parts
    )


def _fit(outcome: Any, state: int, capacity: int | None) -> tuple[int | None, bool | None]:
    """The bytes that a device needs, and whether it has them."""
    if isinstance(outcome, jax.stages.Compiled):
        return bytes_needed(outcome), capacity is None or bytes_needed(outcome) <= capacity
    if outcome:
        return _bytes_in(str(outcome)), False
    return None, False if capacity and state > capacity else None


_Built = tuple[Program, list[str], jax.stages.Compiled | Exception | None]
"""With its back ends, and the compiled step: or why it does not fit, or None with no compiler."""


def _built(mixture: Mixture, mesh: AnyMesh) -> _Built:
    """With the kernel that a run would put on trial, if that can take this model."""
    if kernel := trial.candidate(mixture.config.model, mesh):
        try:
            return _compiled(make_program(mixture.with_model(backend=kernel), mesh))
        except Exception as error:  # a compiler may raise anything
            if mixture.config.model.backend == kernel:
                raise
            notices.say(f"Planned without the {kernel} kernel, as a run would go. {error}")
    return _compiled(make_program(mixture, mesh))


def _compiled(program: Program) -> _Built:
    has_compiler = isinstance(program.mesh, jax.sharding.Mesh)
    if not has_compiler and device_of(program.mesh).platform == "gpu":  # cuDNN's call needs devices
        return program, sorted(backends.used_in(program.traced.jaxpr)), None
    attention = program.lowered[1]
    if not has_compiler:
        return program, attention, None
    try:
        return program, attention, program.compiled
    except jax.errors.JaxRuntimeError as error:
        of_the_kernel = "pallas" in attention and "vmem" in str(error).lower()
        if of_the_kernel or not is_out_of_memory(error):
            raise
        return program, attention, error


def _remedy(config: Config, target: _Target, failed: Plan) -> str | None:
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
        return overrides[0] if overrides and _plan(config, target).fits is None else None
    mesh = target.arrange(config.mesh, config.model)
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
        failed = _plan(config, target)
        if failed.fits:
            return " ".join(changes)
        if remat:
            return _with_rows_split(config, target, failed)
        needed = max(failed.bytes_per_device or 0, int(1.5 * capacity))
    return None


def _with_rows_split(config: Config, target: _Target, failed: Plan) -> str | None:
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
    return changes if _plan(config, target).fits else None


def _capacity(mesh: AnyMesh) -> int | None:
    device = device_of(mesh)
    if device.shares_host_memory:
        return (size := memory_bytes()) and size // mesh.size
    at_hand, chip = jax.local_devices()[0], CHIPS.get(device.kind)
    if device.platform == "tpu":
        return chip and chip.memory
    if device.kind == at_hand.device_kind:
        return (at_hand.memory_stats() or {}).get("bytes_limit")
    return chip and int(_TAKEN_OF_A_GPU * chip.memory)


def _bytes_in(message: str) -> int | None:
    """The size that the TPU compiler names when it gives up."""
    if match := re.search(r"(?:Used |required for [\w ]+\()([\d.]+)([KMGT]?)", message):
        return int(float(match[1]) * _UNITS[match[2]])
    match = re.search(r"Allocation \(size=(\d+)\)", message)
    return int(match[1]) if match else None
