"""Our kernels must earn their place on the user's device, since no device of ours has run them.

The trial compiles whole training steps, so the run goes on with the one that wins.
"""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from attn_jax import notices
from attn_jax.config import Config, ModelConfig
from attn_jax.errors import UserError, first_line
from attn_jax.ops import dropout
from attn_jax.ops.backends import pallas
from attn_jax.ops.device import device_of
from attn_jax.parallel import hosts
from attn_jax.parallel.mesh import AnyMesh
from attn_jax.storage import unwinding_on_signals, write_whole
from attn_jax.training.program import Program
from attn_jax.training.step import State

_CHOICE = "attention.json"
# Of each gradient's norm. Rounding may add so many times what it does to the next best back end.
_TOLERANCES, _TIMES_THE_RIVAL = {"float32": 1e-3, "bfloat16": 0.02}, 3
_LONGEST_FOR_REFERENCE = 1024  # beyond it, the scores may not fit, and blockwise is the judge
_TIMINGS, _SKETCH = 3, 256
_ENDED = "ended the process when it was last tried"


class Entrants(NamedTuple):
    """What a trial needs of a run."""

    program: Callable[..., Program]
    """With other keys of the model."""
    state: Callable[[], State]
    """A new one each time, since a step uses it up."""
    batch: Callable[[], Any]


class _Result(NamedTuple):
    program: Program
    sketches: np.ndarray
    seconds: float


def candidate(model: ModelConfig, mesh: AnyMesh) -> str | None:
    """The back end that a run would put on trial."""
    if model.backend != "auto":
        return "pallas" if model.backend == "pallas" else None
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return None if pallas.unavailable() else device_of(mesh).kernel_on_trial


def settled(config: Config, mesh: Mesh, folder: epath.Path, *, resumed: bool) -> str | None:
    """The run's back end, or None if that takes a trial. It is the same on every host."""
    asked = config.model.backend
    if (kernel := candidate(config.model, mesh)) is None:
        return asked
    before = hosts.from_every_host(hosts.on_first_host(lambda: _stored(folder)))[0]
    if before.get("case") != _case(config, mesh):
        return asked if resumed and not before and asked == "auto" else None  # it began without
    if before["verdict"] == _ENDED:
        _announce(kernel, asked, f"{_ENDED} (to try again, delete {folder / _CHOICE})", "auto")
    elif not resumed or asked not in ("auto", before["backend"]):
        return None
    return str(before["backend"])


def backend_of(run: epath.Path, config: Config, mesh: Mesh) -> str:
    """That which a run took, if it was on such devices as these."""
    before = _stored(run)
    return before["backend"] if before.get("case") == _case(config, mesh) else config.model.backend


def hold(config: Config, mesh: Mesh, folder: epath.Path, entrants: Entrants) -> Program:
    """The program to train with, compiled. A kernel that was named need only be right."""
    asked, kernel, case = (
        config.model.backend,
        str(candidate(config.model, mesh)),
        _case(config, mesh),
    )

    def note(backend: str, verdict: str) -> None:
        text = json.dumps({"case": case, "backend": backend, "verdict": verdict}, indent=2)
        hosts.on_first_host(lambda: write_whole(folder / _CHOICE, text.encode()))

    notices.say(f"Trying the {kernel} kernel on this run's first batch.")
    run = _Runs(entrants)
    with _noted_in_case_of_an_abort(folder, lambda: note("auto", _ENDED)):
        ours = run(backend=kernel)
    # `auto` may not fit where the kernel does, and blockwise needs the least.
    rival = next(
        (r for name in ("auto", "blockwise") if isinstance(r := run(backend=name), _Result)), None
    )
    winner, verdict = _decided(ours, rival, run, config, is_named=asked == kernel)
    if winner is None:
        raise UserError(
            f"The {kernel} kernel {verdict}, and the step without it fails too ({run(backend='auto')})."
        )
    backend = winner.program.config.model.backend
    _announce(kernel, asked, verdict, backend)
    note(backend, verdict)
    return winner.program


def _decided(
    ours: _Result | str, rival: _Result | None, run: "_Runs", config: Config, *, is_named: bool
) -> tuple[_Result | None, str]:
    if isinstance(ours, str):
        return rival, f"fails ({ours})"
    longest = max(
        (task.data or config.data).row_length for task in (config.task, *config.tasks.values())
    )
    exact = run(backend="reference", dtype="float32") if longest <= _LONGEST_FOR_REFERENCE else ""
    if isinstance(exact, str):
        exact = run(backend="blockwise", dtype="float32", remat=True)
    if isinstance(exact, str):
        return rival, f"cannot be checked ({exact})"
    tolerance = _TOLERANCES[ours.program.activations]
    errors = _errors(ours, exact)
    # Without a rival, nothing says how far rounding alone takes this model.
    allowed = tolerance + (_TIMES_THE_RIVAL * _errors(rival, exact) if rival else 10 * tolerance)
    if not (errors <= allowed).all():
        worst = np.max(errors, where=~(errors <= allowed), initial=0)
        return rival, f"differs from float32, by {worst:.2g} of a gradient"
    if rival is None:
        return ours, "is right, and no other back end can take this step"
    verdict = (
        f"is right, and takes {ours.seconds / rival.seconds:.2f} of the next best back end's time"
    )
    return ours if is_named or ours.seconds < rival.seconds else rival, verdict


