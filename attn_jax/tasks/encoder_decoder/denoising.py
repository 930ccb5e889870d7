"""BART's pre-training (Lewis et al., 2020): the decoder restores a text that is shuffled and masked."""

import functools
import re
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Bool

from attn_jax.data import Tokenizer
from attn_jax.data.batching.noising import Noised, infill
from attn_jax.errors import UserError
from attn_jax.tasks.base import Heads, register_task
from attn_jax.tasks.encoder_decoder.noised_text import NoisedText
from attn_jax.tasks.encoder_decoder.translation import Translation
from attn_jax.tasks.running_text import WRITING_KEYS

_RATE = 0.3
_SENTENCE_END = re.compile(r"""\W*([.!?。！？؟।]["'”’)]*\s*|\n\s*)""")


@register_task("denoising")
class Denoising(NoisedText):
    reads = ("task.noise", "task.span_length", "task.shuffle_sentences", *WRITING_KEYS)
    huggingface_heads: ClassVar[Heads] = Translation.huggingface_heads

    def window(self, tokenizer: Tokenizer) -> int:
        if tokenizer.mask is None or tokenizer.mask >= (self.config.model.vocab_size or 0):
            raise UserError(
                "Denoising needs a <mask> token, and this model has none. Start from one that has, "
                "such as facebook/bart-base, or choose task.kind=span_corruption for T5."
            )
        return self.data.row_length - len(tokenizer.translation_frame.around([]))

    def target_length(self, tokenizer: Tokenizer | None) -> int:
        return self.data.row_length

    def noised(self, tokenizer: Tokenizer, text: np.ndarray, seed: Sequence[int]) -> Noised:
        assert tokenizer.mask is not None
        settings = self.settings
        ends = _ends_sentence(tokenizer) if settings.shuffle_sentences else None
        rate = settings.noise or _RATE
        return infill(text, tokenizer.mask, rate, settings.span_length, seed, ends_sentence=ends)


@functools.lru_cache(maxsize=2)
def _ends_sentence(tokenizer: Tokenizer) -> Bool[np.ndarray, " vocab"]:
    texts = (tokenizer.decode([token]) for token in range(tokenizer.size))
    return np.array([bool(_SENTENCE_END.fullmatch(text)) for text in texts])
