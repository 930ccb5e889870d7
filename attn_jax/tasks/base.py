"""The interface between a task and the runner."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from attn_jax import notices
from attn_jax.config import Config
from attn_jax.data import Packing, Tokenizer
from attn_jax.errors import UserError, suggestion
from attn_jax.models import Tokens
from attn_jax.tasks.inference import Predictor
from attn_jax.training.gradients import Loss

Metrics = dict[str, Any]


class Task:
    """Subclass it, define `batch` and `losses`, and give it a name with `register_task`.

    Meshes, microbatches, resuming and plans then work for it as for any other.
    """

    needs_decoder: ClassVar[bool] = False
    separable: ClassVar[bool] = False
    """No row's loss depends on another row. That lets a CPU take a batch in faster, smaller parts."""
    evaluates_unprepared: ClassVar[bool] = False
    """`evaluate` needs nothing from `prepare`, so a model can be scored far from its training data."""

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config
        self.settings = config.tasks.get(name, config.task)
        self.data = self.settings.data or config.data

    def texts(self) -> Iterable[str]:
        """Text for the vocabulary to be trained on."""
        return ()

    def digest(self, split: str) -> str | None:
        """Something that changes whenever the split does. With it, vocabularies and scores are kept."""
        return None

    def prepare(self, tokenizer: Tokenizer) -> str:
        """Readies the data, and returns its fingerprint: a run goes on only with the same one."""
        self.tokenizer = tokenizer
        return ""

    def check_split(self, split: str) -> None:
        """Raises now, even before `prepare`, what `evaluate` would: `MissingSplit` if it is not there."""

    def head(self, rngs: nnx.Rngs) -> nnx.Module | None:
        """The task's own layers. They become `model.heads[self.name]`."""
        return None

    def batch(self, rows: Int[np.ndarray, " rows"]) -> Any:
        """A pytree of NumPy arrays of fixed shapes, with these rows along the first axis.

        Row numbers rise without end. A row must depend only on its number and on
        `self.config.train.seed`: that is what lets a run resume, on any number of hosts.
        """
        raise UserError(f"The task {self.settings.kind} has no data to train on.")

    def blank(self) -> Any:
        """A batch of one row that adds nothing to any loss. Defining it lets `plan` skip the data."""
        return jax.tree.map(np.zeros_like, self.batch(np.arange(1)))

    def losses(self, model: Any, batch: Any, key: PRNGKeyArray | None) -> Mapping[str, Loss]:
        """Pure, and compiled. Rows of zeros are padding, and must have weight 0."""
        raise NotImplementedError

    def count_tokens(self, batch: Any) -> Int[Array, ""] | int:
        """For the log: by default, those of the batch's last `Tokens`."""
        parts = jax.tree.leaves(batch, is_leaf=lambda part: isinstance(part, Tokens))
        tokens = [part for part in parts if isinstance(part, Tokens)]
        return (tokens[-1].segments != 0).sum() if tokens else 0

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        """Numbers on a split, `loss` among them. Validation during a run asks for `quick` ones."""
        return {}

    def score(self, metrics: Metrics) -> float:
        """What the best checkpoint is the highest in."""
        return -metrics["loss"]

    def examples(self, predictor: Predictor, split: str) -> list[str]:
        """A few lines that show the model at work."""
        return []


_KINDS: dict[str, type[Task]] = {"none": Task}
Subclass = TypeVar("Subclass", bound=type[Task])


def register_task(kind: str) -> Callable[[Subclass], Subclass]:
    """A class decorator. A config can then say `task.kind = "<kind>"`."""

    def register(task: Subclass) -> Subclass:
        _KINDS[kind] = task
        return task

    return register


def task_class(kind: str) -> type[Task]:
    if kind not in _KINDS:
        raise UserError(
            f"Unknown task kind {kind!r}. {suggestion(kind, _KINDS.keys() - {'none'})} A task of "
            "your own must be registered first, with attn_jax.tasks.register_task."
        )
    return _KINDS[kind]


def prepare_for_evaluating(task: Task, tokenizer: Tokenizer) -> None:
    """Outside a run. `evaluates_unprepared` speaks only for the `prepare` of the class that sets it."""
    owner = next(cls for cls in type(task).__mro__ if "prepare" in vars(cls))
    if not vars(owner).get("evaluates_unprepared"):
        task.prepare(tokenizer)


def blank_tokens(length: int, *, typed: bool = False) -> Tokens:
    zeros: Any = np.zeros((1, length), np.int32)
    return Tokens(zeros, zeros, zeros, zeros if typed else None)


def report_packing(packing: Packing, source: str, total: int, noun: str) -> None:
    """Says what training will see, and refuses if that is nothing."""
    used = total - packing.empty - packing.too_long
    reasons = {
        "with an empty side": packing.empty,
        f"longer than data.row_length={packing.row_length}": packing.too_long,
    }
    left_out = " and ".join(f"{count:,} {why}" for why, count in reasons.items() if count)
    if not used:
        raise UserError(f"{source} leaves nothing to train on: it has {left_out or 'no text'}.")
    notices.say(
        f"{source}: {used:,} {noun} in {len(packing):,} rows, {packing.fullness:.1%} full."
        + (f" Left out: {left_out}." if left_out else "")
    )
