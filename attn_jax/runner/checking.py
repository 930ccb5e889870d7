"""Tries the devices at hand, so that a fault shows in minutes and not after a night's training."""

import dataclasses
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterator

import jax

from attn_jax import notices
from attn_jax.errors import first_line
from attn_jax.ops import backends
from attn_jax.parallel import connect, hosts, launchers, machine
from attn_jax.runner import record
from attn_jax.runner.checks import Failure, kernels
from attn_jax.runner.checks.training import SmallRun
from attn_jax.storage import PathLike

_DRIVERS = re.compile(
    r"libtpu|jax.cuda\d+.plugin|jax.rocm.*plugin|nvidia.(cudnn|nccl).*|tokenizers"
)
_VARIABLES = ("JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_FLAGS", "LIBTPU_INIT_ARGS")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """One check, over all hosts."""

    name: str
    passed: bool
    detail: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkup:
    """What `check` found."""

    passed: bool
    checks: list[Check]
    environment: dict[str, str]
    """Versions, devices and settings, for a bug report."""


def check(*, out: PathLike | None = None) -> Checkup:
    """Compares attention, training steps, a checkpoint and decoding with their plain versions.

    All hosts call it together, and get the same result.

    Args:
        out: A folder that all hosts see, in which to try a checkpoint. Nothing stays in it.
    """
    connect()
    checks = [_on_every_host(name, action) for name, action in _checks(out)]
    passed = all(each.passed for each in checks)
    return Checkup(passed=passed, checks=checks, environment=_environment())


def _checks(out: PathLike | None) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "matrix product", kernels.product
    yield "attention: reference", kernels.reference
    for name in backends.candidates():
        yield f"attention: {name}", functools.partial(kernels.backend, name)
    run = SmallRun()
    for mesh in run.meshes:
        for dtype in run.precisions():
            yield f"steps: {mesh}, {dtype}", functools.partial(run.steps, mesh, dtype)
    yield "checkpoint", functools.partial(run.checkpoint, out)
    yield "decoding", run.decoding
    yield "step time", run.step_time


def _on_every_host(name: str, action: Callable[[], str]) -> Check:
    notices.say(f"Checking {name}.")  # first, so that a hang has a name
    try:
        outcome = True, action()
    except Failure as failure:
        outcome = False, str(failure)
    except Exception as error:  # a kernel that does not compile, say; the other checks may pass
        outcome = False, f"{type(error).__name__}: {first_line(error)}"
    outcomes = hosts.from_every_host(outcome)
    failed = [host for host, (passed, _) in enumerate(outcomes) if not passed]
    if 0 < len(failed) < len(outcomes):
        detail = f"on host {', '.join(map(str, failed))}: {outcomes[failed[0]][1]}"
        return Check(name=name, passed=False, detail=detail)
    return Check(name=name, passed=not failed, detail=outcomes[0][1])


def _environment() -> dict[str, str]:
    installed = {each.name or "": each.version for each in importlib.metadata.distributions()}
    found = record.versions() | {
        n: v for n, v in sorted(installed.items()) if _DRIVERS.fullmatch(n)
    }
    found |= {"system": platform.platform(), "devices": machine.describe_devices()}
    if jax.default_backend() != "cpu":
        found["runtime"] = " ".join(jax.local_devices()[0].client.platform_version.split())
    if unused := machine.unused_devices(launchers.processes_here()):
        found["unused"] = unused.removeprefix("Unused: ")
    return found | {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
