"""The training loop: steps, log lines, validations and checkpoints, until the end or a signal."""

import collections
import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from etils import epath

from attn_jax import notices
from attn_jax.errors import UserError
from attn_jax.models.weights import Weights
from attn_jax.parallel import hosts
from attn_jax.training import recovery
from attn_jax.training.checkpoints import CheckpointWriter
from attn_jax.training.display import Display
from attn_jax.training.feed import Feed
from attn_jax.training.gradients import minimised
from attn_jax.training.interruption import StopRequest
from attn_jax.training.ledger import Ledger
from attn_jax.training.metrics import Line, MetricsLog
from attn_jax.training.profile import Profile
from attn_jax.training.program import Program
from attn_jax.training.step import Report, State

# A step's report is read only once this many later steps are queued, so the device never idles.
_IN_FLIGHT = 2
_CALLBACK_FAILED = 255  # in place of a signal's number
_CURE = "Try a lower optimizer.learning_rate, a longer warm-up, or optimizer.clip_norm=1."

Validate = Callable[[Weights], tuple[Line, float | None]]
"""From weights to metrics, and a score of which higher is better; None without validation data."""


class _Diverged(UserError):
    def __init__(self, what: str, step: int, *, from_step: int | None = None) -> None:
        self.from_step = from_step
        """The step whose weights are to blame, rather than an update."""
        super().__init__(
            f"{what} NaN or infinite at step {step}, so the run has stopped. Its checkpoints are "
            f"all from before. {_CURE}"
        )


@jax.jit
def all_finite(weights: Weights) -> jax.Array:
    return jnp.array([jnp.isfinite(weight).all() for weight in weights.values()]).all()


def _check_finite(report: Report, step: int) -> None:
    numbers = [report.gradient_norm, *(loss.total for loss in minimised(report.losses).values())]
    if not all(map(math.isfinite, numbers)):
        raise _Diverged("The loss or its gradient is", step, from_step=step - 1)


