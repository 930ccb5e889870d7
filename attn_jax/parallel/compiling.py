"""XLA's options for each kind of device. They are given to each `jit`, so nothing global changes."""

import functools
from typing import Any

import jax
from jax.sharding import Mesh

from attn_jax.ops.device import device_of

_CPU_OPTIONS: dict[str, Any] = {
    # YNNPACK has XLA's best matrix products, but its larger fusions write out every broadcast.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    # By default, a process whose devices wait 40 s for each other is aborted: by Ctrl-Z, for one.
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 10**8,
    "xla_cpu_collective_call_terminate_timeout_seconds": 10**8,
}


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    if device_of(mesh).platform != "cpu":
        return {}
    # With a device for each core, threads within an operation would only get in each other's way.
    return _known_cpu_options() | {"xla_cpu_multi_thread_eigen": len(mesh.local_devices) == 1}


@functools.cache
def _known_cpu_options() -> dict[str, Any]:
    """XLA renames its options from one version to the next, and refuses those it does not know."""
    if _are_known(_CPU_OPTIONS):
        return _CPU_OPTIONS
    return {name: value for name, value in _CPU_OPTIONS.items() if _are_known({name: value})}


def _are_known(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True
