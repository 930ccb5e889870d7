"""A run from its config to its final model: the same call starts it and resumes it."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax
from etils import epath
from jax.sharding import Mesh

from attn_jax import notices
from attn_jax.config import Config, DataConfig, TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.files import memory
from attn_jax.errors import UserError
from attn_jax.metrics_file import Line, read_metrics
from attn_jax.models import count_parameters, named_weights, scanning
from attn_jax.models.weights import Weights, weight_axes
from attn_jax.ops.device import device_of
from attn_jax.parallel import connect, hosts, launchers, machine
from attn_jax.parallel.mesh import count_islands
from attn_jax.pipelines.loading import load_init, precision_on
from attn_jax.planning.chips import CHIPS
from attn_jax.planning.estimating import estimate
from attn_jax.planning.flops import model_flops
from attn_jax.pretrained import folder as model_folder
from attn_jax.runner import budget, opening, record, trial, unread
from attn_jax.runner.lock import check_is_shared, locked
from attn_jax.storage import PathLike, as_path, check_is_new_or_ours, write_whole
from attn_jax.tasks.base import Metrics
from attn_jax.tasks.mixture import Mixture
from attn_jax.training import checkpoints, recovery
from attn_jax.training.ledger import Ledger
from attn_jax.training.loop import Loop, all_finite
from attn_jax.training.optimizer import Optimizer, make_optimizer
from attn_jax.training.program import Program
from attn_jax.training.step import State

_TEST = "test.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """A run folder, as `train` left it. `aj.load` takes it."""

    folder: epath.Path
    step: int
    stopped_by: int = 0
    """The number of the signal that interrupted it, or 0 if it is finished."""
    test: Metrics = dataclasses.field(default_factory=dict)
    """The final model's scores on `data.test`."""
    examples: list[str] = dataclasses.field(default_factory=list, repr=False)
    """A few of its outputs there."""

    @property
    def metrics(self) -> list[Line]:
        """The lines of `metrics.jsonl`."""
        return read_metrics(self.folder)

    def __fspath__(self) -> str:
        return os.fspath(self.folder)


