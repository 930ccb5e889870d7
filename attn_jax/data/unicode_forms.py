"""Warns of text that looks like what a model knows, but is made of other characters."""

import functools
import itertools
import re
import unicodedata
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from attn_jax.data.splits import Split
from attn_jax.data.tokenizers import Tokenizer

_COMPARED = 200  # texts that are tokenised both ways
_TRAINING_SAMPLE = 20_000
_RARE = 0.01
_KNOWN_COST = 1.2
_UNKNOWN_COST = 10  # an unknown token may stand for a whole word


class _Form(NamedTuple):
    name: str
    convert: Callable[[str], str]
    """To the text that looks the same."""
    cure: str


def _composed(text: str) -> str:
    other = unicodedata.normalize("NFC", text)
    return other if len(other) < len(text) else text  # NFC also swaps some single characters


_SPACES = _Form(
    "no-break or other unusual spaces",
    functools.partial(re.compile("[\xa0\u2000-\u200a\u202f\u205f]").sub, " "),
    "Replace them with plain spaces",
)
_FORMS = (
    _SPACES,
    _Form(
        "soft hyphens or zero-width spaces",
        functools.partial(re.compile("[\xad\u200b\u2060\ufeff]").sub, ""),
        "Delete them",
    ),
    _Form(
        "decomposed accents (Unicode NFD)",
        _composed,
        'Compose them, as unicodedata.normalize("NFC", text) does',
    ),
    _Form(
        "composed accents (Unicode NFC)",
        functools.partial(unicodedata.normalize, "NFD"),
        'Decompose them, as unicodedata.normalize("NFD", text) does',
    ),
)
# Python's own memory of warnings is wiped whenever any library touches their filters.
_said = weakref.WeakKeyDictionary[Tokenizer, dict[_Form, set[int]]]()


def check_inputs(
    tokenizer: Tokenizer, texts: Sequence[str], name: str = "the input", *, first_line: int = 1
) -> None:
    """A stream, whose later parts have a `first_line` above 1, is warned of once."""
    for form in _FORMS:
        found = _having(form, texts, first_line)
        told = first_line > 1 and form in _said.get(tokenizer, {})
        if found and not told and _vocabulary_lacks(tokenizer, form, found.values()):
            _warn(tokenizer, form, found, len(texts), name, "the vocabulary lacks")


def check_pairs(
    tokenizer: Tokenizer,
    pairs: Sequence[Sequence[str]],
    files: Sequence[object] = (),
    *,
    outputs: Sequence[str] = (),
) -> None:
    """`files` is one for each side, or one for both."""
    first, last = (f" in {files[0]}", f" in {files[-1]}") if files else ("", "")
    check_inputs(tokenizer, [pair[0] for pair in pairs], f"the sources{first}")
    _check_references(tokenizer, [pair[1] for pair in pairs], f"the references{last}", outputs)


def check_training(tokenizer: Tokenizer, split: Split, *, fields: int | None = None) -> None:
    """Its start stands for a corpus, and what is rare in it does no harm."""
    records = [record[:fields] for record in itertools.islice(split, _TRAINING_SAMPLE)]
    files = " and ".join(map(str, split.files)) or split.name
    name = f"the start of {files}" if len(records) == _TRAINING_SAMPLE else files
    texts = [" ".join(record) for record in records]
    for form in _FORMS:
        found = _having(form, texts)
        if len(found) > _RARE * len(texts) and _vocabulary_lacks(tokenizer, form, found.values()):
            _warn(tokenizer, form, found, len(texts), name, "the vocabulary lacks")


def _check_references(
    tokenizer: Tokenizer, references: Sequence[str], name: str, outputs: Sequence[str]
) -> None:
    for form in _FORMS:
        found = _having(form, references)
        if not found or (form is _SPACES and len(found) < _RARE * len(references)):
            continue  # BLEU splits at any space, so a few change nothing
        if _outputs_lack(form, found.values(), outputs):
            _warn(tokenizer, form, found, len(references), name, "the translations lack")
        elif _vocabulary_lacks(tokenizer, form, found.values(), target=True):
            _warn(tokenizer, form, found, len(references), name, "the vocabulary lacks")


def _having(form: _Form, texts: Sequence[str], first_line: int = 1) -> dict[int, str]:
    lines = enumerate(map(str.strip, texts), first_line)
    return {line: text for line, text in lines if not text.isascii() and form.convert(text) != text}


def _vocabulary_lacks(
    tokenizer: Tokenizer, form: _Form, texts: Iterable[str], *, target: bool = False
) -> bool:
    """Whether the other form takes fewer tokens, which it does not if the tokenizer normalises."""
    given = list(itertools.islice(texts, _COMPARED))
    others = list(map(form.convert, given))

    def measure(texts: list[str]) -> tuple[int, set[str]]:
        """The number of tokens, and the characters that have none of their own."""
        ids = [token for each in tokenizer.encode(texts, target=target) for token in each]
        cost = sum(_UNKNOWN_COST if token in tokenizer.special else 1 for token in ids)
        return cost, set("".join(texts)) - set("".join(tokenizer.pieces(list(set(ids)))))

    cost, spelled = measure(given)
    other_cost, other_spelled = measure(others)
    if any(map(unicodedata.combining, other_spelled - spelled)):
        return False  # it lacks the other form no less
    # A character that has a token may cost that one, but the words around it must stay whole.
    known = set("".join(given)) - set("".join(others)) - spelled
    return cost > other_cost + _KNOWN_COST * sum(map("".join(given).count, known))


def _outputs_lack(form: _Form, references: Iterable[str], outputs: Sequence[str]) -> bool:
    """Whether they never have this form, yet have some of the references' words in the other."""
    words = {word for text in references for word in text.split()}
    converted = set(map(form.convert, words)) - words
    return not _having(form, outputs) and any(converted.intersection(o.split()) for o in outputs)


def _warn(
    tokenizer: Tokenizer, form: _Form, found: dict[int, str], total: int, name: str, lack: str
) -> None:
    said, texts = _said.setdefault(tokenizer, {}).setdefault(form, set()), hash((*found.values(),))
    if texts not in said:
        said.add(texts)
        warnings.warn(
            f"{len(found):,} of {total:,} line(s) of {name} have {form.name}, which {lack}; the "
            f"first is number {min(found):,}. Their words count as other words. {form.cure}.",
            stacklevel=3,
        )
