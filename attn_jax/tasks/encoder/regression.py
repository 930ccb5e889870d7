"""A number for a text, or for a pair of texts: a similarity, a rating, or a reranker's score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, PRNGKeyArray

from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.examples import SCORED
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference.batches import places_in
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.heads import ClassificationHead
from attn_jax.tasks.base import Heads, Metrics, blank_tokens, register_task
from attn_jax.tasks.encoder.base import (
    TEXT_HEADS,
    TEXT_KEYS,
    TextTask,
    held_places,
    text_logits,
    text_outputs,
)
from attn_jax.tasks.metrics import measures
from attn_jax.training.gradients import Loss


class Batch(NamedTuple):
    tokens: Tokens
    numbers: Float[AnyArray, "batch places"]


@register_task("regression")
class Regression(TextTask):
    roles = SCORED
    reads = TEXT_KEYS
    huggingface_heads: ClassVar[Heads] = TEXT_HEADS

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        is_label = config.get("problem_type") == "multi_label_classification"
        return TaskConfig() if text_outputs(config, head) == 1 and not is_label else None

    @classmethod
    def to_huggingface(cls, settings: TaskConfig) -> dict[str, Any]:
        return {
            "problem_type": "regression",
            "id2label": {0: "LABEL_0"},
            # Or sentence-transformers' CrossEncoder would put the score through a sigmoid.
            "sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"},
        }

    def prepare(self, tokenizer: Tokenizer) -> str:
        def as_bits(number: float) -> list[int] | None:  # the cache holds whole numbers
            return None if math.isnan(number) else [int(np.float32(number).view(np.int32))]

        self.check_examples(split := self.open_training())
        bits, fingerprint = self.pack_texts(tokenizer, split, as_bits, "scored")
        self._bits = bits.ids
        return fingerprint

    def head(self, rngs: nnx.Rngs) -> ClassificationHead:
        return ClassificationHead(self.config.model, self.settings, 1, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed, tokens = self.placed(rows)
        bits = placed.table(self._bits[placed.examples], places_in(placed.length))
        return Batch(tokens, bits.view(np.float32))

    def blank(self) -> Batch:
        length = self.data.row_length
        return Batch(blank_tokens(length, typed=True), np.zeros((1, places_in(length)), np.float32))

    def losses(self, model: Encoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        errors = text_logits(model, batch.tokens, name=self.name, key=key)[..., 0] - batch.numbers
        counted = held_places(batch.tokens)
        return {"regression": Loss(jnp.where(counted, errors**2, 0).sum(), counted.sum())}

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """`loss` is the mean squared error."""
        records = self.examples_of(split)
        guesses = np.array(self.predict(predictor, [record[:-1] for record in records]))
        truth = np.array([record[-1] for record in records])
        return measures.correlations(guesses, truth) | {
            "loss": float(np.mean((guesses - truth) ** 2)),
            "sentences": len(records),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics.get("spearman", -metrics["loss"])

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[float]:
        return predictor.per_text(texts, text_logits, name=self.name)[:, 0].tolist()

    def examples_of(self, split: Split) -> list[Any]:
        if not (scored := [r for r in super().examples_of(split) if not math.isnan(r[-1])]):
            raise UserError(f"{split.name} has no row with a number.")
        return scored

    def notes_on(self, split: Split) -> list[str]:
        left = sum(math.isnan(record[-1]) for record in split)
        return [f"{split.name}: left out {left:,} row(s) that have no number."] * bool(left)
