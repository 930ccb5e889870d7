"""Times a study's variants fairly: compiled first, and each taking turns with the first variant.

The rate in a run's log also shows whatever else its machine was doing at that hour.
"""

import contextlib
import math
import statistics
import time

import jax
from etils import epath

from attn_jax import notices
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.errors import is_out_of_memory
from attn_jax.parallel import hosts, machine, make_mesh
from attn_jax.pretrained import folder as model_folder
from attn_jax.runner import scoring, study_folder, trial
from attn_jax.runner.run import make_program
from attn_jax.tasks.mixture import Mixture

TURNS, TURN_SECONDS = 8, 0.15


def measure(study: epath.Path) -> None:
    """Writes `speeds.json`, unless that has every variant with a finished run already."""
    finished = (next(filter(scoring.is_finished, e.runs), None) for e in study_folder.read(study))
    runs, file = {run.parent.name: run for run in finished if run}, study / study_folder.SPEEDS
    is_kept = runs.keys() <= study_folder.kept(file).get("tokens_per_second", {}).keys()
    if len(runs) < 2 or hosts.from_every_host(is_kept)[0]:
        return
    notices.say("Timing the variants, by turns.")
    try:
        first, *others = runs
        reference = _Stepper(runs[first])
        turns = {name: _by_turns(reference, _Stepper(runs[name])) for name in others}
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        notices.say("Two of them do not fit in memory at once, so the speeds are their logs'.")
        return
    own = [rate for pairs in turns.values() for rate, _ in pairs]
    # Each ratio is of one moment, and all are put on the scale of the first variant's median.
    rates = {first: own} | {
        name: [statistics.median(own) * rate / beside for beside, rate in pairs]
        for name, pairs in turns.items()
    }
    found = {"devices": machine.describe_devices(), "tokens_per_second": rates}
    hosts.on_first_host(lambda: study_folder.keep(file, found))


class _Stepper:
    """A run's training step, on fresh weights and its first batch."""

    def __init__(self, run: epath.Path) -> None:
        config = model_folder.read_config(run)
        with notices.quiet():
            mixture = Mixture(config).prepared(load_tokenizer(run))
        mesh = make_mesh(config.mesh, config.model)
        program = make_program(
            mixture.with_model(backend=trial.backend_of(run, config, mesh)), mesh
        )
        self._step = program.compiled
        self._state = program.stacking.stacked(program.first_states(mixture.random_weights, {})())
        with contextlib.closing(mixture.feed(mesh).batches(1)) as batches:
            self._inputs = next(batches), program.signals(1, seconds=0, stop=0)
        self._timed(1)
        self._steps = math.ceil(TURN_SECONDS / max(hosts.from_every_host(self._timed(1)[1])))

    def rate(self) -> float:
        tokens, seconds = self._timed(self._steps)
        return tokens / seconds

    def _timed(self, steps: int) -> tuple[int, float]:
        """A task that counts no tokens has one a step, which still gives the ratios."""
        start, report = time.perf_counter(), None
        for _ in range(steps):
            before, (self._state, report) = report, self._step(self._state, *self._inputs)
            jax.block_until_ready(before)  # one step is always queued, as in training
        assert report is not None
        jax.block_until_ready(self._state)
        return steps * max(1, int(report.tokens)), time.perf_counter() - start


def _by_turns(one: _Stepper, other: _Stepper) -> list[tuple[float, float]]:
    """Each goes first as often."""
    turns = [(one.rate(), other.rate(), other.rate(), one.rate()) for _ in range(TURNS // 2)]
    return [pair for a, b, c, d in turns for pair in ((a, b), (d, c))]