class Loop:
    """Every decision rests on reports, which all hosts share, so all hosts decide alike."""

    def __init__(
        self,
        program: Program,
        feed: Feed,
        validate: Validate,
        folder: epath.Path,
        ledger: Ledger,
        *,
        ideal_seconds: float | None = None,
        estimate: Callable[[jax.stages.Compiled], float | None] = lambda step: None,
        callbacks: Sequence[Callable[[Line], object]] = (),
    ) -> None:
        self.program, self.feed, self.validate = program, feed, validate
        self.folder, self.ledger, self.train = folder, ledger, program.config.train
        self.ideal_seconds = ideal_seconds
        """What a step's arithmetic would take at the chips' peak rate, where that is known."""
        self._estimate, self._durations = estimate, list[float]()
        self.stopped_by = 0
        """The signal that ended the loop early, if one did."""
        self._callbacks, self._failure = callbacks if hosts.is_first() else (), list[Exception]()
        self._out_of_time = self._finished = False
        self._reports = collections.deque[Report]()

    def run(self, state: State) -> None:
        backends, step_function = self.program.lowered[1], self.program.compiled
        self.program.check_fits(step_function)
        notices.say(
            f"Compiled the step. Attention: {', '.join(backends) or self.program.config.model.attention}."
        )
        self._estimated = self._estimate(step_function)
        began = self._saved_step = self.ledger.step
        try:
            self._steps(step_function, state)
        except _Diverged as error:
            if error.from_step == (step := self._saved_step) > 0:
                hosts.on_first_host(
                    lambda: recovery.set_aside_diverged(self.folder, step, is_new=step > began)
                )
            raise
        hosts.on_every_host(self._raise_failure)

    def _steps(self, step_function: jax.stages.Compiled, state: State) -> None:
        with contextlib.ExitStack() as stack:
            request = stack.enter_context(StopRequest())
            self._checkpoints = CheckpointWriter(self.folder / "checkpoints", self.ledger)
            stack.callback(self._checkpoints.close)
            self._log = MetricsLog(self.folder, self.ledger.step) if hosts.is_first() else None
            self._display = stack.enter_context(
                contextlib.closing(Display(self.train, self.ledger))
            )
            batches = stack.enter_context(
                contextlib.closing(self.feed.batches(self.ledger.step + 1))
            )
            profile = stack.enter_context(Profile(self.folder / "tensorboard", self.train.profile))
            self._zero = time.monotonic() - self.ledger.seconds
            self._mark, state = (
                dataclasses.replace(self.ledger),
                self.program.stacking.stacked(state),
            )
            for step, batch in enumerate(batches, self.ledger.step + 1):
                profile.before_step(step, state)
                stop = _CALLBACK_FAILED if self._failure else request.signal
                signals = self.program.signals(step, seconds=self._seconds(), stop=stop)
                state, report = step_function(state, batch, signals)
                if self._finished:  # this step only tries the last checkpoint, and is thrown away
                    _check_finite(jax.device_get(report), step)
                    self._checkpoints.prune()
                    break
                self._reports.append(report)
                if self._is_pause(step):
                    self._pause(step, state := self.program.stacking.unstacked(state))
                    if self.stopped_by:
                        break
                    state = self.program.stacking.stacked(state)

    def _raise_failure(self) -> None:
        for error in self._failure:
            error.add_note(f"A callback raised this. The run is saved at step {self.ledger.step}.")
            raise error

    def _is_pause(self, step: int) -> bool:
        """Whether to validate, save or stop."""
        while len(self._reports) > _IN_FLIGHT:
            self._log_if_due(self._read_report())
        last = step == self.train.steps or self._out_of_time or self.stopped_by
        return bool(last) or any(self._due(step))

    def _due(self, step: int) -> tuple[bool, bool]:
        """A checkpoint, and a validation."""
        every = self.train.validate_every
        return step % self.train.checkpoint_every == 0, every > 0 and step % every == 0

    def _pause(self, step: int, state: State) -> None:
        train, ledger, (regular, validating) = self.train, self.ledger, self._due(step)
        while len(self._reports) > 1:
            self._log_if_due(self._read_report())
        report = self._read_report()
        if not all_finite(state.weights):
            raise _Diverged("The update made the weights", step)
        finished, is_sound = step == train.steps or self._out_of_time, True
        if validating or finished:
            line = self._line(report)
            # After a signal there may be only seconds left, and they go to the checkpoint.
            if train.validate_every and (finished or not self.stopped_by):
                is_sound = (metrics := self._validate(state, line)) is not None
                line |= metrics or {}
            self._write(line)
        else:
            self._log_if_due(report)
        finished |= ledger.out_of_patience(train)
        if finished and not is_sound and ledger.best_score is None:
            raise UserError(f"No validation of this run gave a number, so it has no model. {_CURE}")
        if ledger.out_of_patience(train):
            notices.say(f"Stopping early: no new best since step {ledger.best_step}.")
        if is_sound and (regular or finished):
            ledger.regular_steps = [*ledger.regular_steps, step][-train.average :]
        if regular or finished or self.stopped_by or ledger.best_step == step:
            self._save(state)
        if finished:
            self._finished, self.stopped_by = True, 0

    def _validate(self, state: State, line: Line) -> Line | None:
        """None if the result is NaN."""
        try:
            metrics, score = self.validate(state.base | state.weights)
        except Exception:
            if jax.process_count() == 1:  # other hosts would not know to join in
                self._write(line)
                self._save(state)
            raise
        if score is None:
            return metrics
        self.ledger.note_score(score, loss := metrics.get("val_loss", 0.0))
        if math.isfinite(score + loss):
            return metrics
        notices.say(f"The validation at step {self.ledger.step} is NaN, so it cannot be the best.")
        return None

    def _save(self, state: State) -> None:
        if self._log:
            self._log.flush()
        self._checkpoints.save(state, self.ledger)
        self._saved_step = self.ledger.step

    def _read_report(self) -> Report:
        report = jax.device_get(self._reports.popleft())
        _check_finite(report, self.ledger.step + 1)
        self.ledger.add(report)
        # Never behind the fastest host's clock, so that a finished run stays finished.
        agreed = float(report.signals.time_used) * 60 * (self.train.minutes or 0)
        before, self.ledger.seconds = self.ledger.seconds, max(self._seconds(), agreed)
        self._durations.append(self.ledger.seconds - before)
        self._out_of_time |= bool(report.signals.time_used >= 1)
        self.stopped_by = self.stopped_by or int(report.signals.stop)
        self._display.update()
        return report

    def _log_if_due(self, report: Report) -> None:
        if self.ledger.step % self.train.log_every == 0:
            self._write(self._line(report))

    def _line(self, report: Report) -> Line:
        ledger, before = self.ledger, self._mark
        self._mark, elapsed = (
            dataclasses.replace(ledger),
            max(ledger.seconds - before.seconds, 1e-6),
        )
        line = {
            "step": ledger.step,
            **ledger.take_losses(self.program.objective.factor),
            "target_tokens": ledger.target_tokens,
            "seconds": round(ledger.seconds, 4),
            "tokens_per_second": round((ledger.target_tokens - before.target_tokens) / elapsed),
            **(
                {}
                if report.learning_rate is None
                else {"learning_rate": float(report.learning_rate)}
            ),
            "gradient_norm": float(report.gradient_norm),
        }
        if self.ideal_seconds is not None:
            line["flop_utilisation"] = self.ideal_seconds * (ledger.step - before.step) / elapsed
        durations, self._durations = self._durations, []
        if self._estimated is not None:
            # The median leaves out the steps that waited for a validation or a checkpoint.
            line["seconds_per_step"] = statistics.median(durations)
            line["estimated_seconds_per_step"] = self._estimated
        return line

    def _write(self, line: Line) -> None:
        if self._log:
            self._log.write(line)
        self._display.show(line)
        for callback in () if self._failure else self._callbacks:
            try:
                callback(dict(line))
            except Exception as error:  # raised again once all hosts have saved
                self._failure.append(error)
                break

    def _seconds(self) -> float:
        return time.monotonic() - self._zero
