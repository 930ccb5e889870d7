"""What every kind of tokenizer offers."""

import abc
import functools
import hashlib
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attn_jax.config import DecodeConfig

SENTINEL = "<extra_id_{}>"


class Frame(NamedTuple):
    """The special tokens around one text, or around and between two: [CLS] a [SEP] b [SEP]."""

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]

    def around(self, first: Sequence[int], second: Sequence[int] | None = None) -> list[int]:
        if second is None:
            return [*self.before, *first, *self.after]
        return [*self.before, *first, *self.between, *second, *self.after]


class Tokenizer(abc.ABC):
    """A vocabulary. Text that spells a special token stays text, unless a call says otherwise."""

    size: int
    start: int
    """What a decoder is given first, unless `decode.start_token` is set."""
    end: int
    mask: int | None
    unknown: int
    """What stands for a word that has no tokens; the end token where the vocabulary has no such thing."""
    special: frozenset[int]
    unwritable: tuple[int, ...] = ()
    """Tokens that no text encodes to, and so no output should hold."""
    encoder_frame: Frame
    """For an encoder with a head on it."""
    translation_frame: Frame
    """For each side of an encoder-decoder."""
    files: dict[str, bytes]
    """All that `load_tokenizer` needs, by file name."""

    @abc.abstractmethod
    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        """Each text's tokens, with no frame. A few vocabularies split a `target` differently."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of these tokens. Special tokens print as nothing."""

    @abc.abstractmethod
    def decode_special(self, ids: Sequence[int]) -> str:
        """As `decode`, but special tokens are spelled out, as Transformers spells them."""

    @abc.abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token as the vocabulary spells it."""

    @property
    def before_prompt(self) -> tuple[int, ...]:
        """What a causal model reads before a text."""
        return self.translation_frame.before

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """The reverse of `pieces`."""
        return dict(zip(self.pieces(range(self.size)), range(self.size), strict=True))

    @functools.cached_property
    def sentinels(self) -> tuple[int, ...]:
        """T5's `<extra_id_0>`, `<extra_id_1>` and so on, which in mT5 are ordinary pieces."""
        names = map(SENTINEL.format, itertools.count())
        found = (self.ids.get(name, self.ids.get(f"▁{name}", -1)) for name in names)
        return tuple(itertools.takewhile(lambda token: token >= 0, found))

    def encode_prompts(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        """As `encode`, but markers such as T5's `<extra_id_0>` become their special tokens."""
        encoded = self.encode(texts, target=target)
        for index, text in enumerate(texts):
            if len(parts := self.markers.split(text)) > 1:
                between = self.encode([part.strip() for part in parts[::2]], target=target)
                marks = [[self._marker_ids[name]] for name in parts[1::2]]
                encoded[index] = [*itertools.chain(*map(operator.add, between, [*marks, []]))]
        return encoded

    def encode_separated(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode`, but an encoder's separator, such as `[SEP]`, becomes that token."""
        parted = [text.split(self.pieces([self.end])[0]) for text in texts]
        encoded = iter(self.encode([part for parts in parted for part in parts]))
        return [[t for _ in parts for t in (self.end, *next(encoded))][1:] for parts in parted]

    def spelled_markers(self, texts: Iterable[str]) -> list[str]:
        """For each text that spells a special token, the first that it spells."""
        return [found[0] for found in map(self.markers.search, texts) if found]

    @functools.cached_property
    def _marker_ids(self) -> dict[str, int]:
        return dict(zip(self.pieces(sorted(self.special)), sorted(self.special), strict=True))

    @functools.cached_property
    def markers(self) -> re.Pattern[str]:
        """Finds the spelling of any special token."""
        names = sorted(self._marker_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names))})")

    def encode_masked(self, text: str) -> list[int] | None:
        """None unless the text has one `[MASK]` or `<mask>`, which stands for the space before it too."""
        parts = text.replace("<mask>", "[MASK]").split("[MASK]")
        if len(parts) != 2 or self.mask is None:
            return None
        before, after = parts
        # After a word, so that `after` is split as it would be in the middle of a text.
        head, word, tail = self.encode_separated([before.rstrip(), "a", f"a{after}"])
        tail = tail[len(word) :] if tail[: len(word)] == word else self.encode_separated([after])[0]
        return [*head, self.mask, *tail]

    def fits(self, vocab_size: int) -> bool:
        """Whether an embedding table this long will do. Some lack only an unused mask token."""
        return all(token == self.mask for token in range(vocab_size, self.size))

    @functools.cached_property
    def blank(self) -> tuple[int, ...]:
        """The tokens that print as nothing or as white space."""
        return tuple(token for token in range(self.size) if not self.decode([token]).strip())

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(self.files[name] for name in sorted(self.files))).hexdigest()


def end_tokens(decode: DecodeConfig, tokenizer: Tokenizer) -> tuple[int, ...]:
    return decode.end_tokens or (tokenizer.end,)


def start_token(decode: DecodeConfig, tokenizer: Tokenizer) -> int:
    return tokenizer.start if decode.start_token is None else decode.start_token


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of what both start with."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))
