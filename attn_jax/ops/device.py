"""The one description of the device that is compiled for. Whatever suits one kind of device is here.

The CPU's figures are measured. An accelerator's are reasoned, and have not been.
"""

import dataclasses
import functools
import math
import re
from pathlib import Path
from typing import Any

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device:
    """The defaults are those of an accelerator."""

    platform: str
    kind: str = ""
    """As JAX names it, such as "TPU v5 lite"."""
    compute_capability: int = 0
    """The major number, of an NVIDIA GPU that is known to have 8 or more."""
    activations: str = "bfloat16"
    """What `model.dtype=auto` means."""
    rounds_float32: bool = True
    """Whether a product rounds its factors, unless it is told not to."""
    narrow_products: tuple[str, ...] = ("bfloat16", "int8")
    """The types that it has instructions to multiply."""
    attention_kernel: str | None = None
    """The fused back end that `auto` may pick."""
    attention_kernel_from: int = 0
    """With fewer queries, XLA's own fusion does as well."""
    causal_strips_from: float = math.inf
    """Queries from which causal attention is faster in strips that leave out its masked half."""
    attention_tile: int = 2**24
    """Scores, over all examples and heads, that the blockwise back end computes in one go at most."""
    recurrence_chunk: int = 64
    """Tokens that linear attention takes at a time. A power of 2."""
    product_tile: int = 1
    """A product costs as much as if its weights' sides were multiples of this."""
    looks_up_by_product: bool = True
    """A small table is read as a product with one-hot rows, since a gather, or its gradient, is slow."""
    updates_by_select: bool = False
    """Writing at another index in each row is slower than choosing between the old and the new."""
    kernel_on_trial: str | None = None
    """The back end that a run takes once it has proved right and faster on this device."""
    splits_update: bool = True
    """Between steps, the devices of `data` each keep and update only a part of the weights."""
    deepest_unrolled: float = 12
    """Layers. A deeper stack trains as a loop, which compiles faster and runs slower."""
    shares_host_memory: bool = False
    """All local devices have one memory, and the kernel kills a process that takes too much of it."""

    cache_tokens: int | None = None
    """If set, gradients and logits are faster so many tokens at a time, which stay in the cache."""
    flat_products: bool = False
    """XLA copies a batch with several axes for a kernel's gradient, and is slow to sum over them."""
    left_product_rows: int = 0
    """Up to this many rows, repacking the weights for a product costs more than the product."""
    few_queries: int = 0
    """Up to this many, the same holds for attention's keys and values."""
    left_kernels_from: float = math.inf
    """Parameters from which a decoder keeps a transposed copy of its kernels for that."""

    inference_tokens: int = 16384
    """In a batch that is encoded or scored."""
    source_tokens: int = 16384
    """In a queue of sources that are packed for a search."""
    search_rows: int = 1024
    """Slots × beams, at most."""
    search_tokens: int = 65536
    """And slots × beams × source length."""
    free_rows: int = 256
    """A decoding step with up to so many rows spends its time on reading the weights."""
    tokens_between_looks: int = 1
    """Steps of decoding before a loop asks whether to go on. A GPU's host must answer that."""
    admitted_together: int = 32
    """Sentences that are copied into their slots in one go."""
    widest_shared_beam: int = 16
    """Up to here, beams share their cache. Wider ones have their own, which reordering copies."""
    padding_worth_a_shape: int = 2**22
    """Tokens of padding in a job that take as long as compiling a narrower program."""


_PLATFORMS = {
    "tpu": Device(
        platform="tpu",
        product_tile=128,
        kernel_on_trial="pallas",
        attention_kernel="splash",
        attention_kernel_from=512,
        updates_by_select=True,
    ),
    "gpu": Device(
        platform="gpu",
        kernel_on_trial="pallas",
        attention_kernel="cudnn",
        attention_kernel_from=64,
        tokens_between_looks=4,
    ),
    "cpu": Device(
        platform="cpu",
        activations="float32",
        rounds_float32=False,
        looks_up_by_product=False,
        splits_update=False,
        causal_strips_from=768,
        attention_tile=2**21,
        recurrence_chunk=32,
        deepest_unrolled=math.inf,
        shares_host_memory=True,
        cache_tokens=256,
        flat_products=True,
        left_product_rows=32,
        few_queries=8,
        left_kernels_from=1e7,
        inference_tokens=2048,
        source_tokens=768,
        search_rows=128,
        search_tokens=8192,
        free_rows=16,
        admitted_together=1,
        widest_shared_beam=8,
        padding_worth_a_shape=2**14,
    ),
}

_INSTRUCTIONS = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
    "int8": {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"},
}
# For a GPU that is compiled for but not attached, of which JAX knows only the name.
_CAPABILITIES = {
    8: r"A(2|10G?|16|30|40|100|800|\d000)|L(4|20|40S?)|RTX [34]0[5-9]0|Ada",
    9: r"G?H(20|100|200|800)",
    10: r"G?B[123]00",
    12: r"RTX 50[5-9]0|Blackwell",
}


def device_of(mesh: Any) -> Device:
    """Of a mesh, which need not be attached. One that names no device stands for JAX's default."""
    found = mesh.abstract_mesh.abstract_device or jax.local_devices()[0]
    # JAX also calls a GPU's platform "cuda" or "rocm".
    device, kind = _PLATFORMS.get(found.platform, _PLATFORMS["gpu"]), found.device_kind
    if device.platform == "cpu":
        device = dataclasses.replace(device, narrow_products=_cpu_products())
    capability = _compute_capability(kind) if device.platform == "gpu" else 0
    return dataclasses.replace(device, kind=kind, compute_capability=capability)


@functools.cache
def _cpu_products() -> tuple[str, ...]:
    """As Linux lists them, on x86 and on Arm. Elsewhere, none is counted on."""
    listing = Path("/proc/cpuinfo")
    flags = set(listing.read_text().split()) if listing.exists() else set()
    return tuple(name for name, needed in _INSTRUCTIONS.items() if flags & needed)


def _compute_capability(kind: str) -> int:
    for attached in jax.local_devices():
        if attached.device_kind == kind:
            major = str(getattr(attached, "compute_capability", "")).partition(".")[0]
            return int(major) if major.isdigit() else 0  # AMD's are like "gfx90a"
    named = (n for n, names in _CAPABILITIES.items() if re.search(rf"\b({names})\b", kind))
    return next(named, 0)


def current_device() -> Device:
    """That of the computation that is being traced."""
    return device_of(jax.sharding.get_abstract_mesh())
