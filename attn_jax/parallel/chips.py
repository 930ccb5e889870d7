"""What known chips can do, and how much memory this machine has."""

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

GIB = 2**30


class Chip(NamedTuple):
    """The makers' figures for what JAX counts as one device, in dense bfloat16."""

    flops: float
    memory: int
    bandwidth: float
    """Of the memory, in bytes a second."""


# By JAX's whole `device_kind`: an L40S is no L4, and a PCIe card is slower than its namesake.
CHIPS = {
    "TPU v4": Chip(275e12, 32 * GIB, 1200e9),
    **dict.fromkeys(("TPU v5 lite", "TPU v5e"), Chip(197e12, 16 * GIB, 819e9)),
    **dict.fromkeys(("TPU v5", "TPU v5p"), Chip(459e12, 95 * GIB, 2765e9)),
    **dict.fromkeys(("TPU v6 lite", "TPU v6e"), Chip(918e12, 32 * GIB, 1640e9)),
    "TPU7x": Chip(2307e12 / 2, 96 * GIB, 7400e9 / 2),  # each chip is two devices
    "NVIDIA A100-PCIE-40GB": Chip(312e12, 40 * GIB, 1555e9),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 40 * GIB, 1555e9),
    "NVIDIA A100 80GB PCIe": Chip(312e12, 80 * GIB, 1935e9),
    "NVIDIA A100-SXM4-80GB": Chip(312e12, 80 * GIB, 2039e9),
    "NVIDIA H100 PCIe": Chip(756e12, 80 * GIB, 2000e9),
    "NVIDIA H100 NVL": Chip(835e12, 94 * GIB, 3900e9),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 80 * GIB, 3350e9),
    "NVIDIA H200 NVL": Chip(835e12, 140 * GIB, 4800e9),
    "NVIDIA H200": Chip(989e12, 140 * GIB, 4800e9),
    "NVIDIA B200": Chip(2250e12, 179 * GIB, 7700e9),
    "NVIDIA L4": Chip(121e12, 22 * GIB, 300e9),
    "NVIDIA L40S": Chip(362e12, 45 * GIB, 864e9),
}


@functools.cache
def memory_bytes() -> int | None:
    """Of this machine, or of its container if that is less."""
    if not hasattr(os, "sysconf"):
        return None
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        return min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size
