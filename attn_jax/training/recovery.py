"""Chooses among a run's checkpoints, and passes over those that are damaged."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Literal, TypeVar

from etils import epath

from attn_jax import notices
from attn_jax.errors import UserError
from attn_jax.models.weights import Weights
from attn_jax.parallel import hosts
from attn_jax.storage import move_folder
from attn_jax.training import checkpoints
from attn_jax.training.checkpoints import Damaged
from attn_jax.training.ledger import Ledger
from attn_jax.training.step import State

Choice = Literal["best", "last"] | int
Result = TypeVar("Result")


def latest_state(run: epath.Path, shapes: State) -> tuple[State, Ledger]:
    """Of the newest checkpoint that is whole. Those after it are moved into `damaged/`."""
    folder = run / "checkpoints"

    def read(saved: list[int]) -> tuple[State, Ledger]:
        ledger = _ledger(folder, saved)
        return checkpoints.read_state(folder, ledger.step, shapes), ledger

    saved = checkpoints.saved_steps(folder)
    state, ledger = _passing_over_damage(saved, read)
    for step in (step for step in saved if step > ledger.step):
        hosts.on_first_host(functools.partial(_set_aside, run, step))
    return state, ledger


def set_aside_diverged(run: epath.Path, step: int, *, is_new: bool) -> None:
    """So that a retry goes on from the checkpoint before. A run's only old one is left in place."""
    if is_new or len(checkpoints.saved_steps(run / "checkpoints")) > 1:
        notices.say(f"No finite step could be taken from the checkpoint of step {step}.")
        _set_aside(run, step)


def final_weights(run: epath.Path, shapes: Weights, average: int) -> tuple[Weights, list[int]]:
    """The mean of up to `average` checkpoints, or else the best one; and their steps."""
    folder = run / "checkpoints"

    def read(saved: list[int]) -> tuple[Weights, list[int]]:
        ledger = _ledger(folder, saved)
        steps = ledger.regular_steps[-average:]
        steps = steps if len(steps) > 1 else [ledger.final_step]
        return checkpoints.read_mean_weights(folder, steps, shapes), steps

    return _passing_over_damage(_saved(run), read)


def chosen_weights(
    run: epath.Path, shapes: Weights, checkpoint: Choice | None, average: int | None
) -> Weights:
    """Exactly those that are asked for. By default, the best that are whole."""
    if checkpoint is None and average is None:
        return final_weights(run, shapes, 1)[0]
    if checkpoint is not None and average is not None:
        raise UserError("Choose one checkpoint or an average, not both.")
    folder, saved = run / "checkpoints", _saved(run)
    if checkpoint in saved:
        steps = [int(checkpoint)]
    elif checkpoint in ("best", "last"):
        ledger = _ledger(folder, saved)
        steps = [(checkpoint == "best" and ledger.best_step) or ledger.step]
    elif average is None:
        raise UserError(
            f"{run} has no checkpoint {checkpoint}. Choose best, last, or one of {saved}."
        )
    elif 1 <= average <= len(kept := _ledger(folder, saved).regular_steps):
        steps = kept[-average:]
    else:
        raise UserError(
            f"Cannot average {average} checkpoints: {run} keeps {len(kept)}. train.average sets "
            "how many a run keeps."
        )
    return checkpoints.read_mean_weights(folder, steps, shapes)


def _saved(run: epath.Path) -> list[int]:
    if not (saved := checkpoints.saved_steps(run / "checkpoints")):
        raise UserError(f"{run} has no checkpoint yet. Let the run go on, or start it again.")
    return saved


def _ledger(folder: epath.Path, saved: list[int]) -> Ledger:
    """The newest, less what it says of checkpoints that are not among `saved`."""
    ledger = checkpoints.read_ledger(folder, saved[-1])
    # Format 1 could take a score of NaN for the best.
    if ledger.best_step not in (None, *saved) or math.isnan(ledger.best_score or 0):
        ledger.forget_best()
    return dataclasses.replace(
        ledger, regular_steps=[s for s in ledger.regular_steps if s in saved]
    )


def _passing_over_damage(saved: list[int], read: Callable[[list[int]], Result]) -> Result:
    first = None
    while True:
        try:
            result, damage = read(saved), None
        except Damaged as error:
            damage, first = (error.step, error.problem), first or error
        if not (found := next(filter(None, hosts.from_every_host(damage)), None)):
            return result
        if not (saved := [step for step in saved if step != found[0]]):
            raise first or UserError(found[1])
        notices.say(f"{found[1]} Going on without it.")


def _set_aside(run: epath.Path, step: int) -> None:
    places = (run / "damaged" / (f"{step}" + f"-{n}" * bool(n)) for n in itertools.count())
    place = next(place for place in places if not place.exists())
    move_folder(run / "checkpoints" / str(step), place)
    notices.say(f"It is kept in {place}.")
