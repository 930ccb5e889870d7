"""Our kernels must earn their place on the user's device, since no device of ours has run them.

The trial compiles whole training steps, so the run goes on with the one that wins.
"""

import json
import time
from collections.abc import Callable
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
_ENDED, _UNFINISHED = "ended the process when it was last tried", "has yet to finish its trial"
RIVALS = ("auto", "blockwise")
"""The first may not fit where the kernel does, and the last needs the least."""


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
    if candidate(config.model, mesh) is None:
        return asked
    before = _stored_on_first_host(folder)
    if before.get("case") != _case(config, mesh):
        return asked if resumed and not before and asked == "auto" else None  # it began without
    is_decided = resumed and before["verdict"] not in (_ENDED, _UNFINISHED)
    return before["backend"] if is_decided and asked in ("auto", before["backend"]) else None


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
        hosts.on_first_host(lambda: write_whole(folder / _CHOICE, _text(case, backend, verdict)))

    run, before = _Runs(entrants), _stored_on_first_host(folder)
    if before.get("case") == case and before["verdict"] == _ENDED:
        if asked == kernel:
            _announce(kernel, asked, f"{_ENDED} (to try again, delete {folder / _CHOICE})", "auto")
        winner, verdict = run.rival(), _ENDED
    else:
        notices.say(f"Trying the {kernel} kernel on this run's first batch.")
        # This stays if the process dies without unwinding, as when a compiler aborts.
        note("auto", _ENDED)
        try:
            with unwinding_on_signals():
                ours = run(backend=kernel)
        finally:
            if hosts.is_first():
                write_whole(folder / _CHOICE, _text(case, "auto", _UNFINISHED))
        winner, verdict = _decided(ours, run, config, is_named=asked == kernel)
    if winner is None:
        raise UserError(
            f"The {kernel} kernel {verdict}, and the step without it fails too ({run(backend='auto')})."
        )
    backend = winner.program.config.model.backend
    _announce(kernel, asked, verdict, backend)
    note(backend, verdict)
    return winner.program


def _decided(
    ours: _Result | str, run: "_Runs", config: Config, *, is_named: bool
) -> tuple[_Result | None, str]:
    rival = run.rival()
    if isinstance(ours, str):
        return rival, f"fails ({ours})"
    longest = max(
        (task.data or config.data).row_length for task in (config.task, *config.tasks.values())
    )
    judge = run(backend="reference", dtype="float32") if longest <= _LONGEST_FOR_REFERENCE else ""
    if isinstance(judge, str):
        judge = run(backend="blockwise", dtype="float32", remat=True)
    if isinstance(judge, str):  # float32 may not fit
        judge = run(backend="blockwise", remat=True)
    if isinstance(judge, str):
        return rival, f"cannot be checked ({judge})"
    if not judge.sketches.any():
        return rival, "cannot be checked (the first step changes nothing)"
    tolerance, precision = _TOLERANCES[ours.program.activations], judge.program.activations
    errors = _errors(ours, judge)
    allowed = tolerance + (_TIMES_THE_RIVAL * _errors(rival, judge) if rival else 0)
    if not rival or precision != "float32":  # nothing says how far rounding alone takes this model
        allowed += 10 * tolerance
    if (errors > allowed).any():
        worst = errors[errors > allowed].max()
        return rival, f"differs from {precision}, by {worst:.2g} of a gradient"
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


class _Runs:
    """Takes a step with some keys of the model changed, or says why that fails. None compiles twice."""

    def __init__(self, entrants: Entrants) -> None:
        self._entrants, self._batch = entrants, entrants.batch()
        self._found = dict[object, _Result | str]()

    def __call__(self, **keys: Any) -> _Result | str:
        if (name := str(keys)) not in self._found:
            self._found[name] = self._result(self._entrants.program(**keys))
        return self._found[name]

    def rival(self) -> _Result | None:
        return next((r for name in RIVALS if isinstance(r := self(backend=name), _Result)), None)

    def _result(self, program: Program) -> _Result | str:
        text, fault = _on_all_hosts(lambda: program.lowered[0].as_text())
        if fault or text in self._found:  # `auto` is often the judge
            return fault or self._found[text]
        fault = _on_all_hosts(lambda: program.check_fits(program.compiled))[1]
        stepped, fault = (None, fault) if fault else _on_all_hosts(lambda: self._stepped(program))
        if fault or stepped is None:
            return self._found.setdefault(text, str(fault))
        sketches, seconds = hosts.to_host(stepped[0]), max(hosts.from_every_host(stepped[1]))
        if not np.isfinite(sketches).all():
            return self._found.setdefault(text, "its gradients are not finite")
        return self._found.setdefault(text, _Result(program, sketches, seconds))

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
    distances = np.linalg.norm(found.sketches - exact.sketches, axis=1)
    return distances / np.maximum(sizes, 0.01 * sizes.mean())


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
        "dtype": config.model.dtype,
        "remat": config.model.remat,
        "microbatches": config.train.microbatches,
    }


def _text(case: dict[str, Any], backend: str, verdict: str) -> bytes:
    return json.dumps({"case": case, "backend": backend, "verdict": verdict}, indent=2).encode()


def _stored_on_first_host(folder: epath.Path) -> dict[str, Any]:
    return hosts.from_every_host(hosts.on_first_host(lambda: _stored(folder)))[0]


def _stored(folder: epath.Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _CHOICE).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
