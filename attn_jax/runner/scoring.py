"""A finished run's scores on a split, with its translations. The run folder keeps them."""

import contextlib
import dataclasses
import json
import urllib.parse
from typing import Any, NamedTuple

from etils import epath

from attn_jax import notices
from attn_jax.config.schema import named_tasks
from attn_jax.errors import UserError
from attn_jax.metrics_file import read_metrics
from attn_jax.parallel import hosts
from attn_jax.pipelines import load
from attn_jax.pretrained import folder as model_folder
from attn_jax.storage import write_whole
from attn_jax.tasks.base import Metrics, prepare_for_evaluating
from attn_jax.tasks.mixture import Mixture

Digests = list[str | None]


class Scores(NamedTuple):
    metrics: Metrics
    outputs: list[str]
    """Of a run with one task, which writes texts: what significance tests resample."""
    references: list[str]


def is_finished(run: epath.Path) -> bool:
    return (run / model_folder.WEIGHTS).exists()


def kept_scores(
    run: epath.Path, split: str | None = None, *, data: Digests | None = None
) -> Scores | None:
    """None unless they are of the model and the search that the run has now, and of this `data`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(_file(run, split).read_bytes())
        if is_finished(run) and stored["of"] == _subject(run) and data in (None, stored["data"]):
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
    model, found = load(run), Scores({}, [], [])
    mixture = Mixture(model.config)
    for task in mixture.tasks.values():
        prepare_for_evaluating(task, model.tokenizer)
        metrics, *texts = task.evaluate_with_texts(model.predictor, split or task.data.validation)
        found.metrics.update({mixture.label(task, key): metrics[key] for key in metrics})
        found = found if model.config.tasks else Scores(found.metrics, *texts)
    stored = {"of": _subject(run), "data": digests(mixture, split)} | found._asdict()
    text = json.dumps(stored, indent=1, default=float)
    if hosts.is_first():
        with contextlib.suppress(OSError):  # a read-only run is scored anew each time
            write_whole(_file(run, split), text.encode())
    return found


def _file(run: epath.Path, split: str | None) -> epath.Path:
    return run / "scores" / f"{urllib.parse.quote(split or 'validation', safe='')}.json"


def _subject(run: epath.Path) -> Any:
    config = model_folder.read_config(run)
    step = max((line["step"] for line in read_metrics(run)), default=0)
    subject: dict[str, Any] = {
        "step": step,
        "average": config.train.average,
        "decode": dataclasses.asdict(config.decode),
    }
    if not config.decode.end_tokens:  # scores that were stored before that key still stand
        del subject["decode"]["end_tokens"]
    if metrics := [t.metric for t in named_tasks(config).values() if t.metric != "bleu"]:
        subject["metrics"] = metrics
    return json.loads(json.dumps(subject))
