"""Our TPU kernel must earn its place on the user's chip, since no chip of ours has run it."""

import contextlib
import functools
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from attn_jax import notices
from attn_jax.config import Config, ModelConfig
from attn_jax.models.parts import activation_dtype
from attn_jax.models.weights import Weights
from attn_jax.ops.device import device_of
from attn_jax.ops.fast.products import true_float32
from attn_jax.parallel import hosts
from attn_jax.parallel.compiling import compiler_options
from attn_jax.parallel.mesh import AnyMesh
from attn_jax.storage import write_whole
from attn_jax.tasks.mixture import Mixture
from attn_jax.training.gradients import batch_gradient

_CHOICE = "attention.json"
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # of the norm of each weight's gradient
_LONGEST_FOR_REFERENCE = 1024  # beyond it, the scores may not fit, and blockwise is the judge
_TIMINGS = 3


def candidate(model: ModelConfig, mesh: AnyMesh) -> str | None:
    """The back end that a run would put on trial."""
    if model.backend == "auto":
        return device_of(mesh).kernel_on_trial
    return "pallas" if model.backend == "pallas" else None


def backend_for(
    mixture: Mixture, mesh: Mesh, weights: Weights, folder: epath.Path, *, resumed: bool
) -> str:
    """The same on every host, and as before on the same kind of device."""
    asked = mixture.config.model.backend
    if (kernel := candidate(mixture.config.model, mesh)) is None:
        return asked
    case = {
        "asked": asked,
        "device": device_of(mesh).kind,
        "sequence": mixture.config.mesh.sequence,
    }
    before = hosts.from_every_host(hosts.on_first_host(lambda: _stored(folder)))[0]
    if resumed and before.get("case") == case:
        return before["backend"]
    if resumed and not before and asked == "auto":  # it began without the kernel
        return asked
    notices.say(f"Trying the {kernel} kernel on this run's first batch.")
    passed, verdict = _try(kernel, mixture, mesh, weights)
    notices.say(
        f"The {kernel} kernel {verdict}, so the run {'takes' if passed else 'goes without'} it."
    )
    choice = {"case": case, "backend": kernel if passed else "auto", "verdict": verdict}
    hosts.on_first_host(
        lambda: write_whole(folder / _CHOICE, json.dumps(choice, indent=2).encode())
    )
    return kernel if passed else "auto"


def backend_of(run: epath.Path, config: Config, mesh: Mesh) -> str:
    """That which a run took, if it was on such devices as these."""
    before = _stored(run)
    was_here = before.get("case", {}).get("device") == device_of(mesh).kind
    return before["backend"] if was_here else config.model.backend


def _stored(folder: epath.Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _CHOICE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _try(kernel: str, mixture: Mixture, mesh: Mesh, weights: Weights) -> tuple[bool, str]:
    with contextlib.closing(mixture.feed(mesh).batches(1)) as batches:
        batch = next(batches)

    programs = dict[str, Callable[[], Weights]]()  # by their text: `auto` is often the judge

    def compiled(backend: str) -> Callable[[], Weights]:
        lowered = _gradient(mixture.with_model(backend=backend), mesh, weights, batch)
        if (text := lowered.as_text()) not in programs:
            program = lowered.compile(compiler_options(mesh))
            programs[text] = functools.partial(program, weights, batch)
        return programs[text]

    # A compiler may raise anything. Hosts agree after each stage, so that none waits for another.
    def attempt(action: Callable[[], Any]) -> tuple[Any, str | None]:
        result, fault = None, None
        try:
            result = jax.block_until_ready(action())
        except Exception as error:
            fault = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        return result, next(filter(None, hosts.from_every_host(fault)), None)

    ours, fault = attempt(lambda: compiled(kernel))
    found, fault = (None, fault) if fault else attempt(ours)
    if fault:
        return False, f"fails ({fault})"
    longest = max(task.data.row_length for task in mixture.tasks.values())
    judge, fault = attempt(
        lambda: compiled("reference" if longest <= _LONGEST_FOR_REFERENCE else "blockwise")
    )
    expected, fault = (None, fault) if fault else attempt(judge)
    if fault:
        return False, f"cannot be checked ({fault})"
    with jax.set_mesh(mesh):
        tolerance = _TOLERANCES[jnp.dtype(activation_dtype(mixture.config.model)).name]
        error = float(hosts.to_host(_worst_error(found, expected)))
    del found, expected
    if not error <= tolerance:
        return False, f"differs from the reference, by {error:.2g} of a gradient"
    rival = compiled("auto")
    seconds = np.max(hosts.from_every_host([_seconds(ours), _seconds(rival)]), axis=0)
    return bool(seconds[0] < seconds[1]), (
        f"is right, and takes {seconds[0] / seconds[1]:.2f} of the next best back end's time"
    )


def _gradient(mixture: Mixture, mesh: Mesh, weights: Weights, batch: Any) -> jax.stages.Lowered:
    def gradient(weights: Weights, batch: Any) -> Weights:
        key = jax.random.key(0, impl="threefry2x32")
        own = {name: weights[name] for name in trained}
        return batch_gradient(mixture.objective(), own, weights, batch, key)[1]

    trained = sorted(weights.keys() - mixture.base_names)
    function = jax.jit(gradient, out_shardings={name: weights[name].sharding for name in trained})
    with jax.set_mesh(mesh), true_float32(mixture.config.model.dtype == "float32"):
        return function.lower(weights, batch)


@jax.jit
def _worst_error(found: Weights, expected: Weights) -> jax.Array:
    sizes = jnp.stack([jnp.linalg.norm(expected[name].ravel()) for name in expected])
    errors = jnp.stack([jnp.linalg.norm((found[n] - expected[n]).ravel()) for n in expected])
    # Some gradients, such as that of the keys' bias, are nothing but rounding.
    worst = jnp.max(errors / jnp.maximum(sizes, 0.01 * sizes.mean()))
    return jnp.where(jnp.isfinite(errors.sum()), worst, jnp.inf)


def _seconds(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(1 + _TIMINGS):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return min(times[1:])
