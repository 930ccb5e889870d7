"""Text that looks like what a model knows, but is made of other characters."""

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence

from attn_jax.data.tokenizers import Tokenizer
from attn_jax.data.tokenizers.sentence_piece import SentencePieceTokenizer

_KNOWN_COST = 1.2
_UNKNOWN_COST = 10  # an unknown token may stand for a whole word
_PARTS_OF_LETTERS = re.compile("[\u0300-\u036f\u1100-\u11ff\u3099\u309a]")

_plain_spaces = functools.partial(re.compile("[\xa0\u2000-\u200a\u202f\u205f]").sub, " ")
_visible = functools.partial(re.compile("[\xad\u200b\u2060\ufeff]").sub, "")
_decomposed = functools.partial(unicodedata.normalize, "NFD")


def _composed(text: str) -> str:
    other = unicodedata.normalize("NFC", text)
    return other if len(other) < len(text) else text  # NFC also swaps some single characters


def canonical(text: str) -> str:
    """One spelling for texts that look the same, for a metric to compare them by.

    >>> canonical("Ba\\u0308\\xadren") == "Bären"
    True
    """
    return unicodedata.normalize("NFC", _visible(text))


def as_known(tokenizer: Tokenizer, texts: Sequence[str], *, target: bool = False) -> list[str]:
    """Each text with its accents, spaces and soft hyphens in the form that the vocabulary has.

    The vocabularies that we train are lossless, so another form would make other words. A
    `tokenizer.json` says itself how it normalises, and is followed as Transformers follows it.
    """
    known = list(texts)
    for convert in _conversions(tokenizer):
        for place, text in enumerate(known):
            differs = not text.isascii() and (other := convert(text)) != text
            if differs and _knows_better(tokenizer, other, text, target):
                known[place] = other
    return known


@functools.lru_cache(maxsize=4)
def _conversions(tokenizer: Tokenizer) -> list[Callable[[str], str]]:
    if not isinstance(tokenizer, SentencePieceTokenizer):
        return []
    # Most text has composed accents, and need not be tried both ways on most vocabularies.
    decomposes = _PARTS_OF_LETTERS.search("".join(tokenizer.ids))
    return [_plain_spaces, _visible, _composed, *([_decomposed] if decomposes else [])]


def _knows_better(tokenizer: Tokenizer, other: str, given: str, target: bool) -> bool:
    """Whether the other form takes fewer tokens, which it does not if the tokenizer normalises."""

    def measure(text: str) -> tuple[int, set[str]]:
        """The number of tokens, and the characters that have none of their own."""
        (ids,) = tokenizer.encode([text], target=target)
        cost = sum(_UNKNOWN_COST if token in tokenizer.special else 1 for token in ids)
        return cost, set(text) - set("".join(tokenizer.pieces(ids)))

    (cost, spelled), (other_cost, other_spelled) = measure(given), measure(other)
    if any(map(unicodedata.combining, other_spelled - spelled)):
        return False  # it lacks the other form no less
    # A character that has a token may cost that one, but the words around it must stay whole. A
    # source loses nothing by a plain space, where a target would, as French does by its typography.
    known = set(given) - set(other) - spelled if target or len(other) != len(given) else ()
    return cost > other_cost + _KNOWN_COST * sum(map(given.count, known))
