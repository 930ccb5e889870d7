"""The runs of a study: whether each may start or is done already, and one attempt at it."""

import contextlib
import dataclasses
import functools
import math
import operator
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from etils import epath

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.config.schema import LENGTHS, replace_keys, with_origin
from attn_jax.config.study import Variant, refuse
from attn_jax.data.files.splits import MissingSplit
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.errors import OUT_OF_MEMORY, UserError, is_out_of_memory
from attn_jax.models import count_parameters, named_weights
from attn_jax.parallel import hosts, make_mesh
from attn_jax.pipelines import own_code
from attn_jax.pipelines.loading import load_init
from attn_jax.pretrained import folder as model_folder
from attn_jax.runner import auditing, record, scoring, study_folder, unread, warm_start
from attn_jax.runner.lock import FolderInUse
from attn_jax.runner.opening import check_has_length
from attn_jax.runner.run import train
from attn_jax.storage import write_whole
from attn_jax.tasks.mixture import Mixture
from attn_jax.training import checkpoints
from attn_jax.training.optimizer import trainable_names


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """One variant with one seed."""

    variant: str
    seed: int
    folder: epath.Path
    config: Config = dataclasses.field(repr=False)
    parameters: int
    """If the vocabulary reaches `tokenizer.size`."""
    state: Literal["waiting", "finished", "failed"] = "waiting"
    error: str | None = None


def checked_trials(
    variants: Sequence[Variant], folder: epath.Path, *, with_data: bool
) -> list[Trial]:
    trials, problems, digests = list[Trial](), list[str](), dict[object, scoring.Digests]()
    once_set = study_folder.chosen_keys(folder)
    checksum = functools.cache(lambda init: warm_start.checksum_of(load_init(init)))
    for variant in variants:
        try:
            check_has_length(variant.config)
            mixture = Mixture(warm_start.without_data(variant.config))
            mixture.check()
            unread.check_keys(mixture.config)
            trainable_names(named_weights(mixture.skeleton), variant.config.train.freeze)
            sources = tuple((task.settings, task.data) for task in mixture.tasks.values())
            auditing.check_parts(mixture)
            if with_data:
                make_mesh(mixture.config.mesh, mixture.config.model)
                if sources not in digests:
                    digests[sources] = _checked_data(mixture)
            for seed in variant.seeds:
                run = study_folder.run_folder(folder, variant.folder, seed)
                config = _with_seed(
                    variant.config, seed, once_set.get(variant.folder, ()) if run.exists() else ()
                )
                is_done = _is_done(config, run, digests.get(sources), checksum)
                trial = Trial(
                    variant=variant.name,
                    seed=seed,
                    folder=run,
                    config=config,
                    parameters=count_parameters(mixture.skeleton),
                    state="finished" if is_done else "waiting",
                )
                trials.append(trial)
        except UserError as error:
            problems.append(f"{variant.name}: {error}")
    refuse(problems)
    return trials


def _checked_data(mixture: Mixture) -> scoring.Digests:
    for task in mixture.tasks.values():
        next(iter(task.texts()), None)
        for split in filter(None, (task.data.validation, task.data.test)):
            try:
                task.check_split(split)
            except MissingSplit as error:
                raise UserError(f"Its runs could not be scored. {error}") from None
    return scoring.digests(mixture)


def _with_seed(config: Config, seed: int, once_set: Collection[str]) -> Config:
    """Taking a key out of a variant edits it too, so a run does not keep that key's stored value."""
    chosen = config.chosen_keys().union(once_set, ["train.seed"])
    return with_origin(
        replace_keys(config, "train", seed=seed), config.origin._replace(chosen=chosen)
    )


def _is_done(
    config: Config, run: epath.Path, data: scoring.Digests | None, checksum: Callable[[str], str]
) -> bool:
    """Raises where going on would give another result than starting with this config."""
    if not (scoring.is_finished(run) or checkpoints.saved_steps(run / "checkpoints")):
        return False
    stored = model_folder.read_config(run)
    record.check_preset(run, config)
    mixture = Mixture(record.resumed(config, stored))
    now = mixture.config
    before, after = (
        [length or math.inf for length in (getattr(c.train, name) for name in LENGTHS)]
        for c in (stored, now)
    )
    extends = now.optimizer.schedule in ("paper", "constant") and all(
        map(operator.le, before, after)
    )
    changes = record.changes(stored, now, run)
    edits = [how for key, how in changes.items() if not _leaves_the_weights(key, extends)]
    if (
        data is not None
        and (began := record.read(run).get("init"))
        and began != checksum(str(now.init))
    ):
        edits.append(f"the weights of init={now.init} have changed")
    if edits:
        raise UserError(
            f"{run} was trained otherwise: {'; '.join(edits)}. Rename the variant, delete that "
            "folder, or choose another --out."
        )
    kept = scoring.kept_scores(run, data=data)
    if data is not None and (own_code.own_classes(mixture) or not (kept and any(data))):
        mixture = mixture.prepared(load_tokenizer(run))
        record.check_data(run, mixture.fingerprints)
    own_code.check(run, mixture)
    return not changes and bool(kept)


def _leaves_the_weights(key: str, extends: bool) -> bool:
    """Of the keys that a run may resume with, those that leave its final model what it would be."""
    section, _, name = key.rpartition(".")
    if section == "train":
        lengths = LENGTHS * extends
        return name in ("microbatches", "log_every", "profile", *lengths)
    if section == "model":
        return name != "dtype"
    return section != "optimizer" and key != "tokenizer.vectors"


def attempt(trial: Trial, *, quietly: bool) -> tuple[Trial, int]:
    """The trial afterwards, and the signal that stopped it."""
    note_failure(trial.folder, study_folder.CUT_OFF)
    try:
        with notices.quiet(quietly):
            if not (stopped_by := train(trial.config, trial.folder).stopped_by):
                scoring.score(trial.folder)
                trial = dataclasses.replace(trial, state="finished")
    except FolderInUse:
        notices.say("Another process is training it.")
        return trial, 0
    except Exception as error:  # whatever it is, the other runs may be free of it
        message = OUT_OF_MEMORY if is_out_of_memory(error) else str(error)
        note_failure(
            trial.folder, message if isinstance(error, UserError) else traceback.format_exc()
        )
        notices.say(f"{trial.variant}, seed {trial.seed}, failed: {message}")
        return dataclasses.replace(trial, state="failed", error=message), 0
    note_failure(trial.folder, None)
    return trial, stopped_by


def note_failure(run: epath.Path, text: str | None) -> None:
    """None takes the note away."""
    if hosts.is_first():
        with contextlib.suppress(OSError):  # a full disk is for the run itself to report
            if text is None:
                study_folder.failure_note(run).unlink(missing_ok=True)
            else:
                write_whole(study_folder.failure_note(run), f"{text}\n".encode())
