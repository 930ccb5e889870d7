"""XLA's options for each kind of device. They are given to each `jit`, so nothing global changes."""

import functools
from typing import Any

import jax
from jax.sharding import Mesh

_CPU_OPTIONS = {
    # YNNPACK has XLA's best matrix products, but its larger fusions write out every broadcast.
    "xla_cpu_experimental_ynn_fusion_type": "individual_dot",
    "xla_cpu_prefer_vector_width": 512,
}


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    return _known_cpu_options() if mesh.devices.flat[0].platform == "cpu" else {}


@functools.cache
def _known_cpu_options() -> dict[str, Any]:
    """XLA renames its options from one version to the next, and refuses those it does not know."""
    known: dict[str, Any] = {}
    for name, value in _CPU_OPTIONS.items():
        try:
            jax.jit(lambda: 0).lower().compile({name: value})
        except (jax.errors.JaxRuntimeError, ValueError):
            continue
        known[name] = value
    return known
