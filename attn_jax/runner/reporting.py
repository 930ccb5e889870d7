"""Gathers runs into a table: means and spreads over seeds, costs, and verdicts."""

import contextlib
import dataclasses
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.config.schema import named_tasks, replace_keys
from attn_jax.errors import UserError, suggestion
from attn_jax.metrics_file import Line, read_metrics
from attn_jax.models import count_parameters
from attn_jax.parallel import hosts
from attn_jax.pipelines import own_code
from attn_jax.planning.flops import step_flops
from attn_jax.planning.state import decoding_state_bytes
from attn_jax.pretrained import folder as model_folder
from attn_jax.runner import judging, record, scoring, study_folder
from attn_jax.runner.judging import Scored
from attn_jax.runner.study_folder import Entry
from attn_jax.storage import PathLike, as_path
from attn_jax.tasks import Task
from attn_jax.tasks.metrics import bleu
from attn_jax.tasks.mixture import Mixture
from attn_jax.viz.report import Report
from attn_jax.viz.rows import Row, Sample

_SIZES = ("parameters", "length", "state_bytes", "flops_per_step", "flops_per_token")


def report(
    *folders: PathLike,
    baseline: str | None = None,
    measure: str | None = None,
    split: str | None = None,
    tokenize: str | None = None,
) -> Report:
    """A table of studies and runs. Runs that differ only in their seed share a row.

    Args:
        baseline: The row that the others are judged against, or a variant, whose row at the same point
            of the grid then serves. By default it is the first variant.
        measure: What the verdicts are on; by default, what chooses the baseline's best checkpoint.
        split: To score on; by default each run's validation split.
        tokenize: sacreBLEU's tokenizer, such as "none" for text that is tokenised already.
    """
    entries = _entries([as_path(folder) for folder in folders])
    names = [entry.name for entry in entries]
    first = 0 if baseline is None else _place(baseline, entries)
    problems: list[str] = []
    scored = [list(_scored(entry, split, tokenize, problems)) for entry in entries]
    if problems and split is not None and not any(scored):
        raise UserError(problems[0])
    if tokenize and any(scored) and not any(run.scores.outputs for runs in scored for run in runs):
        raise UserError("--tokenize chooses the tokenizer of BLEU, and no run is scored by that.")
    for problem in problems:
        notices.say(problem)
    rows = [_row(entry, runs) for entry, runs in zip(entries, scored, strict=True)]
    for place, runs in enumerate(scored):
        pair = entries[first], entries[place]
        if place != first and all(len(each.runs) == 1 and not each.study for each in pair):
            p_value = _p_value(scored[first], runs, tokenize)
            rows[place] = dataclasses.replace(rows[place], p_value=p_value)
    sides = list(map(judging.Side, entries, rows, scored))
    rows, measure, unit = judging.judged(sides, first, measure, by_point=baseline not in names)
    signatures = {
        value
        for runs in scored
        for run in runs
        for name, value in run.scores.metrics.items()
        if name.rpartition("/")[2] == "signature"
    }
    return Report(
        rows=rows,
        baseline=names[first],
        signatures=sorted(filter(None, signatures)),
        measure=measure,
        budget_unit=unit,
    )


def _place(baseline: str, entries: Sequence[Entry]) -> int:
    """A row that is named by the end of its path also goes by the whole path."""
    names, groups = [entry.name for entry in entries], [entry.group for entry in entries]
    if baseline in names or (baseline and baseline in groups):
        return (names if baseline in names else groups).index(baseline)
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
            for found in study_folder.read(folder):
                speeds = () if prefix else found.speeds  # two studies have not taken turns
                groups.append(
                    (None, dataclasses.replace(found, name=prefix + found.name, speeds=speeds))
                )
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
        yield dataclasses.replace(
            entry, name=entry.name + f" (other {what}: {names})" * bool(what), runs=runs
        )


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
) -> Iterator[Scored]:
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
        yield Scored(run, config, scores, list(_samples(config, scores, split)))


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


def _p_value(baseline: list[Scored], runs: list[Scored], tokenize: str | None) -> float | None:
    if not (baseline and runs):
        return None
    a, b = baseline[0].scores, runs[0].scores
    if not a.outputs or a.references != b.references:
        return None
    return bleu.paired_bootstrap(a.outputs, b.outputs, a.references, tokenize=tokenize)


def _row(entry: Entry, scored: list[Scored]) -> Row:
    begun = [run for run in entry.runs if (run / model_folder.CONFIG).exists()]
    logs = {run: lines for run in begun if (lines := _log(run))}
    values: dict[str, list[float]] = {}
    for each in scored:
        for name, value in each.scores.metrics.items():
            if isinstance(value, float):
                values.setdefault(name, []).append(value)
    # The median leaves out the intervals that held a validation or a start.
    finished = [log for run, log in logs.items() if scoring.is_finished(run)]
    for log in finished or logs.values():
        rates = [line.get("tokens_per_second", 0) for line in log]
        values.setdefault("tokens_per_second", []).append(statistics.median(rates))
    if entry.speeds:
        values["tokens_per_second"] = [statistics.median(entry.speeds)]
    sizes: dict[str, Any] = {"parameters": None} | (_sizes(begun[0]) if begun else {})
    return Row(
        name=entry.name,
        runs=len(scored),
        planned=len(entry.runs),
        failed=sum(
            study_folder.has_failed(run) for run in set(entry.runs) - {s.run for s in scored}
        ),
        **sizes,
        budget=_budget(finished, sizes.get("flops_per_step")),
        values=values,
        is_timed=bool(entry.speeds),
        tuned=entry.tuning.get("values", {}),
        at_edge=entry.tuning.get("edge", ()),
        group=entry.group,
        point=entry.point,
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


def _sizes(run: epath.Path) -> dict[str, Any]:
    """A finished run keeps them, since counting takes seconds and needs the user's own code."""
    file = run / "sizes.json"
    kept = study_folder.kept(file)
    if sizes := {name: kept[name] for name in _SIZES if isinstance(kept.get(name), int)}:
        return sizes
    try:
        sizes = _count_sizes(Mixture(model_folder.read_config(run)))
    except UserError:  # a task or a part that this process does not know
        return {}
    if hosts.is_first() and scoring.is_finished(run):
        with contextlib.suppress(OSError):  # it may be read-only
            study_folder.keep(file, sizes)
    return sizes


def _count_sizes(mixture: Mixture) -> dict[str, Any]:
    tasks = mixture.tasks.values()
    length = max(task.data.target_length or task.data.row_length for task in tasks)
    sizes = {
        "parameters": count_parameters(mixture.skeleton),
        "length": length,
        "state_bytes": decoding_state_bytes(mixture.skeleton, length),
    }
    if all(type(task).blank is not Task.blank for task in tasks):
        with contextlib.suppress(UserError):
            flops = step_flops(mixture)
            sizes |= {"flops_per_step": flops, "flops_per_token": flops // mixture.tokens_per_step}
    return sizes


def _budget(logs: Sequence[list[Line]], flops_per_step: int | None) -> dict[str, float]:
    if not logs:
        return {}
    tokens, seconds, steps = (
        statistics.fmean(log[-1].get(name, 0) for log in logs)
        for name in ("target_tokens", "seconds", "step")
    )
    found = {"tokens": tokens, "seconds": seconds, "FLOPs": steps * (flops_per_step or 0)}
    return {unit: amount for unit, amount in found.items() if amount}
