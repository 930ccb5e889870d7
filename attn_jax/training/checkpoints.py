"""Orbax checkpoints: written in the background, and visible only when whole."""

import contextlib
import dataclasses
import json
import shutil
import threading
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from attn_jax.errors import UserError, first_line, is_out_of_memory
from attn_jax.models.weights import Weights, named_weights, with_weights
from attn_jax.storage import is_remote, is_storage_failure
from attn_jax.training.ledger import Ledger
from attn_jax.training.step import State

# TensorStore's words for a fault of the connection or of the account, and not of the files.
_UNREACHABLE = (
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "ABORTED",
)
_PATIENCE = 30  # seconds, for a writer to end
_NO_STATE = {"none": np.zeros((), np.int32)}  # of plain SGD: Orbax saves no empty tree


class Damaged(UserError):
    def __init__(self, folder: epath.Path, step: int, why: str) -> None:
        self.step, self.problem = step, f"The checkpoint {folder / str(step)} is damaged ({why})."
        super().__init__(f"{self.problem} Restore it from a copy.")


class CheckpointWriter:
    """Keeps the latest checkpoint, the best, and those for averaging.

    What a new checkpoint replaces stays until `prune`, since the new one may have diverged.
    """

    def __init__(self, folder: epath.Path, ledger: Ledger) -> None:
        self._folder, self._kept = folder, ledger.kept_steps()
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def prune(self) -> None:
        """Once a step from the latest checkpoint was finite: deletes those that it replaces."""
        with self._explaining_failure():
            self._manager.wait_until_finished()
            for step in sorted(set(self._manager.all_steps()) - self._kept):
                self._manager.delete(step)

    def save(self, state: State, ledger: Ledger) -> None:
        """Returns once the arrays are copied."""
        self.prune()
        with self._explaining_failure():
            self._check_room(state)
            items = ocp.args.Composite(
                weights=ocp.args.StandardSave(state.weights),
                optimizer=ocp.args.StandardSave(named_weights(state.optimizer) or _NO_STATE),
                ledger=ocp.args.JsonSave(dataclasses.asdict(ledger)),
            )
            self._manager.save(ledger.step, args=items, force=True)
            self._kept = ledger.kept_steps()

    def _check_room(self, state: State) -> None:
        """Beforehand, since TensorStore prints a traceback for each array that it cannot write."""
        if jax.process_count() == 1 and not is_remote(self._folder):
            needed = sum(
                array.nbytes for array in jax.tree.leaves((state.weights, state.optimizer))
            )
            if (free := shutil.disk_usage(self._folder).free) < needed:
                raise OSError(
                    f"it needs {needed / 1e6:,.1f} MB, and the disk has {free / 1e6:,.1f}."
                )

    def close(self) -> None:
        with self._explaining_failure():
            self._manager.close()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            if jax.process_count() == 1 and not is_remote(self._folder):
                self._delete_drafts()
            raise UserError(
                f"Could not write a checkpoint in {self._folder}: {first_line(error)}\nAny "
                "earlier one is unharmed. Make room, and run the same command again."
            ) from error

    def _delete_drafts(self) -> None:
        # Orbax reports the first failure while its other writers go on, and would make the folder again.
        for thread in threading.enumerate():
            if type(thread).__module__.startswith("orbax."):
                with contextlib.suppress(Exception):  # it raises what its write did
                    thread.join(_PATIENCE)
        for draft in self._folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(draft, ignore_errors=True)


def saved_steps(folder: epath.Path) -> list[int]:
    return sorted(ocp.utils.checkpoint_steps(folder)) if folder.exists() else []


def read_ledger(folder: epath.Path, step: int) -> Ledger:
    with _explaining_damage(folder, step):
        stored = json.loads((folder / str(step) / "ledger" / "metadata").read_text())
        ledger = Ledger(**stored)
        steps = [
            ledger.best_step or step,
            *ledger.regular_steps,
            ledger.stale,
            ledger.target_tokens,
        ]
        # Steps become paths, so each must be a number.
        if stored["step"] != step or not all(type(each) is int for each in steps):
            raise ValueError("its ledger is not that of this step")
        return dataclasses.replace(ledger, step=step, seconds=float(ledger.seconds))


def read_state(folder: epath.Path, step: int, shapes: State) -> State:
    """Into the shardings of `shapes`, whatever those of the run that saved it were."""
    weights, wanted = (
        _read(folder, step, "weights", shapes.weights),
        named_weights(shapes.optimizer),
    )
    optimizer = _read(folder, step, "optimizer", wanted or _NO_STATE)
    return State(weights, with_weights(shapes.optimizer, optimizer if wanted else {}))


def read_mean_weights(folder: epath.Path, steps: Sequence[int], shapes: Weights) -> Weights:
    """The mean of these checkpoints (section 6.1 of the paper), with one more in memory at a time."""
    total = _read(folder, steps[0], "weights", shapes)
    if len(steps) == 1:
        return total
    add = jax.jit(lambda *trees: jax.tree.map(lambda a, b: a + b, *trees))
    for step in steps[1:]:
        total = add(total, _read(folder, step, "weights", shapes))
    return jax.jit(lambda tree: jax.tree.map(lambda a: a / np.float32(len(steps)), tree))(total)


def _read(folder: epath.Path, step: int, item: str, shapes: Weights) -> Weights:
    with _explaining_damage(folder, step, item), ocp.StandardCheckpointer() as reader:
        path = folder / str(step) / item
        # Checked first, which also keeps the names in the metadata from ever being used as paths.
        with_weights(shapes, ocp.StandardCheckpointHandler().metadata(path).tree)
        return reader.restore(path, shapes)


@contextlib.contextmanager
def _explaining_damage(folder: epath.Path, step: int, item: str = "") -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if item == "optimizer":
            raise UserError(
                f"{folder / str(step)} holds the state of another optimizer. Pass the `optimizer=` that "
                f"the run began with, if any, or start a new run with init={folder.parent}. {error}"
            ) from None
        raise UserError(
            f"{folder / str(step)} is not a checkpoint of this model. {error}"
        ) from None
    except Exception as error:  # Orbax passes on whatever its many layers raise
        if is_out_of_memory(error) or (
            is_storage_failure(error) and not isinstance(error, FileNotFoundError)
        ):
            raise
        if any(word in str(error) for word in _UNREACHABLE):
            raise UserError(
                f"The checkpoint {folder / str(step)} cannot be reached ({first_line(error)}). Try again."
            ) from error
        raise Damaged(folder, step, first_line(error)) from error
