"""The interface between a task and the runner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from attn_jax.config import Config, TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.examples.own import read_rows
from attn_jax.errors import UserError, suggestion
from attn_jax.inference.batches import NotANumber
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Tokens
from attn_jax.storage import PathLike, as_path
from attn_jax.training.gradients import Loss

Metrics = dict[str, Any]
Heads = Mapping[str, tuple[str, Mapping[str, str]]]


class MetricsOfTexts(Metrics):
    """With the outputs and the references that were scored, for a test of significance."""

    def __init__(self, metrics: Metrics, outputs: list[str], references: list[str]) -> None:
        super().__init__(metrics)
        self.texts = outputs, references


class Task:
    """Subclass it, define `batch` and `losses`, and give it a name with `register_task`.

    Meshes, microbatches, resuming and plans then work for it as for any other.
    """

    needs_decoder: ClassVar[bool] = False
    needs_encoder: ClassVar[bool] = True
    """Without one, the model is a `Decoder`, and the task cannot share it with one that needs one."""
    separable: ClassVar[bool] = False
    """No row's loss depends on another row. That lets a CPU take a batch in faster, smaller parts."""
    reads: ClassVar[Sequence[str] | None] = None
    """Its keys, such as "task.labels" or "decode.*", beside those that all tasks have.

    A class that lists them refuses a config that sets any other key of a task or of its data.
    """
    takes_pairs: ClassVar[bool] = False
    """The `predict` command parts a line with a tab in it into a pair of texts."""
    huggingface_heads: ClassVar[Heads] = {}
    """For each family, such as "bert": Transformers' class, and its name for each layer of the head.

    With these, such models import as this task, and its own export as them. In a name, `~` stands
    for the prefix of the model's body.
    """

    def __init__(self, name: str, config: Config) -> None:
        self.name, self.config = name, config
        self.settings = config.tasks.get(name, config.task)
        self.data = self.settings.data or config.data

    @property
    def cuts(self) -> bool:
        """Whether training cut the texts that were too long, so that using the model does too."""
        return self.data.too_long == "cut"

    @classmethod
    def from_huggingface(
        cls, config: Mapping[str, Any], head: Callable[[str], np.ndarray | None]
    ) -> TaskConfig | None:
        """The task's settings if a model that is imported has its head, and else None.

        Args:
            config: The model's `config.json`.
            head: From the name of a weight of this task's head to the model's tensor, if it has one.
        """
        architecture, _ = cls.huggingface_heads[config["model_type"]]
        return TaskConfig() if architecture in (config.get("architectures") or ()) else None

    @classmethod
    def to_huggingface(cls, settings: TaskConfig) -> dict[str, Any]:
        """What an export's `config.json` needs beside the labels, for `from_huggingface` to read."""
        return {}

    def check_settings(self) -> None:
        """Raises what is wrong with its settings, before any data is read."""

    def records(self, split: str) -> list[Any]:
        """The rows of a split, such as `self.data.train`, or of a file with that path.

        They are those given to `train(data=...)`, or those of a file in `data.path`: JSON or Parquet as
        they are, a table as tuples, and any other file as lines. A table gives dictionaries if its header
        has a name in `data.columns`, or "text" or "label". A split that is absent raises `MissingSplit`.
        """
        return read_rows(self.data, split)

    def texts(self) -> Iterable[str]:
        """Text for the vocabulary to be trained on."""
        return ()

    def markers(self) -> Sequence[str]:
        """Special tokens that a new vocabulary must have, such as sentinels or language tags."""
        return ()

    def digest(self, split: str) -> str | None:
        """Something that changes whenever the split does. With it, vocabularies and scores are kept."""
        return None

    def prepare(self, tokenizer: Tokenizer) -> str:
        """Readies the data, and returns its fingerprint: a run goes on only with the same one.

        It may replace `self.settings` and `self.data` by what it finds, which the run then stores.
        """
        self.tokenizer = tokenizer
        return ""

    def rows_per_epoch(self) -> int | None:
        """After `prepare`: how many rows hold the training data once. `train.epochs` needs it."""
        return None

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

    def evaluate_file(self, predictor: Predictor, path: PathLike, **options: Any) -> Metrics:
        """Numbers on a file, with the `options` that were given. By default its path is the split."""
        refuse_options(self, options)
        if not as_path(path).exists():
            raise UserError(f"{path} does not exist.")
        return self.evaluate(predictor, str(as_path(path)))

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> Sequence[Any]:
        """One result for each text, or pair of texts. It may be called without `prepare`."""
        raise NotImplementedError

    def score(self, metrics: Metrics) -> float:
        """What the best checkpoint is the highest in."""
        return -metrics["loss"]

    def examples(self, predictor: Predictor, split: str) -> list[str]:
        """A few lines that show the model at work."""
        return []


class Headless(Task):
    """An encoder alone, which embeds, and starts other runs."""

    huggingface_heads: ClassVar[Heads] = {
        "bert": ("BertModel", {}),
        "roberta": ("RobertaModel", {}),
        "xlm-roberta": ("XLMRobertaModel", {}),
        "mpnet": ("MPNetModel", {}),
        "distilbert": ("DistilBertModel", {}),
        "modernbert": ("ModernBertModel", {}),
    }


KINDS: dict[str, type[Task]] = {"none": Headless}
Subclass = TypeVar("Subclass", bound=type[Task])


def register_task(kind: str) -> Callable[[Subclass], Subclass]:
    """A class decorator. A config can then say `task.kind = "<kind>"`."""

    def register(task: Subclass) -> Subclass:
        KINDS[kind] = task
        return task

    return register


def task_class(kind: str) -> type[Task]:
    if kind not in KINDS:
        raise UserError(
            f"Unknown task kind {kind!r}. {suggestion(kind, KINDS.keys() - {'none'})} If it is "
            "your own, first import the code that registers it: in a command, with --import FILE."
        )
    return KINDS[kind]


def refuse_options(task: Task, options: Mapping[str, Any]) -> None:
    if options:
        raise UserError(f"The task {task.settings.kind} takes no {', '.join(options)}.")


def checked(metrics: Metrics) -> Metrics:
    """The same scores, unless one is NaN."""
    for name, value in metrics.items():
        if isinstance(value, float | np.floating) and np.isnan(value):
            raise NotANumber(
                f"The score {name} is NaN. Either the model's training diverged, or the data has "
                "nothing that it could be measured on."
            )
    return metrics


def texts_of(metrics: Metrics) -> tuple[list[str], list[str]]:
    """The outputs and the references that the scores came with, if any."""
    return metrics.texts if isinstance(metrics, MetricsOfTexts) else ([], [])


def blank_tokens(length: int, *, typed: bool = False) -> Tokens:
    zeros: Any = np.zeros((1, length), np.int32)
    return Tokens(zeros, zeros, zeros, zeros if typed else None)
