"""Runs a study: checks every variant, tunes it, and trains and scores whatever is not done yet."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from attn_jax.config.study import TUNING_SEED, Variant, load_study, points_of
from attn_jax.errors import UserError
from attn_jax.inference import predictor
from attn_jax.parallel import connect, hosts
from attn_jax.runner import scoring, speeds, study_folder, tuning
from attn_jax.runner.progress import Progress
from attn_jax.runner.study_runs import Trial, attempt, checked_trials
from attn_jax.storage import PathLike, as_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """A study's folder, as `sweep` left it. `report` takes it."""

    folder: epath.Path
    trials: list[Trial]
    """Those of this shard. A dry run lists those of `[tune]` too."""
    stopped_by: int = 0
    """The number of the signal that interrupted it, or 0."""

    def __fspath__(self) -> str:
        return os.fspath(self.folder)


class Work(NamedTuple):
    """A study that has been checked, and one process's share of it."""

    variants: Sequence[Variant]
    folder: epath.Path
    trials: list[Trial]
    """Those that can start now: with `[tune]`, the searches'."""
    to_tune: Sequence[Variant] = ()

    @property
    def runs_left(self) -> int:
        """Unless a search widens."""
        later = [
            study_folder.run_folder(self.folder, variant.folder, seed)
            for variant in self.to_tune
            for seed in variant.seeds
        ]
        waiting = sum(trial.state != "finished" for trial in self.trials)
        return waiting + sum(not scoring.is_finished(run) for run in later)


class _Stopped(Exception):
    def __init__(self, signal: int, trials: list[Trial]) -> None:
        self.signal, self.trials = signal, trials


def sweep(
    study: PathLike,
    out: PathLike,
    *overrides: str,
    shard: tuple[int, int] = (0, 1),
    dry_run: bool = False,
) -> Sweep:
    """Trains every run of a study file in the folder `out`, or goes on with those that are there.

    Args:
        overrides: `section.key=value`, for all variants.
        shard: (I, N) takes every Nth run from the Ith on, or with `[tune]` every Nth variant. Count
            from 0 or from 1: N stands for 0.
        dry_run: Only check and list the runs. No data is read, and nothing is written.
    """
    index, count = shard
    if not 0 <= index <= count or count < 1:
        raise UserError(f"The shard {index}/{count} does not exist. Take one from 1/N to N/N.")
    connect()
    variants, folder = load_study(study, *overrides), as_path(out)
    work = check_study(variants, folder, slice(index % count, None, count), with_data=not dry_run)
    if dry_run:
        chosen = [variant.at(tuning.kept_values(variant, folder)) for variant in work.to_tune]
        later = checked_trials(chosen, folder, with_data=False)
        return Sweep(folder=folder, trials=work.trials + later)
    return run_study(work, Progress(work.runs_left), is_whole=count == 1)


def check_study(
    variants: Sequence[Variant],
    folder: epath.Path,
    share: slice = slice(None),
    *,
    with_data: bool = True,
) -> Work:
    """Checks all variants, whatever the share."""
    study_folder.check_is_ours(folder)
    if not variants[0].tune:
        return Work(variants, folder, checked_trials(variants, folder, with_data=with_data)[share])
    searches = [variant.trying(point) for variant in variants for point in points_of(variant.tune)]
    own = {folder / variant.folder for variant in variants[share]}
    trials = checked_trials(searches, folder, with_data=with_data)
    return Work(
        variants, folder, [t for t in trials if t.folder.parents[2] in own], variants[share]
    )


def run_study(work: Work, progress: Progress, *, is_whole: bool = True) -> Sweep:
    """Speeds are measured only by a process that has the whole study."""
    folder = work.folder
    hosts.on_first_host(lambda: study_folder.write(folder, work.variants))
    run = functools.partial(_run, folder=folder, progress=progress)
    try:
        trials = run(work.trials)
        if work.to_tune:
            found = [tuning.tuned(each, folder, trials, run, progress) for each in work.to_tune]
            ready = [each for each in found if isinstance(each, Variant)]
            lost = [trial for each in found if isinstance(each, list) for trial in each]
            trials = run(checked_trials(ready, folder, with_data=True)) + lost
    except _Stopped as stop:
        return Sweep(folder=folder, trials=stop.trials, stopped_by=stop.signal)
    if is_whole:
        speeds.measure(folder)
    return Sweep(folder=folder, trials=trials)


def _run(trials: list[Trial], *, folder: epath.Path, progress: Progress) -> list[Trial]:
    # A run that failed may take the whole process with it, so it waits until the others are done.
    waiting = [place for place, trial in enumerate(trials) if trial.state != "finished"]
    waiting.sort(key=lambda place: study_folder.failure_note(trials[place].folder).exists())
    trials, previous = list(trials), None
    for place in waiting:
        if previous not in (None, (trial := trials[place]).variant):
            predictor.compiled.cache_clear()  # seeds share programs; other variants' only take memory
        with progress.run(trial.variant + f", seed {trial.seed}" * (trial.seed != TUNING_SEED)):
            trials[place], stopped_by = attempt(trial, quietly=progress.is_brief)
        if trials[place].state == "finished":  # it may be of other code than was timed
            hosts.on_first_host(lambda: (folder / study_folder.SPEEDS).unlink(missing_ok=True))
        if stopped_by:
            raise _Stopped(stopped_by, trials)
        previous = trial.variant
    return trials
