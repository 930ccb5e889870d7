"""What the diagnostic tasks share: rows of symbols that are generated, with a few targets in each."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.data import Tokenizer
from attn_jax.data.batching.sampling import uniform
from attn_jax.data.files.splits import MissingSplit, spellings
from attn_jax.errors import UserError
from attn_jax.inference.batches import without_nan
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Decoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.tasks.base import Metrics, Task, blank_tokens
from attn_jax.training.gradients import Loss

BLANK = -1
"""In a row of symbols: the token that says nothing."""
_BLANK_WORD = "."
_SCORED_ROWS, _SCORED_TOKENS_AT_ONCE = 1024, 2**13
_TRAINING, _VALIDATION, _TEST = range(3)  # streams of random numbers, so no two splits share rows


class Batch(NamedTuple):
    tokens: Tokens
    places: Int[AnyArray, "batch targets"]
    """Where a prediction counts."""
    labels: Int[AnyArray, "batch targets"]


class Diagnostic(Task):
    """A subclass makes rows of symbols out of random numbers. Symbol n is the word "n"."""

    needs_decoder, needs_encoder, separable = True, False, True
    difficulty: ClassVar[str]
    """The key of `task` that says how many targets a row has."""
    tokens_a_target: ClassVar[int]
    """A row needs at least so many."""

    def generate_rows(
        self, noise: Float[np.ndarray, "rows draws"]
    ) -> tuple[
        Int[np.ndarray, "rows length"],
        Int[np.ndarray, "rows targets"],
        Int[np.ndarray, "rows targets"],
    ]:
        """Symbols, the places of the targets, and their symbols, from `task.symbols + length` draws."""
        raise NotImplementedError

    @property
    def targets(self) -> int:
        return int(getattr(self.settings, self.difficulty))

    def check_settings(self) -> None:
        if self.data.path or self.data.tfds or self.data.corpus:
            raise UserError(
                f"The task {self.settings.kind} generates its own rows. Leave out data.path, "
                "data.tfds and data.corpus."
            )
        if self.data.row_length < (needed := self.targets * self.tokens_a_target):
            raise UserError(
                f"task.{self.difficulty}={self.targets} needs a data.row_length of {needed} or "
                f"more, and it is {self.data.row_length}."
            )

    def texts(self) -> Iterable[str]:
        return [*map(str, range(self.settings.symbols)), _BLANK_WORD]

    def digest(self, split: str) -> str:
        sizes = self.settings.symbols, self.targets, self.data.row_length
        return f"{self.settings.kind} {sizes} {split}"

    def prepare(self, tokenizer: Tokenizer) -> str:
        self.tokenizer, self._ids = tokenizer, self._token_ids(tokenizer)
        return self.digest("train")

    def check_split(self, split: str) -> None:
        if split not in (*spellings("val"), "test"):
            raise MissingSplit(f"The task {self.settings.kind} has val and test, and no {split}.")

    def batch(self, rows: Int[np.ndarray, " rows"]) -> Batch:
        return self._batch(self._ids, rows, _TRAINING, self.config.train.seed)

    def blank(self) -> Batch:
        zeros = np.zeros((1, self.targets), np.int32)
        return Batch(blank_tokens(self.data.row_length), zeros, zeros)

    def losses(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        real = batch.tokens.segments[:, :1] != 0
        losses = ops.cross_entropy(_logits(model, batch, key), jnp.where(real, batch.labels, -1))
        return {self.settings.kind: Loss(losses.sum(), real.sum() * self.targets)}

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        """On the same rows for every seed. `exact` is the share of rows without any mistake."""
        self.check_split(split)
        ids, stream = (
            self._token_ids(predictor.tokenizer),
            _TEST if split == "test" else _VALIDATION,
        )
        parts = min(_SCORED_ROWS, -(-_SCORED_ROWS * self.data.row_length // _SCORED_TOKENS_AT_ONCE))
        found = [
            predictor.call(_scores, self._batch(ids, rows, stream, 0))
            for rows in np.array_split(np.arange(_SCORED_ROWS), parts)
        ]
        losses, right = map(np.concatenate, zip(*found, strict=True))
        return {
            "accuracy": float(right.mean()),
            "exact": float(right.all(axis=1).mean()),
            "loss": float(without_nan(losses).mean()),
            "targets": right.size,
        }

    def evaluate_file(self, predictor: Predictor, path: Any, **options: Any) -> Metrics:
        raise UserError(f"The task {self.settings.kind} generates its own rows, and reads no file.")

    def score(self, metrics: Metrics) -> float:
        return metrics["accuracy"]

    def _token_ids(self, tokenizer: Tokenizer) -> Int[np.ndarray, " symbols"]:
        """With the blank's last."""
        encoded = tokenizer.encode(list(self.texts()))
        if any(len(ids) != 1 for ids in encoded):
            raise UserError(
                f"task.symbols={self.settings.symbols} needs a token for each number below that. Set "
                f"tokenizer.kind=word and tokenizer.size={self.settings.symbols + 262}."
            )
        return np.array(encoded, np.int32)[:, 0]

    def _batch(self, ids: np.ndarray, rows: np.ndarray, stream: int, seed: int) -> Batch:
        draws = self.settings.symbols + self.data.row_length
        noise = np.stack([uniform([stream, seed, row], draws) for row in rows.tolist()])
        symbols, places, labels = self.generate_rows(noise)
        ones: Any = np.ones(symbols.shape, np.int32)
        tokens = Tokens(ids[symbols], ones, ones.cumsum(axis=1, dtype=np.int32) - 1)  # type: ignore[arg-type]
        return Batch(tokens, places.astype(np.int32), ids[labels])


def _logits(
    model: Decoder, batch: Batch, key: PRNGKeyArray | None
) -> Float[Array, "batch targets vocab"]:
    """Only at the targets: elsewhere they would be most of a small model's arithmetic."""
    outputs = model.decode(batch.tokens, key=key)
    return model.logits(jnp.take_along_axis(outputs, batch.places[..., None], axis=1))


def _scores(
    model: Decoder, batch: Batch
) -> tuple[Float[Array, "batch targets"], Bool[Array, "batch targets"]]:
    logits = _logits(model, batch, None)
    return ops.cross_entropy(logits, batch.labels), logits.argmax(axis=-1) == batch.labels
