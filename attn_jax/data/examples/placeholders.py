"""Tags and placeholders, such as `<b>`, `{name}` and `%s`: out of a source, and into its translation."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attn_jax.data.examples.glossary import UNSPACED, word_spans

Span = tuple[int, int]
_TAG = r"</?\d+/?>|</?[A-Za-z][\w:.-]*(?:\s+[\w:-]+(?:=(?:\"[^\"]*\"|'[^']*'|[^\s<>]+?))?)*\s*/?>"
_BRACES = r"\{\{[^{}]*\}\}|[$%]?\{[\w.\[\]$-]*(?:[:!][^{}\s]*)?\}"
_PRINTF = r"(?<![\d%])%(?:\d+\$|\(\w+\))?[-+0#]?\d*(?:\.\d+)?l{0,2}[sdifu@](?![A-Za-z\d])"
_ANY = re.compile(f"(?P<tag>{_TAG})|{_BRACES}|{_PRINTF}")
_BY_ORDER = re.compile(r"\{(:[^{}]*)?\}|%[^$({]*")  # a program fills these in from left to right
_NUMBERS = {"n", "num", "number", "count", "total", "amount", "size"}
_BREAK = re.compile(r"</?(br|p|li|div|td|tr|h\d)\b", re.IGNORECASE)
# Words that a model writes in a placeholder's stead, since it may never have seen a brace.
_NAMES = ("Tom", "Anna", "Paul", "Maria", "David", "Laura", "Peter", "Nina", "Martin", "Sara")


class Mark(NamedTuple):
    text: str
    span: Span
    """In the plain source: of a placeholder's stand-in, or the empty one where a tag stood."""
    partner: int | None = None
    """For a tag of a pair, the other's place among the marks."""


def found_in(text: str) -> list[str]:
    return [found[0] for found in _ANY.finditer(text)]


def blanked(text: str) -> str:
    """Of the same length, and without the words that are inside them."""
    return _ANY.sub(lambda found: "\0" * len(found[0]), text)


def are_kept(source: str, output: str) -> bool:
    """Each as often, with tags still in their pairs, and with those that have no name in their order."""
    before, after = found_in(source), found_in(output)
    ordered = [list(filter(_BY_ORDER.fullmatch, each)) for each in (before, after)]
    same = collections.Counter(before) == collections.Counter(after) and ordered[0] == ordered[1]
    return same and len(_partners(before)) == len(_partners(after))


def taken_out(source: str) -> tuple[str, list[Mark]]:
    """The source without its tags, and with a stand-in for each placeholder."""
    names, numbers = (
        (word for word in words if word not in source)
        for words in (itertools.chain(_NAMES, map("Tom{}".format, itertools.count(2))), _numbers())
    )
    plain, marks, end, partners = "", list[Mark](), 0, _partners(found_in(source))
    for found in _ANY.finditer(source):
        plain += source[end : found.start()].lstrip(" " if plain[-1:] in ("", " ") else "")
        word = "" if found["tag"] else next(numbers if _is_number(found[0]) else names)
        if (word or _BREAK.match(found[0])) and _is_spaced(plain[-1:]):
            plain += " "
        marks.append(Mark(found[0], (len(plain), len(plain + word)), partners.get(len(marks))))
        plain, end = (
            plain + word + " " * (bool(word) and _is_spaced(source[found.end() :][:1])),
            found.end(),
        )
    return plain + source[end:].lstrip(" " if plain[-1:] in ("", " ") else ""), marks


def anchors(plain: str, marks: Sequence[Mark]) -> list[Span]:
    """For each mark, the source's words whose translation says where it goes."""
    words, found = word_spans(plain), []
    for mark in marks:
        start, end = mark.span
        if mark.partner is not None:
            start, end = sorted((start, marks[mark.partner].span[0]))
        elif start == end:
            start, end = next((word for word in words if word[1] > start), (start, end))
        found.append((start, end))
    return found


def put_back(plain: str, marks: Sequence[Mark], output: str, places: Sequence[Span]) -> str:
    """`places` are those of the `anchors` in the output. An empty one is where nothing answers to it."""
    spans = list[Span]()
    for number, (mark, (start, end)) in enumerate(zip(marks, places, strict=True)):
        if mark.span[0] < mark.span[1]:
            is_taken = any(a < end and start < b for a, b in spans)
            spans.append((end, end) if is_taken else (start, end))
            continue
        closes = mark.partner is not None and mark.partner < number
        at = end if closes else start
        at = (
            0
            if not plain[: mark.span[0]].strip() and not closes and _is_whole(plain, marks, mark)
            else at
        )
        at = (
            len(output)
            if not plain[mark.span[0] :].strip() and _is_whole(plain, marks, mark)
            else at
        )
        spans.append((at, at))
    for order in (sorted(range(len(marks)), key=lambda n: (spans[n][0], n)), range(len(marks))):
        result = _spliced(
            output, sorted(spans, key=lambda span: span[0]), [marks[n] for n in order]
        )
        if are_kept("\0".join(mark.text for mark in marks), result):
            return result
    return " ".join([_ANY.sub("", output), *(mark.text for mark in marks)]).strip()


def _is_whole(plain: str, marks: Sequence[Mark], mark: Mark) -> bool:
    """Whether it stands alone, or its pair holds all of the text."""
    if mark.partner is None:
        return True
    start, end = sorted((mark.span[0], marks[mark.partner].span[0]))
    return not (plain[:start] + plain[end:]).strip()


def _spliced(output: str, spans: Sequence[Span], marks: Sequence[Mark]) -> str:
    result, done, is_open = "", 0, False
    for (start, end), mark in zip(spans, marks, strict=True):
        between = _ANY.sub("", output[done:start])
        result += " " * (is_open and _is_spaced(between[:1])) + between
        is_word = mark.span[0] < mark.span[1]
        result += " " * (is_word and (_is_spaced(result[-1:]) or (is_open and not between)))
        result, done, is_open = (
            result + mark.text,
            max(done, start, end),
            is_word or (is_open and not between),
        )
    rest = _ANY.sub("", output[done:])
    return result + " " * (is_open and _is_spaced(rest[:1])) + rest


def _is_spaced(character: str) -> bool:
    """Whether a word that touched it would run into it."""
    return character.isalnum() and not UNSPACED.match(character)


def _is_number(placeholder: str) -> bool:
    """By its format, or by a word of its name, as in `{file_count}` or `{numFiles}`."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", placeholder)}
    return bool(re.fullmatch("%.*[difu]", placeholder) or words & _NUMBERS)


def _numbers() -> Iterator[str]:
    return map(str, itertools.count(3))


def _partners(marks: Sequence[str]) -> dict[int, int]:
    """The places of tags that open and close each other, with no other pair across them."""
    found, waiting = dict[int, int](), list[tuple[str, int]]()
    for place, mark in enumerate(marks):
        if not (tag := re.match(r"<(/?)([\w:.-]+)", mark)) or mark.endswith("/>"):
            continue
        names = [name for name, _ in waiting]
        if not tag[1]:
            waiting.append((tag[2], place))
        elif tag[2] in names:
            depth = len(names) - 1 - names[::-1].index(tag[2])
            found |= {place: waiting[depth][1], waiting[depth][1]: place}
            del waiting[depth:]
    return found
