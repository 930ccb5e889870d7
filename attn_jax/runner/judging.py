"""Sets each row of a report against its baseline: on which measure, by which test, and how fairly."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from attn_jax.config import Config
from attn_jax.config.schema import named_tasks
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.errors import UserError, suggestion
from attn_jax.pretrained import folder as model_folder
from attn_jax.runner import record, scoring, verdicts
from attn_jax.runner.study_folder import Entry
from attn_jax.viz.rows import FAIR_WITHIN, Difference, Row, Sample

_LOWER_IS_BETTER = re.compile("(loss|perplexity|error|mse|mae)$")
_PER_TOKEN = re.compile("(loss|(?<!word_)perplexity)$")
_COUNTS = ("targets", "sentences", "questions")
_SCORE = "score"  # the task's own, where that is none of its measures


class Scored(NamedTuple):
    run: epath.Path
    config: Config
    scores: scoring.Scores
    samples: list[Sample]


class Side(NamedTuple):
    entry: Entry
    row: Row
    runs: list[Scored]


def judged(
    sides: Sequence[Side], first: int, asked: str | None, *, by_point: bool
) -> tuple[list[Row], str, str]:
    """The rows with their verdicts, the measure of those, and the unit of the budgets.

    Args:
        by_point: Whether each point of a grid has its own baseline, in the variant of row `first`.
    """
    known = {name for side in sides for name in side.row.values} - {"tokens_per_second"}
    if asked is not None and known and asked not in known:
        raise UserError(f"No run has the measure {asked}. {suggestion(asked, known)}")
    runs = [run for side in (sides[first], *sides) for run in side.runs]
    measure, higher = (asked, not _LOWER_IS_BETTER.search(asked)) if asked else _measure(runs)
    unit = _budget_unit(runs[0].config) if runs else "tokens"

    baselines = [_baseline_of(side, sides, sides[first], by_point) for side in sides]
    count, rows = sum(side is not base for side, base in zip(sides, baselines, strict=True)), []
    for side, base in zip(sides, baselines, strict=True):
        row = side.row
        if side is not base:
            found = _difference(side, base, measure, higher, count)
            found = dataclasses.replace(found, against=base.row.name)
            row = dataclasses.replace(row, difference=found, unequal=_unequal(row, base.row, unit))
        rows.append(row)
    return rows, measure, unit


def _measure(runs: Sequence[Scored]) -> tuple[str, bool]:
    """Its name, and whether higher is better."""
    if not runs or (standing := scoring.standing(runs[0].config, runs[0].scores.metrics)) is None:
        return "loss", False
    metrics = runs[0].scores.metrics
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    if standing == -numbers.get("loss", float("nan")):
        by_word = "word_perplexity" in numbers and len(set(map(_tokens_of, runs))) > 1
        return "word_perplexity" if by_word else "loss", False
    return next((name for name, value in numbers.items() if value == standing), _SCORE), True


def _budget_unit(config: Config) -> str:
    return {"flops": "FLOPs", "minutes": "seconds"}.get(" ".join(config.train.lengths), "tokens")


def _baseline_of(side: Side, sides: Sequence[Side], first: Side, by_point: bool) -> Side:
    if by_point and first.entry.group:
        wanted = first.entry.study, first.entry.group, side.entry.point
        groups = {other.entry.group for other in sides if other.entry.study == first.entry.study}
        for other in sides if len(groups) > 1 else ():
            if (other.entry.study, other.entry.group, other.entry.point) == wanted:
                return other
    return first


def _difference(side: Side, base: Side, measure: str, higher: bool, rows: int) -> Difference:
    runs = [sorted(each.runs, key=lambda run: run.config.train.seed) for each in (side, base)]
    if all(runs) and (obstacle := _obstacle(runs[0][0], runs[1][0], measure)):
        return Difference(verdict="unclear", obstacle=obstacle)
    seeds = [_seeds(each, own, measure) for each, own in zip((side, base), runs, strict=True)]
    orders = [list(map(_data_order, own)) for own in runs]
    metrics = runs[1][0].scores.metrics if runs[1] else {}
    count = next((metrics[name] for name in _COUNTS if metrics.get(name)), None)
    is_share = re.search("accuracy|exact|f1", measure) and max(seeds[1].values, default=0) <= 1
    return verdicts.judge(
        *seeds,
        paired=orders[0] == orders[1] and len(seeds[0].values) == len(seeds[1].values),
        rows=rows,
        higher_is_better=higher,
        resolution=1 / count if count and is_share else 0.0,
    )


def _seeds(side: Side, runs: Sequence[Scored], measure: str) -> verdicts.Seeds:
    values = [_value(run, measure) for run in runs]
    begun = sum((run / model_folder.CONFIG).exists() for run in side.entry.runs)
    found = [value for value in values if value is not None]
    return verdicts.Seeds(found, side.row.failed, max(0, begun - len(found) - side.row.failed))


def _value(run: Scored, measure: str) -> float | None:
    if measure == _SCORE and measure not in run.scores.metrics:
        return scoring.standing(run.config, run.scores.metrics)
    return run.scores.metrics.get(measure)


def _obstacle(run: Scored, base: Scored, measure: str) -> str:
    if _scored_data(run) != _scored_data(base):
        return "It was scored on other data than its baseline, so it cannot win or lose."
    is_loss = _PER_TOKEN.search(measure) or (measure == _SCORE and run.config.tasks)
    if is_loss and _tokens_of(run) != _tokens_of(base):
        return "Its loss is of other tokens than its baseline's. For a verdict, choose a --measure."
    return ""


def _scored_data(run: Scored) -> list[str | None]:
    """A split that is held out is known by the training data."""
    return [
        own or train for train, own in zip(run.scores.data[::2], run.scores.data[1::2], strict=True)
    ]


def _tokens_of(run: Scored) -> object:
    """What decides which tokens a loss is of. That of a classifier is of its labels."""
    tasks = [task for _, task in sorted(named_tasks(run.config).items())]
    writes = run.config.model.decoder_layers or any(task.kind == "masked_lm" for task in tasks)
    noise = tuple((task.kind, task.noise, task.span_length, task.next_sentence) for task in tasks)
    return noise, load_tokenizer(run.run).digest if writes else None


def _data_order(run: Scored) -> object:
    config = run.config
    lengths = [
        (task.data or config.data).row_length for _, task in sorted(named_tasks(config).items())
    ]
    return config.train.seed, config.train.batch_tokens, lengths, record.read(run.run)["data"]


def _unequal(row: Row, base: Row, unit: str) -> dict[str, float]:
    pairs = {"parameters": (row.parameters, base.parameters)}
    pairs[unit] = row.budget.get(unit), base.budget.get(unit)  # type: ignore[assignment]
    ratios = {what: own / other for what, (own, other) in pairs.items() if own and other}
    return {what: ratio for what, ratio in ratios.items() if abs(ratio - 1) > FAIR_WITHIN}
