"""Gathers runs into a table: means and spreads over seeds, and a test against the baseline."""

import contextlib
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.config.schema import named_tasks, replace_keys
from attn_jax.errors import UserError, suggestion
from attn_jax.metrics_file import Line, read_metrics
from attn_jax.models import Decoder, count_parameters
from attn_jax.pipelines import own_code
from attn_jax.planning.flops import flops_per_token
from attn_jax.planning.state import decoding_state_bytes
from attn_jax.pretrained import folder as model_folder
from attn_jax.runner import record, scoring, study_folder
from attn_jax.runner.study_folder import Entry
from attn_jax.storage import PathLike, as_path
from attn_jax.tasks.metrics import bleu
from attn_jax.tasks.mixture import Mixture
from attn_jax.viz.report import Report, Row, Sample


class _Scored(NamedTuple):
    seed: int
    scores: scoring.Scores
    samples: list[Sample]


def report(
    *folders: PathLike,
    baseline: str | None = None,
    split: str | None = None,
    tokenize: str | None = None,
) -> Report:
    """A table of studies and runs. Runs that differ only in their seed share a row.

    Args:
        baseline: The name of the row that the others are tested against; by default the first.
        split: To score on; by default each run's validation split.
        tokenize: sacreBLEU's tokenizer, such as "none" for text that is tokenised already.
    """
    entries = _entries([as_path(folder) for folder in folders])
    names = [entry.name for entry in entries]
    first = 0 if baseline is None else _place(baseline, names)
    problems: list[str] = []
    scored = [list(_scored(entry, split, tokenize, problems)) for entry in entries]
    if problems and split is not None and not any(scored):
        raise UserError(problems[0])
    if tokenize and any(scored) and not any(run.scores.outputs for runs in scored for run in runs):
        raise UserError("--tokenize chooses the tokenizer of BLEU, and no run is scored by that.")
    for problem in problems:
        notices.say(problem)
    length = _row_length([entries[first], *entries])
    rows = [
        _row(
            entry, runs, None if place == first else _p_value(scored[first], runs, tokenize), length
        )
        for place, (entry, runs) in enumerate(zip(entries, scored, strict=True))
    ]
    signatures = {
        value
        for runs in scored
        for run in runs
        for name, value in run.scores.metrics.items()
        if name.rpartition("/")[2] == "signature"
    }
    return Report(
        rows=rows, baseline=names[first], signatures=sorted(filter(None, signatures)), length=length
    )


def _place(baseline: str, names: list[str]) -> int:
    """A row that is named by the end of its path also goes by the whole path."""
    if baseline in names:
        return names.index(baseline)
    if endings := [name for name in names if "/" in name and baseline.endswith(f"/{name}")]:
        return names.index(max(endings, key=len))
    raise UserError(f"No row is named {baseline}. {suggestion(baseline, names)}")


def _entries(folders: Sequence[epath.Path]) -> list[Entry]:
    if not folders:
        raise UserError("Name a study's folder, or some run folders.")
    groups: list[tuple[Config | None, Entry]] = []
    folders = list(dict.fromkeys(folders))
    for folder in folders:
        if (folder / study_folder.MANIFEST).exists():
            prefix = f"{_ending(folder, folders)}: " * (len(folders) > 1)
            groups += [(None, e._replace(name=prefix + e.name)) for e in study_folder.read(folder)]
        elif model_folder.is_run(folder):
            config = model_folder.read_config(folder)
            alike = (entry for other, entry in groups if other and _differ_in_seed(other, config))
            if entry := next(alike, None):
                entry.runs.append(folder)
            else:
                name = folder.parent.name if folder.name.startswith("seed-") else folder.name
                taken = any(entry.name == name for _, entry in groups)
                name = _ending(folder, folders, least=2) if taken else name
                groups.append((config, Entry(name, [folder], {})))
        else:
            raise UserError(
                f"{folder} is neither a study nor a run: it has no study.json or run.json."
            )
    return [row for _, entry in groups for row in _by_origin(entry)]


def _by_origin(entry: Entry) -> Iterator[Entry]:
    """Runs that learned from other data, or from other first weights, are not seeds of one row."""
    origins = {run: _origin(run) for run in entry.runs if model_folder.is_run(run)}
    distinct = list(dict.fromkeys(origins.values()))
    for number, origin in enumerate(distinct or [("", "")]):
        runs = [run for run in entry.runs if origins.get(run, (distinct or [origin])[0]) == origin]
        what = "" if not number else "data" if origin[0] != distinct[0][0] else "init"
        names = ", ".join(run.name for run in runs)
        yield entry._replace(name=entry.name + f" (other {what}: {names})" * bool(what), runs=runs)


def _origin(run: epath.Path) -> tuple[str, str]:
    try:
        found = record.read(run)
    except UserError:  # scoring it says so
        return "", ""
    return repr(sorted(found["data"].items())), str(found.get("init"))


