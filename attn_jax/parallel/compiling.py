"""XLA's options for each kind of device. They are given to each `jit`, so nothing global changes."""

import functools
import os
import re
from typing import Any

import jax
from jax.sharding import Mesh

from attn_jax.ops.device import device_of
from attn_jax.parallel.rules import replicated

_CPU_OPTIONS: dict[str, Any] = {
    # YNNPACK has XLA's best matrix products, but its larger fusions write out every broadcast.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    # By default, a process whose devices wait 40 s for each other is aborted: by Ctrl-Z, for one.
    "xla_cpu_collective_call_warn_stuck_seconds": 10**8,
    "xla_cpu_collective_call_terminate_timeout_seconds": 10**8,
}
# These let a collective run while the chip computes.
_OVERLAP = {
    "gpu": ["xla_gpu_enable_latency_hiding_scheduler"],
    "tpu": [
        "xla_enable_async_all_gather",
        "xla_tpu_enable_async_collective_fusion",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
        "xla_tpu_enable_async_collective_fusion_multiple_steps",
        "xla_tpu_overlap_compute_collective_tc",
        "xla_tpu_enable_data_parallel_all_reduce_opt",
        "xla_tpu_data_parallel_opt_different_sized_ops",
    ],
}


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    if device_of(mesh).platform == "cpu":
        # With a device for each core, threads within an operation would only get in each other's way.
        threads = {"xla_cpu_multi_thread_eigen": len(mesh.local_devices) == 1}
        return _known(tuple(_CPU_OPTIONS.items()), None) | threads
    # Autotuning times kernels, which takes a card; so does building cuDNN's.
    detached = device_of(mesh).platform == "gpu" and mesh.devices.flat[0] not in jax.devices()
    return {"xla_gpu_autotune_level": 0, "xla_gpu_mock_custom_calls": True} if detached else {}


def overlap_options(mesh: Mesh) -> dict[str, Any]:
    """For a training step on several devices. A flag that the user has set stands."""
    given = os.environ.get("XLA_FLAGS", "") + os.environ.get("LIBTPU_INIT_ARGS", "")
    names = _OVERLAP.get(device_of(mesh).platform, []) if mesh.size > 1 else []
    wanted = tuple((name, True) for name in names if not re.search(rf"{name}\b", given))
    return _known(wanted, replicated(mesh)) if wanted else {}


@functools.cache
def _known(options: tuple[tuple[str, Any], ...], place: Any) -> dict[str, Any]:
    """XLA renames its options from one version to the next, and refuses those it does not know."""
    if _are_known(dict(options), place):
        return dict(options)
    return {name: value for name, value in options if _are_known({name: value}, place)}


def _are_known(options: dict[str, Any], place: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(jax.ShapeDtypeStruct((), "int32", sharding=place)).compile(
            options
        )
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True
