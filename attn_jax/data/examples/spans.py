"""Where each token lies in the user's text, and which tokens make a word.

Version 1 of `tokenizers` gives no offsets, so they are found here, in one way for every vocabulary:
a text is encoded from space to space, and each part's tokens are laid along its letters.
"""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from attn_jax.data.tokenizers import Tokenizer

Span = tuple[int, int]
_PARTS = re.compile(r"[ \t\r\n]*[^ \t\r\n]+|[ \t\r\n]+")
# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between their words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002ffff]"
)
_MOST_BYTE_TOKENS = 12  # that are joined in search of a whole character
_MOST_UNMATCHED = 200  # letters that are passed over in search of a token's own


class Word(NamedTuple):
    """The places of its `first` and `last` token, and its offsets in the text."""

    first: int
    last: int
    start: int
    end: int


class Located(NamedTuple):
    """A text's tokens and its words. White space may be a token, and is in no word."""

    ids: list[int]
    words: list[Word]


class _Part(NamedTuple):
    text: str
    """With the spaces before it."""
    follows: bool
    """Whether a word comes before it."""


def locate(tokenizer: Tokenizer, texts: Sequence[str | Sequence[str]]) -> list[Located]:
    """A string's offsets count characters, and its words end at spaces and punctuation, as BERT's do.

    A list of words keeps them, and its offsets count words.
    """
    parted = [_parts(text) for text in texts]
    tokens = _encoded(tokenizer, {part for parts in parted for part in parts})
    words_in = functools.cache(lambda part: _words(tokenizer, part.text, tokens[part]))
    found = []
    for text, parts in zip(texts, parted, strict=True):
        ids, words, at = list[int](), list[Word](), 0
        for number, part in enumerate(parts):
            before = len(ids)
            if isinstance(text, str):
                ids += tokens[part]
                words += [
                    Word(before + first, before + last, at + start, at + end)
                    for first, last, start, end in words_in(part)
                ]
            else:
                ids += tokens[part] or [tokenizer.unknown]  # or it would have no place for its tag
                words.append(Word(before, len(ids) - 1, number, number + 1))
            at += len(part.text)
        found.append(Located(ids, words))
    return found


def _parts(text: str | Sequence[str]) -> list[_Part]:
    if isinstance(text, str):
        return [_Part(part, place > 0) for place, part in enumerate(_PARTS.findall(text))]
    return [_Part(" " * (place > 0) + word.strip(), place > 0) for place, word in enumerate(text)]


def _encoded(tokenizer: Tokenizer, parts: Iterable[_Part]) -> dict[_Part, list[int]]:
    """A part that follows a word is encoded after one, as it would be in its text."""
    parts, (word,) = list(parts), tokenizer.encode(["a"])
    encoded = tokenizer.encode(["a" * part.follows + part.text for part in parts])
    return {part: ids[len(word) * part.follows :] for part, ids in zip(parts, encoded, strict=True)}


def _words(tokenizer: Tokenizer, part: str, ids: list[int]) -> list[Word]:
    words, space = list[Word](), None
    for places, printed, (start, end) in _laid_out(tokenizer, part, ids):
        if start == end:  # a space that is a token of its own still begins the word after it
            space = places[0] if printed in ("", " ") else None
            continue
        glued = tokenizer.pieces([ids[places[0]]])[0] == f"##{printed}"
        if words and (glued or not _parts_words(part[words[-1].end - 1 : start + 1], "PS")):
            words[-1] = words[-1]._replace(last=places[-1], end=end)
        else:
            first = places[0] if space is None or printed[:1] == " " else space
            words.append(Word(first, places[-1], start, end))
        space = None
    return words


def _laid_out(tokenizer: Tokenizer, part: str, ids: list[int]) -> Iterator[tuple[range, str, Span]]:
    """The places, the text and the span of each token, or of each run of bytes that prints as one."""
    owners = [at for at, character in enumerate(part) for _ in _folded(character)]
    letters, runs, done = _folded(part), list(_printed(tokenizer, ids)), 0
    for index, (places, printed) in enumerate(runs):
        start = done
        if printed is not None:
            own = _folded(printed)
            start = max(done, letters.find(own, done, done + len(own) + _MOST_UNMATCHED))
            done = min(start + len(own), len(letters))
        else:
            done = _end_of_unknown(part, owners, letters, start, runs[index + 1 : index + 3])
        if start >= done:
            yield places, printed or "", (0, 0)
            continue
        end = owners[done - 1] + 1
        while end < len(part) and unicodedata.category(part[end]) == "Mn":
            end += 1
        yield places, printed or "", (owners[start], end)


def _end_of_unknown(
    part: str, owners: list[int], letters: str, start: int, later: list[tuple[range, str | None]]
) -> int:
    """It reaches to the next token's letters; if that is unknown too, to the end of a word."""
    if not later:
        return len(letters)
    if (following := _folded(later[0][1] or "")) and (
        end := letters.find(following, start + 1)
    ) > 0:
        return end
    pairs = enumerate(itertools.pairwise(owners[start : start + _MOST_UNMATCHED]), start + 1)
    return next(
        (end for end, (a, b) in pairs if a < b and _parts_words(part[a : b + 1], "P")), len(letters)
    )


def _printed(tokenizer: Tokenizer, ids: list[int]) -> Iterator[tuple[range, str | None]]:
    """What each token adds to a text; None for an unknown one."""
    (word,), place = tokenizer.encode(["a"]), 0
    before = len(tokenizer.decode(word))
    while place < len(ids):
        for end in range(place + 1, min(place + _MOST_BYTE_TOKENS, len(ids)) + 1):
            text = tokenizer.decode(word + ids[place:end])[before:]
            if not text.endswith("\ufffd"):
                break
        yield range(place, end), None if ids[place] in tokenizer.special else text
        place = end


@functools.lru_cache(maxsize=2**16)
def _folded(text: str) -> str:
    """Without what a vocabulary may change or drop: case, accents, spaces and control characters."""
    letters = unicodedata.normalize("NFKD", text).casefold()
    dropped = ("Mn", "Cc", "Cf", "Zs", "Zl", "Zp")
    return "".join(c for c in letters if unicodedata.category(c) not in dropped and c != "\ufffd")


def _parts_words(joint: str, categories: str) -> bool:
    """Whether a word ends within these characters. Those of Unicode's `categories` stand alone."""
    return len(joint) > 1 and any(
        c.isspace()
        or c in string.punctuation
        or unicodedata.category(c)[0] in categories
        or _UNSPACED.match(c)
        for c in joint
    )
