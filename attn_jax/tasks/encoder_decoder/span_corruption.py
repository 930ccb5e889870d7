"""T5's pre-training (Raffel et al., 2020): sentinels stand for spans, and the decoder writes those."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from attn_jax.data import Tokenizer
from attn_jax.data.batching.noising import Noised, corrupt_spans, span_counts
from attn_jax.data.tokenizers.base import SENTINEL
from attn_jax.errors import UserError
from attn_jax.tasks.base import Heads, register_task
from attn_jax.tasks.encoder_decoder.noised_text import NoisedText
from attn_jax.tasks.encoder_decoder.translation import Translation
from attn_jax.tasks.running_text import WRITING_KEYS

_RATE, _SENTINELS = 0.15, 100
_LONGEST_FRAME = 2  # tokens around a text


@register_task("span_corruption")
class SpanCorruption(NoisedText):
    reads = ("task.noise", "task.span_length", *WRITING_KEYS)
    huggingface_heads: ClassVar[Heads] = Translation.huggingface_heads

    def markers(self) -> list[str]:
        spans = self._counts(self._longest(self.data.row_length))[1]
        return list(map(SENTINEL.format, range(max(_SENTINELS, spans + 1))))

    def window(self, tokenizer: Tokenizer) -> int:
        """As many tokens as fill a row, once their spans have given way."""
        window = self._longest(self.data.row_length - len(tokenizer.translation_frame.around([])))
        if (needed := self._counts(window)[1] + 1) > (there := len(tokenizer.sentinels)):
            cure = (
                "Lower data.row_length." if there else "Start from T5, or train a vocabulary anew."
            )
            raise UserError(
                f"Span corruption needs {needed} sentinels, from {SENTINEL.format(0)} on, and this "
                f"vocabulary has {there}. {cure}"
            )
        return window

    def target_length(self, tokenizer: Tokenizer | None) -> int:
        if tokenizer is None:
            window, frame = self._longest(self.data.row_length), _LONGEST_FRAME
        else:
            window, frame = self.window(tokenizer), len(tokenizer.translation_frame.around([]))
        needed = sum(self._counts(window)) + 1 + frame
        if needed > self.config.model.max_length:
            raise UserError(
                f"With task.noise={self.settings.noise}, a target has {needed} tokens, which is over "
                f"model.max_length={self.config.model.max_length}. Lower the noise, or data.row_length."
            )
        return -(-needed // 8) * 8

    def noised(self, tokenizer: Tokenizer, text: np.ndarray, seed: Sequence[int]) -> Noised:
        rate = self.settings.noise or _RATE
        return corrupt_spans(text, tokenizer.sentinels, rate, self.settings.span_length, seed)

    def _counts(self, length: int) -> tuple[int, int]:
        return span_counts(length, self.settings.noise or _RATE, self.settings.span_length)

    def _longest(self, room: int) -> int:
        """Of the texts that fit in `room` tokens, with all shorter ones."""
        length = room
        while length + 1 - (counts := self._counts(length + 1))[0] + counts[1] <= room:
            length += 1
        return length
