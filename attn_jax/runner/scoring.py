"""A finished run's scores on a split, with its translations. The run folder keeps them."""

import contextlib
import dataclasses
import json
import urllib.parse
from typing import Any, NamedTuple

from etils import epath

from attn_jax import notices
from attn_jax.config import Config, DecodeConfig
from attn_jax.config.schema import named_tasks
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.errors import UserError
from attn_jax.metrics_file import read_metrics
from attn_jax.parallel import hosts
from attn_jax.pipelines import load
from attn_jax.pipelines.own_data import is_surely_own, with_own_data
from attn_jax.pretrained import folder as model_folder
from attn_jax.runner import record
from attn_jax.storage import write_whole
from attn_jax.tasks.base import Metrics, Task, texts_of
from attn_jax.tasks.mixture import Mixture

Digests = list[str | None]


class Scores(NamedTuple):
    metrics: Metrics
    outputs: list[str]
    """Of a run with one task, which writes texts: what significance tests resample."""
    references: list[str]
    data: Digests


def is_finished(run: epath.Path) -> bool:
    return (run / model_folder.WEIGHTS).exists()


def scores_of(run: epath.Path, split: str | None = None) -> Scores:
    """On the run's own data as it is now. Where that is out of reach, as it was when last scored."""
    try:
        mixture = _mixture(run)  # whose task may be a user's, which this process does not know
        tasks = mixture.tasks.values()
        kept = kept_scores(run, split, data=digests(mixture, split))
        if kept and all(type(task).digest is not Task.digest for task in tasks):
            return kept
        if not all(is_surely_own(task.data) for task in tasks):
            _check_is_own(run, mixture)
    except UserError:
        if kept := kept_scores(run, split):
            return kept
        raise
    return score(run, split)


def kept_scores(
    run: epath.Path, split: str | None = None, *, data: Digests | None = None
) -> Scores | None:
    """None unless they are of the run's present model, search and split, and of this `data`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored, subject = json.loads(_file(run, split).read_bytes()), _subject(run, split)
        # Format 1 did not name the splits, nor the keys that have been added since.
        before = {"splits": subject["splits"]} | stored["of"]
        searched = dataclasses.asdict(DecodeConfig()) | before["decode"]
        before["decode"] = {key: searched[key] or None for key in subject["decode"]}
        same = before == subject and (
            data is None
            or all(new in (None, old) for new, old in zip(data, stored["data"], strict=True))
        )
        if is_finished(run) and same:
            return Scores(*(stored[name] for name in Scores._fields))
    return None


def digests(mixture: Mixture, split: str | None = None) -> Digests:
    """Of each task's training split, and of the one that is scored."""
    found: Digests = []
    for task in mixture.tasks.values():
        for name in (task.data.train, split or task.data.validation):
            try:
                found.append(task.digest(name))
            except UserError:  # a split that is held out of another, or is not on this machine
                found.append(None)
    return found


def score(run: epath.Path, split: str | None = None) -> Scores:
    """On the validation split, unless another is named."""
    notices.say(f"Scoring {run}.")
    model, mixture = load(run), _mixture(run)
    found = Scores({}, [], [], digests(mixture, split))
    for task in mixture.tasks.values():
        metrics = mixture.evaluate(task, model.predictor, split)
        found.metrics.update({mixture.label(task, key): metrics[key] for key in metrics})
        found = (
            found if model.config.tasks else Scores(found.metrics, *texts_of(metrics), found.data)
        )
    stored = {"of": _subject(run, split)} | found._asdict()
    text = json.dumps(stored, indent=1, default=float)
    if hosts.is_first():
        with contextlib.suppress(OSError):  # a read-only run is scored anew each time
            write_whole(_file(run, split), text.encode())
    return found


def standing(config: Config, metrics: Metrics) -> float | None:
    """What a run's validations are judged by, of which higher is better. None if it has no scores."""
    if config.tasks:
        losses = [(task.weight, metrics.get(f"{name}/loss")) for name, task in config.tasks.items()]
        return -sum(weight * loss for weight, loss in losses if loss is not None) or None
    with contextlib.suppress(UserError, KeyError):  # the task may be one that this process lacks
        return float(next(iter(Mixture(config).tasks.values())).score(metrics))
    return -metrics["loss"] if "loss" in metrics else None


def _mixture(run: epath.Path) -> Mixture:
    return Mixture(with_own_data(run, model_folder.read_config(run)))


def _check_is_own(run: epath.Path, mixture: Mixture) -> None:
    """A relative path may name other data here. The run's own is known by its training tokens."""
    if mixture.prepared(load_tokenizer(run)).fingerprints != record.read(run)["data"]:
        paths = ", ".join(sorted({str(task.data.path) for task in mixture.tasks.values()}))
        raise UserError(
            f"{paths} in this folder is not the data that it was trained on. Report from the "
            f"folder where that is, or set data.path in {run / model_folder.CONFIG}."
        )


def _file(run: epath.Path, split: str | None) -> epath.Path:
    return run / "scores" / f"{urllib.parse.quote(split or 'validation', safe='')}.json"


def _subject(run: epath.Path, split: str | None) -> Any:
    config = model_folder.read_config(run)
    tasks = [task for _, task in sorted(named_tasks(config).items())]
    subject: dict[str, Any] = {
        "step": max((line["step"] for line in read_metrics(run)), default=0),
        "average": config.train.average,
        "decode": {key: value or None for key, value in dataclasses.asdict(config.decode).items()},
        "splits": [split or (task.data or config.data).validation for task in tasks],
    }
    if metrics := [t.metric for t in named_tasks(config).values() if t.metric != "bleu"]:
        subject["metrics"] = metrics
    return json.loads(json.dumps(subject))
