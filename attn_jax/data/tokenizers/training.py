"""Trains a lossless SentencePiece vocabulary."""

import io
import random
import re
from collections.abc import Iterable, Sequence

import sentencepiece

from attn_jax import notices
from attn_jax.data.tokenizers.base import Tokenizer
from attn_jax.data.tokenizers.sentence_piece import MASK, SentencePieceTokenizer
from attn_jax.errors import UserError

_SAMPLE_CHARACTERS = 50_000_000
_LONGEST = 1000  # characters; SentencePiece skips longer texts, so they are cut into parts


def train_tokenizer(
    texts: Iterable[str], size: int, *, kind: str = "bpe", markers: Sequence[str] = ()
) -> Tokenizer:
    """A `bpe`, `unigram`, `word` or `char` vocabulary of at most `size` tokens.

    Of a large corpus, an even sample is used. What it lacks is spelled in bytes. `markers` are more
    special tokens, such as T5's `<extra_id_0>`.

    >>> tokenizer = train_tokenizer(["a cat", "a hat"], 300, kind="char")
    >>> tokenizer.decode(tokenizer.encode(["你好 </s>"])[0])
    '你好 </s>'
    """
    sample = _sample(texts)
    if not sample:
        raise UserError("There is no text to train a vocabulary on.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.9999,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            pad_id=0,
            unk_id=1,
            bos_id=2,
            eos_id=3,
            control_symbols=[MASK, *markers],
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"tokenizer.size={size} cannot hold this text's characters. Set it well above "
                f"{needed[1]}."
            ) from None
        raise UserError(f"SentencePiece could not train on this text: {error}") from None
    tokenizer = SentencePieceTokenizer(model.getvalue())
    if tokenizer.size < size and kind != "char":
        notices.say(f"The text gives {tokenizer.size:,} tokens, so the vocabulary is not {size:,}.")
    return tokenizer


def _sample(texts: Iterable[str]) -> list[str]:
    """One pass in bounded memory: whenever the sample is full, the chance of a text is halved."""
    rng, sample, chance, characters = random.Random(0), list[str](), 1.0, 0
    for text in texts:
        if rng.random() < chance and text.strip():
            sample += [text[start : start + _LONGEST] for start in range(0, len(text), _LONGEST)]
            characters += len(text)
            if characters > _SAMPLE_CHARACTERS:
                sample, chance = [text for text in sample if rng.random() < 0.5], chance / 2
                characters = sum(map(len, sample))
    return sample
