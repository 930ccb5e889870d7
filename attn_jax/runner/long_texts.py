"""A study's language models at longer contexts than they were trained with."""

import dataclasses

from etils import epath

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.inference.batches import NotANumber
from attn_jax.parallel import hosts
from attn_jax.pipelines import load
from attn_jax.runner import scoring, study_folder, verdicts
from attn_jax.viz.report import Report

_TIMES = (1, 2, 8)  # the trained length


def compared(study: epath.Path, report: Report, config: Config) -> tuple[list[int], Report | None]:
    """The lengths, and a report on the longest, of a study with a baseline and one more row."""
    tokens = [
        scores.metrics["tokens"]
        for entry in study_folder.read(study)
        for scores in filter(None, map(scoring.kept_scores, entry.runs))
    ]
    limit = config.model.max_length if config.model.positions == "learned" else float("inf")
    lengths = [config.data.row_length * times for times in _TIMES]
    lengths = lengths[:1] + [n for n in lengths[1:] if n <= min([limit, *tokens])]
    if len(lengths) < 2 or not tokens:
        return lengths, None
    notices.say(f"Scoring at up to {lengths[-1]:,} tokens.")
    rows, sides, measure = [], [], f"loss at {lengths[-1]}"
    for entry, row in zip(study_folder.read(study), report.rows, strict=True):
        found = [_losses(run, lengths) for run in filter(scoring.is_finished, entry.runs)]
        values = {f"loss at {n}": [each[str(n)] for each in found if each] for n in lengths}
        failed = row.failed + found.count({})
        sides.append(verdicts.Seeds(values[measure], failed))
        own = {"runs": len(values[measure]), "failed": failed, "unequal": {}, "at_edge": ()}
        rows.append(dataclasses.replace(row, values=values, **own))  # type: ignore[arg-type]
    paired = all(row.runs == row.planned for row in rows)
    difference = verdicts.judge(sides[1], sides[0], paired=paired, higher_is_better=False)
    rows[1] = dataclasses.replace(
        rows[1], difference=dataclasses.replace(difference, against=report.baseline)
    )
    return lengths, dataclasses.replace(report, rows=rows, measure=measure)


def _losses(run: epath.Path, lengths: list[int]) -> dict[str, float]:
    """Kept beside the run's scores. Empty if they are NaN."""
    scores, file = scoring.kept_scores(run), run / "lengths.json"
    subject = [lengths, scores and scores.metrics["loss"]]
    if (found := study_folder.kept(file)).get("of") != subject:
        try:
            with notices.quiet():
                losses = {str(n): x for n, x in load(run).evaluate_lengths(lengths).loss.items()}
        except NotANumber:
            losses = {}
        found = {"of": subject, "loss": losses}
        hosts.on_first_host(lambda: study_folder.keep(file, found))
    return found["loss"]