def train(
    config: Config,
    out: PathLike,
    *,
    data: Mapping[str, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callable[[Line], object]] = (),
) -> Run:
    """Trains in the folder `out`, or goes on with the run that is there.

    On SIGTERM, Ctrl-C, a hang-up or a closed pipe on its log, it saves and returns.

    Args:
        data: Rows under "train", and optionally "validation" and "test", in place of the config's
            files: any sequence of tuples, strings or dictionaries, a pandas frame, or a Hugging Face
            dataset. With several tasks, such a dictionary under each task's name.
        optimizer: In place of all of `config.optimizer`, its schedule and clipping too. It gets
            the weights as a flat dictionary by name. Give it again to resume.
        callbacks: Each is called on the first host with each line of `metrics.jsonl`. If one raises,
            the run saves, and raises that.

    Returns:
        The run, which `aj.load` takes.
    """
    opening.check_has_length(config)
    if not (optimizer is None or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise UserError("optimizer must be an Optax transformation, such as optax.lion(1e-4).")
    if callable(callbacks) or not all(map(callable, callbacks := tuple(callbacks))):
        raise UserError("callbacks must be a list of functions, such as [print].")
    config = config if data is None else _with_rows(config, data)
    connect()
    folder = as_path(out)
    with contextlib.ExitStack() as stack:
        hosts.on_first_host(lambda: check_is_new_or_ours(folder, model_folder.RECORD, "a run"))
        hosts.on_first_host(lambda: stack.enter_context(locked(folder)))
        hosts.on_every_host(lambda: check_is_shared(folder))
        return _train(config, folder, optimizer, callbacks)


def _with_rows(config: Config, data: Mapping[str, Any]) -> Config:
    def stored(splits: Any, task: TaskConfig, name: str) -> DataConfig:
        return memory.stored(splits, task.data or config.data, name=name)

    if not config.tasks:
        return dataclasses.replace(config, data=stored(data, config.task, "data"))
    if not isinstance(data, Mapping) or data.keys() - config.tasks.keys():
        raise UserError(
            f"With several tasks, data has splits under their names: {', '.join(config.tasks)}."
        )
    given = {
        name: dataclasses.replace(
            config.tasks[name], data=stored(splits, config.tasks[name], f"data[{name!r}]")
        )
        for name, splits in data.items()
    }
    return dataclasses.replace(config, tasks={**config.tasks, **given})


def make_program(
    mixture: Mixture, mesh: Mesh, own: optax.GradientTransformation | None = None
) -> Program:
    config, axes = (
        dataclasses.replace(mixture.config, train=budget.in_steps(mixture)),
        weight_axes(mixture.skeleton),
    )
    optimizer = (
        make_optimizer(config.optimizer, axes) if own is None else Optimizer(own, scheduled=False)
    )
    # Only Adam treats a stack as it treats its weights one by one, and only if none is frozen.
    stacks = own is None and config.optimizer.kind == "adam" and not config.train.freeze
    scanned = scanning.scanned_lists(mixture.skeleton, device_of(mesh)) if stacks else ()
    shapes, batch = named_weights(mixture.skeleton), mixture.feed(mesh).shapes()
    return Program(
        config,
        mesh,
        mixture.objective(),
        optimizer,
        shapes,
        axes,
        batch,
        mixture.base_names,
        scanned,
    )


def _train(config: Config, folder: epath.Path, optimizer: Any, callbacks: Sequence[Any]) -> Run:
    saved = checkpoints.saved_steps(folder / "checkpoints")
    if not saved and (folder / model_folder.WEIGHTS).exists():
        raise UserError(
            f"{folder} has a final model but no checkpoint to go on from. Choose another --out, "
            f"with init={folder} to start from that model."
        )
    asked = record.resumed(config, model_folder.read_config(folder)) if saved else config
    unread.check_optimizer_keys(asked, is_replaced=optimizer is not None)
    parent = load_init(config.init) if config.init and not saved else None
    mixture, tokenizer, mesh = (
        opening.resume(config, folder) if saved else opening.begin(config, folder, parent)
    )
    given = opening.given_weights(mixture, tokenizer, folder, parent, resumed=bool(saved))
    del parent
    train = (program := make_program(mixture, mesh, optimizer)).config.train
    program.check_fits()
    state, ledger = (
        recovery.latest_state(folder, program.state_shapes) if saved else (None, Ledger())
    )
    stored = model_folder.read_config(folder)
    if ledger.share_done(train) >= 1:
        del state
        limit = "train.patience" if ledger.out_of_patience(train) else "its length"
        notices.say(f"This run finished at step {ledger.step}. To go on, raise {limit}.")
        final = record.as_finished(mixture.config, stored, len(ledger.regular_steps))
        if late := record.differences(mixture.config, final):
            notices.say(f"It was not trained with {' '.join(late)}, and its config stays.")
        opening.record_changes(folder, stored, final)
        return _finish(Mixture(final, like=mixture), tokenizer, program, folder, ledger, given)

    shape = " × ".join(f"{size} {axis}" for axis, size in mesh.shape.items())
    trained = f", {count_parameters(program.state_shapes.weights):,} of them trained," * bool(
        mixture.base_names
    )
    notices.say(
        f"{count_parameters(mixture.skeleton):,} parameters{trained} on {machine.describe_devices()} "
        f"({shape}), computing in {precision_on(mesh, mixture.config.model)}."
    )
    if idle := machine.unused_devices(launchers.processes_here()):
        notices.say(idle)
    first_state = program.first_states(mixture.random_weights, given)
    if backend := trial.settled(mixture.config, mesh, folder, resumed=bool(saved)):
        if backend != mixture.config.model.backend:
            program = make_program(mixture.with_model(backend=backend), mesh, optimizer)
    else:
        del state  # the trial needs its room
        program = _on_trial(mixture, mesh, optimizer, first_state, folder)
        state = recovery.latest_state(folder, program.state_shapes)[0] if saved else None
    if state is not None:
        notices.say(f"Resuming from step {ledger.step}.")
        if kept := record.differences(mixture.config, config):
            notices.say(f"This run keeps its {' '.join(kept)}.")
        state = state._replace(base=program.placed_base(given))
    else:
        state = first_state()
    del first_state
    given = {name: given[name] for name in mixture.base_names}  # the final model needs these again

    def validate(weights: dict) -> tuple[Line, float | None]:
        return mixture.validate(mixture.predictor(program.gathered(weights), tokenizer, mesh))

    def validate_checkpoint(step: int) -> tuple[Line, float | None]:
        shapes = program.state_shapes.weights
        return validate(state.base | recovery.chosen_weights(folder, shapes, step, None))

    _make_best_comparable(ledger, mixture, validate_checkpoint)
    if saved:
        opening.record_changes(folder, stored, mixture.config)
        hosts.on_first_host(lambda: (folder / model_folder.WEIGHTS).unlink(missing_ok=True))
        hosts.on_first_host(lambda: (folder / _TEST).unlink(missing_ok=True))

    chip = CHIPS.get(device_of(mesh).kind)
    ideal = model_flops(mixture, mesh) / (mesh.size * chip.flops) if chip else None
    feed, islands = mixture.feed(mesh), count_islands(list(mesh.devices.flat))
    if chip and (empty := feed.note_on_empty_rows()):
        notices.say(empty)
    loop = Loop(
        program,
        feed,
        validate,
        folder,
        ledger,
        ideal_seconds=ideal,
        estimate=lambda step: (found := estimate(program, step, islands)) and found.seconds,
        callbacks=callbacks,
    )
    loop.run(state)
    if loop.stopped_by:
        notices.say(
            f"Stopped and saved at step {ledger.step}. The same command goes on from there."
        )
        return Run(folder=folder, step=ledger.step, stopped_by=loop.stopped_by)
    return _finish(mixture, tokenizer, program, folder, ledger, given)


def _on_trial(
    mixture: Mixture, mesh: Mesh, optimizer: Any, state: Callable[[], State], folder: epath.Path
) -> Program:
    def program(**keys: Any) -> Program:
        return make_program(mixture.with_model(**keys), mesh, optimizer)

    def batch() -> Any:
        with contextlib.closing(mixture.feed(mesh).batches(1)) as batches:
            return next(batches)

    return trial.hold(mixture.config, mesh, folder, trial.Entrants(program, state, batch))


def _make_best_comparable(
    ledger: Ledger, mixture: Mixture, validate: Callable[[int], tuple[Line, float | None]]
) -> None:
    """Scores the best checkpoint again if the validation data, or how it is scored, has changed."""
    now = hosts.from_every_host(mixture.validation_digest())[0]
    is_current = ledger.validated_on == now and ledger.best_loss is not None
    ledger.validated_on = now
    if not ledger.best_step or (is_current and mixture.validated):
        return
    ledger.best_score = ledger.best_loss = None
    if not mixture.validated:
        return
    notices.say(f"Scoring the best checkpoint, of step {ledger.best_step}, again.")
    try:
        metrics, score = validate(ledger.best_step)
    except checkpoints.Damaged as error:
        notices.say(f"{error.problem} Going on without it.")
        return
    if score is not None and math.isfinite(score + (loss := metrics.get("val_loss", 0.0))):
        ledger.best_score, ledger.best_loss = score, loss


def _finish(
    mixture: Mixture,
    tokenizer: Tokenizer,
    program: Program,
    folder: epath.Path,
    ledger: Ledger,
    base: Weights,
) -> Run:
    """Writes the final model, of a run with adapters only what it trained, and scores it on `data.test`."""
    shapes, average = program.state_shapes.weights, mixture.config.train.average
    weights, steps = recovery.final_weights(folder, shapes, average)
    if not all_finite(weights):  # as format 1 could save them
        raise UserError(
            f"The weights of step {steps[-1]} in {folder} are NaN or infinite. Train in another "
            "--out, with a lower optimizer.learning_rate."
        )
    tensors = hosts.to_host(weights)
    hosts.on_first_host(lambda: model_folder.write_tensors(folder / model_folder.WEIGHTS, tensors))
    origin = f"the mean of {len(steps)} checkpoints" if steps[1:] else f"step {steps[0]}"
    notices.say(f"The model in {folder} is that of {origin}.")

    weights = program.gathered(weights) | program.placed_base(base)
    predictor, test, examples = mixture.predictor(weights, tokenizer, program.mesh), Metrics(), []
    for task in mixture.tasks.values():
        if task.data.test is not None:
            scores = mixture.evaluate(task, predictor, task.data.test)
            test |= {mixture.label(task, name): value for name, value in scores.items()}
            examples += mixture.examples(task, predictor, task.data.test)
    if test:
        text = json.dumps(test, indent=2, default=float)
        hosts.on_first_host(lambda: write_whole(folder / _TEST, text.encode()))
    return Run(folder=folder, step=ledger.step, test=test, examples=examples)
