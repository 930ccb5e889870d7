"""Texts through an encoder-decoder: into its tokens, through a search, and back into texts."""

import dataclasses
import heapq
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from attn_jax.data import Tokenizer
from attn_jax.data.tokenizers import unicode_forms
from attn_jax.data.tokenizers.base import end_tokens
from attn_jax.data.tokenizers.sentences import join_sentences, split_sentences
from attn_jax.errors import UserError
from attn_jax.inference.generation import Output, Request
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.terms import generate_with_terms

# Whatever any reader could take for the end of a line.
LINE_BREAKS = dict.fromkeys(map(ord, "\0\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"), " ")
# What tells a model which language to write, and so must come before each sentence.
_INSTRUCTION = re.compile(r"\s*(?:(?:>>\S+?<<|translate \w+ to \w+:)\s*)*")


class Candidate(NamedTuple):
    """An output, and its log-probability; from beam search, divided by the length penalty."""

    text: str
    score: float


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


def translate(
    predictor: Predictor, texts: Sequence[str], request: Request
) -> list[list[Candidate]]:
    """Each text's candidates, best first. A blank text has one, which is empty."""
    parts = [parts_of(text, request) for text in texts]
    numbers = [number for number, own in zip(predictor.numbers, parts, strict=False) for _ in own]
    predictor, flat = dataclasses.replace(predictor, numbers=numbers), [*itertools.chain(*parts)]
    sources = encode_side(
        predictor, flat, prefix=request.prefix, tag=request.tags.source, special=request.special
    )
    written = generate_with_terms(predictor, flat, sources, request)
    found = (
        _candidates(predictor.tokenizer, source, outputs, request)
        for source, outputs in zip(sources, written, strict=True)
    )
    return [_joined([next(found) for _ in own], request.strategy.outputs) for own in parts]


def parts_of(text: str, request: Request) -> list[str]:
    """What is translated apart: the text's sentences, or all of it. A blank text has no part."""
    if request.split_in is None or not text.strip():
        return [text] if text.strip() else []
    instruction = _INSTRUCTION.match(text)
    assert instruction is not None
    found = split_sentences(text[instruction.end() :], request.split_in)
    return [instruction[0].lstrip() + each for each in found] if len(found) > 1 else [text]


def _joined(sentences: Sequence[list[Candidate]], n: int) -> list[Candidate]:
    """The `n` best ways to choose a candidate for each sentence, by the sum of their scores."""
    best = sentences[0] if sentences else [Candidate("", 0.0)]
    for candidates in sentences[1:]:
        longer = (
            Candidate(join_sentences([start.text, end.text]), start.score + end.score)
            for start, end in itertools.product(best, candidates)
        )
        best = heapq.nlargest(n, longer, key=lambda candidate: candidate.score)
    return best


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
        return decode(list(unframed)).translate(LINE_BREAKS if request.one_line else {})

    return [Candidate(text(ids), score) for ids, score in outputs]
