"""What span corruption and denoising share: a row is a window of text, spoiled, and what restores it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.batching.noising import Noised
from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers.base import start_token
from attn_jax.inference.batches import bucket
from attn_jax.inference.likelihood import Batch, pair_batch
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Transformer
from attn_jax.ops.device import device_of
from attn_jax.tasks.base import Metrics, blank_tokens
from attn_jax.tasks.encoder_decoder.text_to_text import TextToText
from attn_jax.tasks.running_text import RunningText
from attn_jax.training.gradients import Loss


class NoisedText(RunningText, TextToText):
    """A subclass defines `window`, `target_length` and `noised`."""

    @classmethod
    def from_huggingface(cls, config: Any, head: Any) -> TaskConfig | None:
        return None  # Transformers does not record it, so an import translates

    @property
    def means_special(self) -> bool:
        return True

    def target_length(self, tokenizer: Tokenizer | None) -> int:
        """A plan has no tokenizer, and gets a length that would suit any."""
        raise NotImplementedError

    def noised(self, tokenizer: Tokenizer, text: np.ndarray, seed: Sequence[int]) -> Noised:
        raise NotImplementedError

    def batch(self, rows: np.ndarray) -> Batch:
        seeds = [(self.config.train.seed, row, 2) for row in rows.tolist()]
        return self._rows(self.tokenizer, list(self.windows(rows)), seeds, len(rows))[0]

    def blank(self) -> Batch:
        target = blank_tokens(self.target_length(getattr(self, "tokenizer", None)))
        return Batch(blank_tokens(self.data.row_length), target, target.ids)

    def losses(self, model: Transformer, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        real = batch.target.segments != 0
        return {self.settings.kind: Loss(model.loss(*batch, key=key), real.sum())}

    def measure(self, predictor: Predictor, tokens: Int[np.ndarray, " tokens"]) -> Metrics:
        """The noise is the same every time. `mask_*` is over the hidden tokens alone."""
        window, mesh = self.window(predictor.tokenizer), predictor.mesh
        starts, sums = range(0, len(tokens), window), np.zeros((3, 2))
        height = mesh.size * max(1, device_of(mesh).inference_tokens // self.data.row_length)
        height = min(height, bucket(len(starts)))
        for first in range(0, len(starts), height):
            own = starts[first : first + height]
            texts = [tokens[start : start + window].astype(np.int32) for start in own]
            batch, hidden = self._rows(predictor.tokenizer, texts, [(at,) for at in own], height)
            losses = predictor.call(_losses, batch)
            unigrams = (
                [] if self._unigram_losses is None else self._unigram_losses[batch.labels[hidden]]
            )
            parts = (losses[batch.target.segments != 0], losses[hidden], unigrams)
            sums += [(np.sum(part, dtype=float), len(part)) for part in parts]
        means = zip(("loss", "mask_loss", "mask_unigram_loss"), sums.tolist(), strict=True)
        return {name: total / count for name, (total, count) in means if count} | {
            "tokens": len(tokens)
        }

    def _rows(
        self, tokenizer: Tokenizer, texts: Sequence[np.ndarray], seeds: Sequence[Any], height: int
    ) -> tuple[Batch, Bool[np.ndarray, "rows target"]]:
        """A row for each text, and which of its labels are hidden from the source."""
        frame, numbers = tokenizer.translation_frame, np.arange(len(texts))
        noised = [
            self.noised(tokenizer, text, seed) for text, seed in zip(texts, seeds, strict=True)
        ]
        sides = [Sequences.of([frame.around(each[n].tolist()) for each in noised]) for n in (0, 1)]
        rows = Rows(height, self.data.row_length, numbers, numbers, 0 * numbers)
        hidden = np.zeros((height, length := self.target_length(tokenizer)), bool)
        for row, each in zip(hidden, noised, strict=False):
            row[len(frame.before) :][: len(each.hidden)] = each.hidden
        start = start_token(self.config.decode, tokenizer)
        return pair_batch(rows, sides, start, length), hidden


def _losses(model: Transformer, batch: Batch) -> Float[Array, "batch target"]:
    return ops.cross_entropy(model(batch.source, batch.target), batch.labels)
