"""How the built-in tasks open their data: each declares its roles, and the run keeps what was found."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

from attn_jax import notices
from attn_jax.config import Config, DataConfig
from attn_jax.data import Tokenizer
from attn_jax.data.cache import remembered
from attn_jax.data.examples import Roles
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference.predictor import Predictor
from attn_jax.storage import PathLike
from attn_jax.tasks.base import Metrics, Task, refuse_options

Fact = TypeVar("Fact")


class ReadingTask(Task):
    """A subclass declares `roles`, and scores a split with `evaluate_split`."""

    roles: ClassVar[Roles]

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, config)
        self._said = set[str]()

    def open(self, split: str) -> Split:
        """A split of the task's own data."""
        return self.roles.open(self.data, split, self.settings.labels)

    def open_training(self) -> Split:
        """The training split, whose columns become those by which every other file is read."""
        split = self.open(self.data.train)
        self.data = split.completed(self.data)
        self.say_once(split.notes)
        return split

    def open_file(self, path: PathLike, data: DataConfig, options: dict[str, Any]) -> Split:
        """A file to score. Those of `options` that say how to read it are taken out."""
        names = ["columns", "encoding"]
        names += [name for name in ("label", "classes") if f"data.{name}" in (self.reads or ())]
        given = {name: options.pop(name) for name in names if name in options}
        return self.roles.open_file(path, data, self.settings.labels, **given)

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        raise NotImplementedError

    def digest(self, split: str) -> str:
        return self.open(split).digest

    def check_split(self, split: str) -> None:
        self.check_examples(self.open(split))

    def check_lengths(self, tokenizer: Tokenizer, split: str) -> None:
        """Raises now if `evaluate` would have to cut a text of the split."""

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        self.check_examples(opened := self.open(split))
        return self.evaluate_split(predictor, opened)

    def evaluate_file(self, predictor: Predictor, path: PathLike, **options: Any) -> Metrics:
        split = self.open_file(path, self.data, options)
        refuse_options(self, options)
        self.check_examples(split)
        return self.evaluate_split(predictor, split)

    def examples_of(self, split: Split) -> list[Any]:
        """The records that can be scored, of which there must be some."""
        if not (records := list(split)):
            raise UserError(f"{split.name} has no examples.")
        return records

    def notes_on(self, split: Split) -> list[str]:
        """What only a pass over the records shows."""
        return []

    def check_examples(self, split: Split) -> None:
        """Raises what `examples_of` would, and says how the split is read."""

        def check() -> list[str]:
            self.examples_of(split)
            return self.notes_on(split)

        self.say_once([*split.notes, *self.once(split, ("examples", split.name), check)])

    def once(self, split: Split, key: object, compute: Callable[[], Fact]) -> Fact:
        """What `compute` finds in the split. It is cached, so that a second start parses nothing."""
        return remembered(split, (type(self).__name__, key), compute, self)

    def say_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                notices.say(note)
