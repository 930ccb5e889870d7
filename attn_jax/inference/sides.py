"""Texts as the source or the target of an encoder-decoder."""

from collections.abc import Sequence

from attn_jax.data.tokenizers import unicode_forms
from attn_jax.errors import UserError
from attn_jax.inference.predictor import Predictor


def encode_side(
    predictor: Predictor,
    texts: Sequence[str],
    *,
    prefix: str = "",
    tag: Sequence[int] = (),
    target: bool = False,
    special: bool = False,
) -> list[list[int]]:
    """Texts as the model takes them: framed, and within its limit."""
    tokenizer, frame = predictor.tokenizer, predictor.tokenizer.translation_frame
    texts = unicode_forms.as_known(tokenizer, texts, target=target)
    if special:
        encoded = tokenizer.encode_prompts([prefix + text for text in texts], target=target)
        if any(max(ids, default=0) >= (predictor.config.model.vocab_size or 0) for ids in encoded):
            raise UserError("This model has no mask token. Take it out of the prompt.")
    else:
        encoded = tokenizer.encode([prefix + text.strip() for text in texts], target=target)
    limit, reserved = predictor.config.model.max_length, len(frame.around(tag))
    lengths = (len(ids) + reserved for ids in encoded)
    predictor.check_lengths(lengths, what="Target" if target else "Text")
    return [frame.around([*tag, *ids[: limit - reserved]]) for ids in encoded]
