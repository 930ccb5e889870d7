"""All that a run knows beside its arrays. It is saved with each checkpoint."""

import dataclasses
import math
from collections.abc import Callable

from attn_jax.config import TrainConfig
from attn_jax.training.gradients import ADDED, LOGGED, minimised
from attn_jax.training.step import Report


@dataclasses.dataclass
class Ledger:
    step: int = 0
    seconds: float = 0.0
    target_tokens: int = 0
    sums: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """Each loss's total and weight since the last log line."""
    best_step: int | None = None
    best_score: float | None = None
    """None while the best is of an earlier validation, and so cannot be compared."""
    best_loss: float | None = None
    """Its validation loss, which breaks a tie."""
    stale: int = 0
    """Validations since the best."""
    regular_steps: list[int] = dataclasses.field(default_factory=list)
    """The checkpoints that are kept for averaging."""
    validated_on: str | None = None
    """A digest of what the scores are of, where that is known."""

    def add(self, report: Report) -> None:
        self.step += 1
        self.target_tokens += int(report.tokens)
        for name, loss in report.losses.items():
            total, weight = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [total + float(loss.total), weight + float(loss.weight)]

    def take_losses(self, factor: Callable[[str], float]) -> dict[str, float]:
        """The means since the last call: `loss`, and its parts if it has several."""
        means = {name: total / (weight or 1) for name, (total, weight) in self.sums.items()}
        self.sums = {}
        own = {name: mean for name, mean in means.items() if not name.startswith((ADDED, LOGGED))}
        line = {"loss": sum(factor(name) * mean for name, mean in minimised(means).items())}
        line |= {f"{name}_loss": mean for name, mean in own.items() if len(minimised(means)) > 1}
        of_parts = (name for name in means if name not in own)
        return line | {
            name.removeprefix(ADDED).removeprefix(LOGGED): means[name] for name in of_parts
        }

    def note_score(self, score: float, loss: float) -> None:
        if math.isfinite(score + loss) and (
            self.best_score is None or (score, -loss) > (self.best_score, -(self.best_loss or 0))
        ):
            self.best_step, self.best_score, self.best_loss, self.stale = self.step, score, loss, 0
        else:
            self.stale += 1

    def forget_best(self) -> None:
        self.best_step, self.best_score, self.best_loss, self.stale = None, None, None, 0

    @property
    def final_step(self) -> int:
        """The best, or without validation the last."""
        return self.step if self.best_score is None else self.best_step or self.step

    def share_done(self, train: TrainConfig) -> float:
        """1 or more once the run is over."""
        by_steps = self.step / train.steps if train.steps else 0
        by_time = self.seconds / (60 * train.minutes) if train.minutes else 0
        return max(by_steps, by_time, self.out_of_patience(train))

    def out_of_patience(self, train: TrainConfig) -> bool:
        return train.patience is not None and self.stale >= train.patience

    def kept_steps(self) -> set[int]:
        return {self.step, *self.regular_steps, self.best_step or self.step}
