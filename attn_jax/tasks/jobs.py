"""What a task may be asked to do with its model. A `Pipeline` has a method for each job."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array

from attn_jax.data import Tokenizer
from attn_jax.inference.generation import Request
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.translating import Candidate
from attn_jax.models import Encoder, Tokens
from attn_jax.tasks.base import Metrics, Task
from attn_jax.tasks.encoder.answering import Answer
from attn_jax.tasks.encoder.masked_lm import Guess
from attn_jax.tasks.encoder.tagging import Entity
from attn_jax.tasks.encoder_decoder.text_to_text import Pairs


@runtime_checkable
class Writes(Protocol):
    def request(self, tokenizer: Tokenizer, n: int = 1, **given: Any) -> Request: ...

    def generate(
        self,
        predictor: Predictor,
        prompts: Sequence[Any],
        *,
        keep_special: bool | None,
        **options: Any,
    ) -> list[str]: ...

    def log_probabilities(
        self, predictor: Predictor, pairs: Pairs, *, special: bool | None, **options: Any
    ) -> list[float]: ...


@runtime_checkable
class Translates(Protocol):
    def translate(
        self, predictor: Predictor, texts: Sequence[str], n: int, **options: Any
    ) -> list[list[Candidate]]: ...

    def evaluate_pairs(
        self,
        predictor: Predictor,
        pairs: Pairs,
        *,
        tokenize: str | None,
        metric: str | None,
        **options: Any,
    ) -> Metrics: ...


@runtime_checkable
class Classifies(Protocol):
    def classify(self, predictor: Predictor, texts: Sequence[Any]) -> list[Any]: ...


@runtime_checkable
class Tags(Protocol):
    def tag(self, predictor: Predictor, texts: Sequence[Any]) -> list[list[Entity]]: ...


@runtime_checkable
class Answers(Protocol):
    def answer(
        self, predictor: Predictor, pairs: Pairs, *, no_answer: bool | None
    ) -> list[Answer]: ...


@runtime_checkable
class FillsMasks(Protocol):
    def fill_mask(self, predictor: Predictor, text: str, count: int) -> list[Guess]: ...


@runtime_checkable
class HasOutputs(Protocol):
    """An exported program gives these, in place of the encoder's output."""

    def outputs(self, model: Encoder, tokens: Tokens) -> Array: ...


def predicts(task: Task) -> bool:
    return type(task).predict is not Task.predict


def evaluates(task: Task) -> bool:
    return type(task).evaluate is not Task.evaluate


def evaluates_files(task: Task) -> bool:
    return evaluates(task) or type(task).evaluate_file is not Task.evaluate_file
