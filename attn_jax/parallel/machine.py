"""This machine's memory, its accelerators as its kernel lists them, and which of them JAX is using."""

import contextlib
import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import jax

from attn_jax.parallel.mesh import count_slices

GIB = 2**30
_ROOT = Path("/")
_GOOGLE = "0x1ae0"
# TPUs from v2 on. Google's network cards and disks have the same vendor.
_TPU_DEVICES = {f"0x00{end}" for end in ("27", "56", "5e", "62", "63", "6f", "76", "7c", "83")}


def tpu_chips() -> int:
    count = 0
    for device in _ROOT.glob("sys/bus/pci/devices/*.0"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "device"))
            count += vendor == _GOOGLE and kind in _TPU_DEVICES
    return count


def installed_gpus() -> int:
    return len(list(_ROOT.glob("dev/nvidia[0-9]*")))


def visible_gpus() -> int:
    """Those that this process may use."""
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return sum(part not in ("", "-1", "NoDevFiles") for part in os.environ[name].split(","))
    return installed_gpus()


def may_use(*platforms: str) -> bool:
    chosen = jax.config.values["jax_platforms"]
    return not chosen or any(platform in chosen for platform in platforms)


def expects_tpu() -> bool:
    return may_use("tpu") and tpu_chips() > 0 and importlib.util.find_spec("libtpu") is not None


def expects_accelerator() -> bool:
    """Told without starting JAX, since some settings must come before that."""
    has_plugin = importlib.util.find_spec("jax_plugins") is not None
    return expects_tpu() or (may_use("cuda", "rocm", "gpu") and has_plugin and visible_gpus() > 0)


def free_bytes(mesh: Any) -> int:
    """Of the fullest of this host's devices in the mesh. A CPU's memory is the whole machine's."""
    attached = isinstance(mesh, jax.sharding.Mesh)
    own = [device for device in jax.local_devices() if attached and device in mesh.devices]
    found = [stats for device in own if "bytes_limit" in (stats := device.memory_stats() or {})]
    unknown = (memory_bytes() or 2**62) // max(1, len(own))
    return min((stats["bytes_limit"] - stats["bytes_in_use"] for stats in found), default=unknown)


def describe_devices() -> str:
    devices, processes = jax.devices(), jax.process_count()
    kinds = " and ".join(sorted({device.device_kind for device in devices}))
    slices = count_slices(devices)
    return (
        f"{len(devices)} {kinds}"
        + f" in {slices} slices" * (slices > 1)
        + f" of {processes} processes" * (processes > 1)
    )


def unused_devices(processes_here: int = 1) -> str | None:
    """A sentence on this machine's accelerators that no process of the run is using, if any."""
    platform, gpus = jax.local_devices()[0].platform, installed_gpus()
    if platform == "cpu":
        for count, kind, extra in ((tpu_chips(), "TPU chip", "tpu"), (gpus, "GPU", "cuda")):
            if count:
                return (
                    f"Unused: this machine's {count} {kind}(s). For them, unset JAX_PLATFORMS and "
                    f'pip install ".[{extra}]".'
                )
    if platform == "gpu" and (spare := gpus - processes_here * jax.local_device_count()) > 0:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "" if visible is None else f" CUDA_VISIBLE_DEVICES is {visible}."
        return f"Unused: {spare} of this machine's {gpus} GPUs.{why}"
    return None


@functools.cache
def memory_bytes() -> int | None:
    """Of this machine, or of its container if that is less."""
    if not hasattr(os, "sysconf"):
        return None
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        return min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size
