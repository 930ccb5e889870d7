"""A study's `[tune]`: finds a variant's best setting, and widens a search that ends at its edge."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from attn_jax import notices
from attn_jax.config.study import TUNING_SEED, Point, Variant, label_of, points_of
from attn_jax.errors import UserError
from attn_jax.parallel import hosts
from attn_jax.runner import scoring, study_folder
from attn_jax.runner.progress import Progress
from attn_jax.runner.study_runs import Trial, checked_trials, note_failure

WIDENINGS = 2


def tuned(
    variant: Variant,
    folder: epath.Path,
    done: Sequence[Trial],
    run: Callable[[list[Trial]], list[Trial]],
    progress: Progress,
) -> Variant | list[Trial]:
    """The variant at its best setting. If it has none, because all failed or some are not done, those.

    Args:
        done: The runs of the search as the study file gives it, among others.
    """
    axes, trials = dict(variant.tune), {trial.folder: trial for trial in done}

    def place(point: Point) -> epath.Path:
        return study_folder.run_folder(folder, variant.trying(point).folder, TUNING_SEED)

    for widenings in range(WIDENINGS + 1):
        own = [trials[place(point)] for point in points_of(axes)]
        if any(trial.state == "waiting" for trial in own):
            return own
        if all(trial.state == "failed" for trial in own):
            for seed in variant.seeds:  # or its row would look as if it had yet to start
                never_run = study_folder.run_folder(folder, variant.folder, seed)
                note_failure(never_run, f"Every setting of its search failed. {own[0].error}")
            return own
        best = max(points_of(axes), key=lambda point: _standing(trials[place(point)]))
        edges = {key: beyond(values, best[key]) for key, values in axes.items()}
        edges = {key: value for key, value in edges.items() if value is not None}
        new = list[Trial]()
        for key, value in edges.items() if widenings < WIDENINGS else ():
            try:
                added = map(variant.trying, points_of(axes | {key: [value]}))
                new += checked_trials(list(added), folder, with_data=True)
            except UserError:  # the key takes no such value
                continue
            axes[key] = [*axes[key], value]
        if not new:
            break
        progress.runs += sum(trial.state != "finished" for trial in new)
        trials |= {trial.folder: trial for trial in run(new)}

    # Runs that were trained at another setting are refused before they could be reported under this one.
    checked_trials([variant.at(best)], folder, with_data=False)
    notices.say(f"The best for {variant.name} is {label_of(best)}.")
    found = {"values": best, "edge": list(edges), "searched": axes}
    hosts.on_first_host(lambda: study_folder.keep(_file(variant, folder), found))
    return variant.at(best)


def kept_values(variant: Variant, folder: epath.Path) -> Mapping[str, Any]:
    return study_folder.kept(_file(variant, folder)).get("values", {})


def beyond(values: Sequence[Any], best: Any) -> float | None:
    """The next value outside a range of numbers, if the best is at its edge. Ratios go on as ratios.

    >>> beyond([0.001, 0.003], 0.003), beyond([0, 0.1], 0.1), beyond([4, 8], 4), beyond([1, 2, 3], 2)
    (0.009, 0.2, 2, None)
    """
    if len(values) < 2 or not all(type(value) in (int, float) for value in values):
        return None
    ordered = sorted(values, reverse=best == max(values))
    if best != ordered[0]:
        return None
    found = best * best / ordered[1] if min(values) > 0 else 2 * best - ordered[1]
    if all(type(value) is int for value in values):
        return math.ceil(found) if found > best else math.floor(found)
    return float(f"{found:.3g}")


def _standing(trial: Trial) -> tuple[float, float]:
    """The loss breaks a tie, as it does between checkpoints."""
    scores = scoring.kept_scores(trial.folder) if trial.state == "finished" else None
    if scores is None:
        return -math.inf, -math.inf
    if (standing := scoring.standing(trial.config, scores.metrics)) is None:
        raise UserError(
            "[tune] needs a task whose `evaluate` gives a loss, or which has a `score`."
        )
    return standing, -scores.metrics.get("loss", 0.0)


def _file(variant: Variant, folder: epath.Path) -> epath.Path:
    return folder / variant.folder / study_folder.TUNING
