"""Texts through an encoder-decoder: into its tokens, through a search, and back into texts."""

import dataclasses
import heapq
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from attn_jax.data import Tokenizer
from attn_jax.data.examples import placeholders
from attn_jax.data.examples.glossary import occurrences
from attn_jax.data.tokenizers.base import end_tokens
from attn_jax.data.tokenizers.sentences import join_sentences
from attn_jax.inference import terms
from attn_jax.inference.alignment import Question, aligned
from attn_jax.inference.choosing import expected_chrf
from attn_jax.inference.generation import Output, Request, before_stop
from attn_jax.inference.parts import parts_of, without_instruction
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.sides import encode_side

# Whatever any reader could take for the end of a line.
LINE_BREAKS = dict.fromkeys(map(ord, "\0\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"), " ")


class Candidate(NamedTuple):
    """An output, and its log-probability; from beam search, divided by the length penalty.

    From minimum Bayes risk decoding, the score is its mean chrF against the samples.
    """

    text: str
    score: float


Found = list[list[Candidate]]
"""Each text's candidates, best first."""


def translate(predictor: Predictor, texts: Sequence[str], request: Request) -> Found:
    """A blank text has one candidate, which is empty."""
    parts = [parts_of(predictor, text, request) for text in texts]
    predictor = _for(predictor, [place for place, own in enumerate(parts) for _ in own])
    found = iter(_with_placeholders(predictor, [*itertools.chain(*parts)], request))
    return [_joined([next(found) for _ in own], request) for own in parts]


def _with_placeholders(predictor: Predictor, texts: Sequence[str], request: Request) -> Found:
    """Where a model does not keep them by itself, it translates the plain text, and they are put back."""
    found = _with_terms(predictor, texts, request)
    failed = [
        place
        for place, text in enumerate(texts)
        if request.placeholders and placeholders.found_in(text)
        if not all(placeholders.are_kept(text, each.text) for each in found[place])
    ]
    plain = {place: placeholders.taken_out(texts[place]) for place in failed}
    for place, (text, marks) in list(plain.items()):
        stand_ins = sum(end - start for _, (start, end), _ in marks)
        if sum(map(str.isalnum, without_instruction(text)[1])) <= stand_ins:  # nothing to translate
            found[place] = [Candidate(without_instruction(texts[place])[1].strip(), 0.0)]
            del plain[place]
    again = _with_terms(_for(predictor, list(plain)), [text for text, _ in plain.values()], request)
    questions = [
        Question(text, each.text, placeholders.anchors(text, marks))
        for (text, marks), own in zip(plain.values(), again, strict=True)
        for each in own
    ]
    answers = zip(questions, aligned(predictor, questions, request), strict=True)
    for (place, (text, marks)), own in zip(plain.items(), again, strict=True):
        found[place] = [
            each._replace(
                text=placeholders.put_back(text, marks, each.text, _copies(*next(answers)))
            )
            for each in own
        ]
    return found


def _copies(question: Question, places: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Words that the output has copied need no alignment."""
    words = (question.source[start:end].strip() for start, end in question.spans)
    copied = (occurrences(each, question.output) if each else [] for each in words)
    return [own[0] if len(own) == 1 else place for own, place in zip(copied, places, strict=True)]


def _with_terms(predictor: Predictor, texts: Sequence[str], request: Request) -> Found:
    """A search can make a model write a term, but not in place of its own word. Then that is replaced."""
    found = _written(predictor, texts, request)
    if (glossary := request.glossary) is None:
        return found
    every = (list(glossary.found_in(terms.translatable(text, request))) for text in texts)
    bound = {n: met for n, met in enumerate(every) if met}
    free = _written(
        _for(predictor, list(bound)),
        [texts[n] for n in bound],
        dataclasses.replace(request, glossary=None),
    )
    spans = {n: [terms.compound(texts[n], span) for span, _ in met] for n, met in bound.items()}
    questions = [
        Question(texts[place], each.text, spans[place])
        for place, own in zip(bound, free, strict=True)
        for each in own
    ]
    answers = map(terms.own_words, questions, aligned(predictor, questions, request))
    for place, own in zip(bound, free, strict=True):
        targets, words = [term for _, term in bound[place]], [next(answers) for _ in own]
        if terms.has_own_words(found[place][0].text, own[0].text, words[0], targets):
            found[place] = [
                each._replace(text=terms.replaced(each.text, at, targets))
                for each, at in zip(own, words, strict=True)
            ]
    return found


def _written(predictor: Predictor, texts: Sequence[str], request: Request) -> Found:
    if not texts:
        return []
    sources = encode_side(
        predictor, texts, prefix=request.prefix, tag=request.tags.source, special=request.special
    )
    places = [place for place in range(len(texts)) for _ in range(request.samples)]
    given = [texts[place] for place in places], [sources[place] for place in places]
    written, found = terms.generate_with_terms(_for(predictor, places), *given, request), Found()
    for place, source in enumerate(sources):
        own = written[place * request.samples : (place + 1) * request.samples]
        found.append(_candidates(predictor.tokenizer, source, [*itertools.chain(*own)], request))
        if request.mbr:
            scores = expected_chrf([each.text for each in found[-1]])
            found[-1] = _best(itertools.starmap(Candidate, scores.items()), request.outputs)
    return found


def _joined(parts: Found, request: Request) -> list[Candidate]:
    """The best ways to choose a candidate for each part, by the sum of their scores. Samples go in turn."""
    best, samples = (
        parts[0] if parts else [Candidate("", 0.0)],
        request.samples > 1 and not request.mbr,
    )
    for candidates in parts[1:]:
        pairs = (
            zip(best, itertools.cycle(candidates))
            if samples
            else itertools.product(best, candidates)
        )
        longer = [Candidate(join_sentences([a.text, b.text]), a.score + b.score) for a, b in pairs]
        best = longer if samples else _best(longer, request.outputs)
    return _best(best, request.outputs)


def _best(candidates: Any, count: int) -> list[Candidate]:
    return heapq.nlargest(count, candidates, key=lambda candidate: candidate.score)


def _for(predictor: Predictor, places: Sequence[int]) -> Predictor:
    """For texts that come of those at these places."""
    return dataclasses.replace(predictor, numbers=[predictor.numbers[place] for place in places])


def _candidates(
    tokenizer: Tokenizer, source: list[int], outputs: Sequence[Output], request: Request
) -> list[Candidate]:
    keep, ends = request.keep_special, end_tokens(request.decode, tokenizer)
    if keep is None:  # without them, nothing would say which gap a span fills
        keep = not set(source).isdisjoint(tokenizer.sentinels)
    decode = tokenizer.decode_special if keep else tokenizer.decode

    def text(ids: list[int]) -> str:
        ids = ids[len(request.tags.target) : -1 if ids[-1] in ends else None]
        unframed = itertools.dropwhile(tokenizer.translation_frame.before.__contains__, ids)
        whole = before_stop(decode(list(unframed)), request.decode)
        return whole.translate(LINE_BREAKS if request.one_line else {})

    return [Candidate(text(ids), score) for ids, score in outputs]