def _announce(kernel: str, asked: str, verdict: str, backend: str) -> None:
    if asked == kernel != backend:
        raise UserError(f"The {kernel} kernel {verdict}. To go without it, set model.backend=auto.")
    takes = "takes" if backend == kernel else "goes without"
    notices.say(f"The {kernel} kernel {verdict}, so the run {takes} it.")


@contextlib.contextmanager
def _noted_in_case_of_an_abort(folder: epath.Path, note: Callable[[], None]) -> Iterator[None]:
    """The note stays only if the process dies without unwinding, as when a compiler aborts it."""
    note()
    with unwinding_on_signals():
        try:
            yield
        finally:
            if hosts.is_first():
                (folder / _CHOICE).unlink(missing_ok=True)


class _Runs:
    """Takes a step with some keys of the model changed, or says why that fails. None compiles twice."""

    def __init__(self, entrants: Entrants) -> None:
        self._entrants, self._batch = entrants, entrants.batch()
        self._found = dict[object, _Result | str]()

    def __call__(self, **keys: Any) -> _Result | str:
        if (name := str(keys)) not in self._found:
            self._found[name] = self._result(self._entrants.program(**keys))
        return self._found[name]

    def _result(self, program: Program) -> _Result | str:
        text, fault = _on_all_hosts(lambda: program.lowered[0].as_text())
        if fault or text in self._found:  # `auto` is often the judge
            return fault or self._found[text]
        fault = _on_all_hosts(lambda: program.check_fits(program.compiled))[1]
        stepped, fault = (None, fault) if fault else _on_all_hosts(lambda: self._stepped(program))
        if fault or stepped is None:
            return self._found.setdefault(text, str(fault))
        seconds = max(hosts.from_every_host(stepped[1]))
        return self._found.setdefault(text, _Result(program, hosts.to_host(stepped[0]), seconds))

    def _stepped(self, program: Program) -> tuple[jax.Array, float]:
        """The first step's gradient shows in the optimizer's moments; without any, in the weights."""
        state, signals = self._entrants.state(), program.signals(1, seconds=0, stop=0)
        has_moments = bool(_float_arrays(state.optimizer))

        def sketches(state: State) -> jax.Array:
            with jax.set_mesh(program.mesh):
                return _sketches(_float_arrays(state.optimizer if has_moments else state.weights))

        before, state = sketches(state), program.stacking.stacked(state)
        state = program.stacking.unstacked(program.compiled(state, self._batch, signals)[0])
        change, state = sketches(state) - before, program.stacking.stacked(state)

        def step() -> None:
            nonlocal state
            state = jax.block_until_ready(program.compiled(state, self._batch, signals)[0])

        return change, _seconds(step)


def _on_all_hosts(action: Callable[[], Any]) -> tuple[Any, str | None]:
    """A compiler may raise anything. Hosts agree after each stage, so that none waits for another."""
    result, fault = None, None
    try:
        result = action()
    except Exception as error:
        fault = (
            first_line(error)
            if isinstance(error, UserError)
            else f"{type(error).__name__}: {first_line(error)}"
        )
    return result, next(filter(None, hosts.from_every_host(fault)), None)


def _float_arrays(tree: Any) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if x.ndim and jnp.issubdtype(x.dtype, jnp.floating)]


@jax.jit
def _sketches(arrays: list[jax.Array]) -> jax.Array:
    """Sums with random signs, which keep distances to about 5% and take no memory (a count sketch)."""

    def sketch(x: jax.Array) -> jax.Array:
        signed = jnp.float32(x) * (dropout(jnp.ones(x.shape), 0.5, jax.random.key(0)) - 1)
        return jnp.pad(signed.ravel(), (0, -x.size % _SKETCH)).reshape(-1, _SKETCH).sum(axis=0)

    return jnp.stack([sketch(x) for x in arrays])


def _errors(found: _Result, exact: _Result) -> np.ndarray:
    sizes = np.linalg.norm(exact.sketches, axis=1)
    # Some gradients, such as that of the keys' bias, are nothing but rounding.
    errors = np.linalg.norm(found.sketches - exact.sketches, axis=1) / np.maximum(
        sizes, 0.01 * sizes.mean()
    )
    return np.nan_to_num(errors, nan=math.inf)


def _seconds(step: Callable[[], None]) -> float:
    times = []
    for _ in range(_TIMINGS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def _case(config: Config, mesh: Mesh) -> dict[str, Any]:
    return {
        "asked": config.model.backend,
        "device": device_of(mesh).kind,
        "sequence": config.mesh.sequence,
    }


def _stored(folder: epath.Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _CHOICE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
