"""Reads subword tokens as text, by the marks of SentencePiece, WordPiece or byte-level BPE."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_SPECIAL = re.compile(r"</?\w+>|\[[A-Z]+\]")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE shows a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Reading(NamedTuple):
    labels: list[str]
    """For each token. One that goes on with a word starts with a dot."""
    word_of: list[int]
    words: list[str]


def read(tokens: Sequence[str]) -> Reading:
    """Tokens without any mark are words already.

    >>> read(["▁Sch", "nee", ".", "</s>"])
    Reading(labels=['Sch', '·nee', '.', '</s>'], word_of=[0, 0, 1, 2], words=['Schnee', '.', '</s>'])
    """
    tokens = list(map(str, tokens))
    texts, shares = _texts(_as_bytes(tokens))
    labels, word_of, words, previous = [], [], list[str](), ""
    for text, share in zip(texts, shares, strict=True):
        joins = bool(words) and (share > 1 or not previous or _continues(previous, text))
        if not joins:
            words.append("")
        if share <= 1:
            words[-1] += text.strip(" ")
        label = text.strip(" ") or "␣"
        labels.append(f"{label}·{share}" if share else "·" * (joins and bool(previous)) + label)
        word_of.append(len(words) - 1)
        previous = text.strip(" ")
    return Reading(labels, word_of, [word or "␣" for word in words])


def is_special(token: str) -> bool:
    return bool(_SPECIAL.fullmatch(token))


def _as_bytes(tokens: list[str]) -> list[bytes]:
    """With a space before each token that starts a word."""
    sentence_piece = any("▁" in token or _BYTE.fullmatch(token) for token in tokens)
    byte_level = any(token.startswith("Ġ") for token in tokens) or any(
        re.search("[\u0100-\u0143]", token) for token in tokens if tokens[0] == "<s>"
    )

    def convert(token: str) -> bytes:
        if byte := _BYTE.fullmatch(token):
            return bytes.fromhex(byte[1])
        if is_special(token):
            return f" {token}".encode()
        if sentence_piece:
            return token.replace("▁", " ").encode()
        if byte_level and set(token) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in token)
        return (token[2:] if token.startswith("##") and token[2:] else f" {token}").encode()

    return [convert(token) for token in tokens]


def _texts(pieces: list[bytes]) -> tuple[list[str], list[int]]:
    """Tokens that split a character all get its text, and are numbered from 1; the others get 0."""
    texts, shares, start = list[str](), list[int](), 0
    while start < len(pieces):
        sizes = range(1, min(8, len(pieces) - start) + 1)
        joined = {n: b"".join(pieces[start : start + n]).decode(errors="replace") for n in sizes}
        size = next((n for n in sizes if "\ufffd" not in joined[n]), 1)
        texts += [joined[size]] * size
        shares += range(1, size + 1) if size > 1 else [0]
        start += size
    return texts, shares


def _continues(previous: str, text: str) -> bool:
    """Punctuation stands alone, and so does a token of a script without spaces."""
    ends = previous[-1] + text[:1]
    return all(
        unicodedata.category(c)[0] in "LMN" and unicodedata.east_asian_width(c) != "W" for c in ends
    )
