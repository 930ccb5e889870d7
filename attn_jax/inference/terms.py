"""Translations that keep to a glossary."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence

from attn_jax.data import Tokenizer
from attn_jax.data.examples import placeholders
from attn_jax.data.examples.glossary import UNSPACED, occurrences
from attn_jax.decoding.constrained import Constrained
from attn_jax.errors import UserError
from attn_jax.inference.alignment import Question, Span
from attn_jax.inference.generation import Output, Request, generate
from attn_jax.inference.predictor import Predictor

_NARROWEST_BEAM = 8  # it is shared among prefixes that have written more and less of the terms
# Without it, a length penalty makes it cheapest to translate as ever, and list the terms after that.
_AFTERTHOUGHT = 30.0
_STEM = 4  # letters that the forms of a word are taken to share
_MOST_TERMS, _LONGEST_TERM = 32, 32  # in a sentence; in tokens


def translatable(text: str, request: Request) -> str:
    """Where terms are looked for: not in `{user}` or `<a href="dog.html">`, if those are kept."""
    return placeholders.blanked(text) if request.placeholders else text


def generate_with_terms(
    predictor: Predictor,
    texts: Sequence[str],
    sources: Sequence[list[int]],
    request: Request,
) -> list[list[Output]]:
    """As `generate`, which is all that a text without terms gets."""
    if request.glossary is None:
        return generate(predictor, sources, request)
    terms = [request.glossary.applying(translatable(text, request)) for text in texts]
    tokenizer = predictor.tokenizer
    spelled = {term: _tokens(tokenizer, term) for term in set().union(*terms)}
    for number, own in zip(predictor.numbers, terms, strict=False):
        if len(own) > _MOST_TERMS:
            raise UserError(
                f"Text {number} has {len(own)} of the glossary's terms in one sentence, and the "
                f"limit is {_MOST_TERMS}. Split it."
            )
    strategy = Constrained(
        max(_NARROWEST_BEAM, request.strategy.width),
        alpha=request.decode.length_penalty,
        offset=request.decode.length_offset,
        outputs=request.strategy.outputs,
        joining=_joining(tokenizer) if spelled else (),
        afterthought=_AFTERTHOUGHT,
        spare=int(request.decode.last_token is not None),
    )
    found = dict[int, list[Output]]()
    for bound in (True, False):
        chosen = [n for n, own in enumerate(terms) if bool(own) == bound]
        outputs = generate(
            dataclasses.replace(predictor, numbers=[predictor.numbers[n] for n in chosen]),
            [sources[n] for n in chosen],
            dataclasses.replace(request, strategy=strategy) if bound else request,
            terms=[[spelled[term] for term in terms[n]] for n in chosen],
        )
        found.update(zip(chosen, outputs, strict=True))
    return [found[n] for n in range(len(texts))]


def compound(text: str, span: Span) -> Span:
    """With what hyphens join to it: of `t-shirt`, the first letter alone tells a model the rest."""
    words = (found.span() for found in re.finditer(r"\w+(?:-\w+)+", text))
    joined = [word for word in words if word[0] < span[1] and span[0] < word[1]]
    return min(start for start, _ in (span, *joined)), max(end for _, end in (span, *joined))


def own_words(question: Question, places: Sequence[Span]) -> list[Span]:
    """A compound of the source answers to the whole of one in the output."""
    return [
        compound(question.output, place) if "-" in question.source[start:end] else place
        for (start, end), place in zip(question.spans, places, strict=True)
    ]


def has_own_words(bound: str, free: str, places: Sequence[Span], terms: Sequence[str]) -> bool:
    """Whether an output has, beside the terms, a word like one that the `free` output has for them."""
    for term in terms:
        bound = bound.replace(term, " ")
    for (start, end), term in zip(places, terms, strict=True):
        stem = max(free[start:end].casefold().split(), key=len, default="")[:_STEM]
        elsewhere = (free[:start] + free[end:]).casefold().count(stem)
        if stem and not occurrences(term, free) and bound.casefold().count(stem) > elsewhere:
            return True
    return False


def replaced(output: str, places: Sequence[Span], terms: Sequence[str]) -> str:
    """With each term in the place of the model's own words for it. An empty place takes it in."""
    kept = [span for term in terms for span in occurrences(term, output)]
    edits = list[tuple[Span, str]]()
    for (start, end), term in zip(places, terms, strict=True):
        is_there = bool(occurrences(term, output)) or term in (done for _, done in edits)
        is_taken = any(a < end and start < b for a, b in (*kept, *(span for span, _ in edits)))
        if not ((is_taken or start == end) and is_there):
            at = max(
                [start, *(b for a, b in (*kept, *(s for s, _ in edits)) if a < end and start < b)]
            )
            edits.append(((at, at) if is_taken else (start, end), term))
    for (start, end), term in sorted(edits, reverse=True):
        before, after = output[:start], output[end:]
        spaces = (" " * (c.isalnum() and not UNSPACED.match(c)) for c in (before[-1:], after[:1]))
        output = before + term.join(spaces) + after
    return output


def _tokens(tokenizer: Tokenizer, term: str) -> list[int]:
    """As in the middle of a sentence."""
    before = "a" if UNSPACED.match(term) else "a "
    head, whole, alone = tokenizer.encode(["a", before + term, term], target=True)
    ids = whole[len(head) :] if whole[: len(head)] == head else alone
    wanted, written = (
        unicodedata.normalize("NFKC", t) for t in (term, tokenizer.decode(ids).strip())
    )
    if written != wanted:
        raise UserError(
            f"This model's vocabulary spells the glossary's {term} as {written!r}. Change the term."
        )
    if len(ids) > _LONGEST_TERM:
        raise UserError(
            f"The glossary's {term} has {len(ids)} tokens, and the limit is {_LONGEST_TERM}. Shorten it."
        )
    return ids


@functools.lru_cache(maxsize=4)
def _joining(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokens that go on with a word, by a letter, a digit or a part of one."""
    (word,) = tokenizer.encode(["a"], target=True)
    start = len(tokenizer.decode(word))

    def joins(token: int) -> bool:
        first = tokenizer.decode([*word, token])[start : start + 1]
        return (first.isalnum() or first == "\ufffd") and not UNSPACED.match(first)

    return tuple(filter(joins, range(tokenizer.size)))
