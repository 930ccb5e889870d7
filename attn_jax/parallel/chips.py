"""What known chips can do, and TPU slices to compile for without having one."""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax.experimental import topologies

from attn_jax.errors import UserError

GIB = 2**30


class Chip(NamedTuple):
    """The makers' figures, for dense bfloat16."""

    flops: float
    memory: int
    bandwidth: float
    """Of the memory, in bytes a second."""


# By the start of JAX's `device_kind`; the first match applies.
_CHIPS = {
    "TPU v4": Chip(275e12, 32 * GIB, 1200e9),
    "TPU v5 lite": Chip(197e12, 16 * GIB, 819e9),
    "TPU v5": Chip(459e12, 95 * GIB, 2765e9),
    "TPU v6": Chip(918e12, 32 * GIB, 1640e9),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 40 * GIB, 1555e9),
    "NVIDIA A100-SXM4-80GB": Chip(312e12, 80 * GIB, 2039e9),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 80 * GIB, 3350e9),
}
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# These slices are named by their cores, two to a chip.
_CUBIC = {
    8: "2x2x1",
    16: "2x2x2",
    32: "2x2x4",
    64: "2x4x4",
    128: "4x4x4",
    256: "4x4x8",
    512: "4x8x8",
}
_SLICES = {"v4": _CUBIC, "v5e": _FLAT, "v5p": _CUBIC, "v6e": _FLAT}
# Without these, libtpu asks the cloud's metadata server where it is.
_DETACHED = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


def chip_of(device: Any) -> Chip | None:
    return next(
        (chip for kind, chip in _CHIPS.items() if device.device_kind.startswith(kind)), None
    )


def slice_devices(name: str) -> list[Any]:
    """The devices of a slice such as `v5e-16`, which need not be attached."""
    match = re.fullmatch(r"(v\w+)-(\d+)", name.lower().replace("v5litepod", "v5e"))
    generation, size = (match[1], int(match[2])) if match else ("", 0)
    if size not in _SLICES.get(generation, {}):
        known = "; ".join(f"{g}-{{{','.join(map(str, sizes))}}}" for g, sizes in _SLICES.items())
        raise UserError(f"Unknown TPU slice {name}. Choose from: {known}.")
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('Planning for a TPU needs its compiler, on Linux: pip install ".[tpu]".')
    options: dict[str, Any] = {"chip_config_name": "megacore"} if generation == "v4" else {}
    if size == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    topology = f"{generation}:{_SLICES[generation][size]}"
    try:
        with _environment(_DETACHED):
            return topologies.get_topology_desc(topology, "tpu", **options).devices
    except RuntimeError as error:
        if "lockfile" in str(error) or "in use" in str(error):
            raise UserError(
                "Another process has the TPU library loaded. Let it end first."
            ) from None
        raise


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@functools.cache
def memory_bytes() -> int | None:
    """Of this machine, or of its container if that is less."""
    if not hasattr(os, "sysconf"):
        return None
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        return min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size