def _ending(folder: epath.Path, folders: Sequence[epath.Path], *, least: int = 1) -> str:
    """As little of its path as tells it from the others, since reports get shared."""
    others, count = [other.parts for other in folders if other != folder], least
    while any(parts[-count:] == folder.parts[-count:] for parts in others):
        count += 1
    return "/".join(folder.parts[1:][-count:])


def _differ_in_seed(one: Config, other: Config) -> bool:
    return one != other and one == replace_keys(other, "train", seed=one.train.seed)


def _scored(
    entry: Entry, split: str | None, tokenize: str | None, problems: list[str]
) -> Iterator[_Scored]:
    for run in filter(scoring.is_finished, entry.runs):
        _check_code(run)
        try:
            config = model_folder.read_config(run)
            scores = scoring.scores_of(run, split)
        except UserError as error:  # its data may be gone, and the other rows still have a use
            problems.append(f"{run} has no scores: {error}")
            continue
        if tokenize and scores.outputs:
            scores.metrics.pop("char_bleu", None)
            scores.metrics.update(
                bleu.corpus_scores(scores.outputs, scores.references, tokenize=tokenize, chrf=False)
            )
        elif tokenize and any("bleu" in name for name in scores.metrics):
            raise UserError(
                f"--tokenize needs one task, one direction and one reference, which {run} has not. "
                "Score it with evaluate --tokenize."
            )
        yield _Scored(config.train.seed, scores, list(_samples(config, scores, split)))


def _check_code(run: epath.Path) -> None:
    """Where this process does not know a run's parts, nothing can be taken for their result."""
    try:
        own_code.check(run, Mixture(model_folder.read_config(run)))
    except own_code.CodeChanged:
        raise
    except UserError:
        return


def _allowed_to_fail(runs: Sequence[epath.Path]) -> list[str]:
    checks = set[str]()
    for run in runs:
        with contextlib.suppress(UserError):  # scoring it says so
            checks.update(model_folder.read_config(run).model.allow_failing)
    return sorted(checks)


def _samples(config: Config, scores: scoring.Scores, split: str | None) -> Iterator[Sample]:
    for name, task in sorted(named_tasks(config).items()):
        prefix, scored = (
            f"{name}/" * bool(config.tasks),
            split or (task.data or config.data).validation,
        )
        if any(measure.startswith(prefix) for measure in scores.metrics):
            shown = os.path.basename(scored) if os.path.isabs(scored) else scored
            yield Sample(prefix[:-1], shown, scores.metrics.get(f"{prefix}sentences"))


def _p_value(baseline: list[_Scored], runs: list[_Scored], tokenize: str | None) -> float | None:
    """Between one run of each, with the same seed where they have one in common."""
    pairs = [(a, b) for a in baseline for b in runs if a.scores.references == b.scores.references]
    if not pairs or not pairs[0][0].scores.outputs:
        return None
    a, b = (run.scores for run in min(pairs, key=lambda pair: pair[0].seed != pair[1].seed))
    return bleu.paired_bootstrap(a.outputs, b.outputs, a.references, tokenize=tokenize)


def _row(entry: Entry, scored: list[_Scored], p_value: float | None, length: int) -> Row:
    begun = [run for run in entry.runs if (run / model_folder.CONFIG).exists()]
    logs = {run: lines for run in begun if (lines := _log(run))}
    values: dict[str, list[float]] = {}
    for each in scored:
        for name, value in each.scores.metrics.items():
            if isinstance(value, float):
                values.setdefault(name, []).append(value)
    # The median leaves out the intervals that held a validation or a start.
    for run in [run for run in logs if scoring.is_finished(run)] or logs:
        rates = [line.get("tokens_per_second", 0) for line in logs[run]]
        values.setdefault("tokens_per_second", []).append(statistics.median(rates))
    return Row(
        name=entry.name,
        runs=len(scored),
        planned=len(entry.runs),
        **_sizes(begun[:1], length),
        values=values,
        p_value=p_value,
        allowed_to_fail=_allowed_to_fail(begun),
        published=entry.published,
        curves=list(logs.values()),
        scored_on=list(dict.fromkeys(sample for each in scored for sample in each.samples)),
    )


def _log(run: epath.Path) -> list[Line]:
    try:
        return read_metrics(run)
    except UserError as error:
        notices.say(str(error))
        return []


def _row_length(entries: Sequence[Entry]) -> int:
    """Of the first run that has begun, so that all rows' costs are for one length."""
    for run in (run for entry in entries for run in entry.runs):
        with contextlib.suppress(UserError, OSError):
            return model_folder.read_config(run).data.row_length
    return 0


def _sizes(runs: Sequence[epath.Path], length: int) -> dict[str, Any]:
    for run in runs:
        # It may have a task or a part of the user's own, which this process does not know.
        with contextlib.suppress(UserError):
            model = Mixture(model_folder.read_config(run)).skeleton
            sizes: dict[str, Any] = {"parameters": count_parameters(model)}
            if isinstance(model, Decoder):
                sizes["flops_per_token"] = flops_per_token(model, length)
                sizes["state_bytes"] = decoding_state_bytes(model, length)
            return sizes
    return {"parameters": None}
