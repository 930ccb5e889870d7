"""Texts through an encoder-decoder: into its tokens, through a search, and back into texts."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from attn_jax import notices
from attn_jax.data import Tokenizer, unicode_forms
from attn_jax.data.sentences import join_sentences, split_sentences
from attn_jax.errors import UserError
from attn_jax.inference.batches import warn_of_cut
from attn_jax.inference.generation import Output, Request
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.terms import generate_with_terms

# Whatever any reader could take for the end of a line.
LINE_BREAKS = dict.fromkeys(map(ord, "\0\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"), " ")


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
    lines: Sequence[int] | None = None,
) -> list[list[int]]:
    """Texts as the model takes them: framed, and within its limit. Warnings name their `lines`."""
    tokenizer, frame = predictor.tokenizer, predictor.tokenizer.translation_frame
    if special:
        encoded = tokenizer.encode_prompts([prefix + text for text in texts], target=target)
        if any(max(ids, default=0) >= (predictor.config.model.vocab_size or 0) for ids in encoded):
            raise UserError("This model has no mask token. Take it out of the prompt.")
    else:
        encoded = tokenizer.encode([prefix + text.strip() for text in texts], target=target)
    limit, reserved = predictor.config.model.max_length, len(frame.around(tag))
    for line, ids in zip(lines or range(1, len(texts) + 1), encoded, strict=True):
        if len(ids) + reserved > limit:
            warn_of_cut(line, len(ids) + reserved, limit)
    return [frame.around([*tag, *ids[: limit - reserved]]) for ids in encoded]


def translate(
    predictor: Predictor,
    texts: Sequence[str],
    request: Request,
    *,
    first_line: int = 1,
) -> list[list[Candidate]]:
    """Each text's candidates, each on one line. A blank text has one, which is empty."""
    unicode_forms.check_inputs(predictor.tokenizer, texts, first_line=first_line)
    parts, lines = list[str](), list[int]()
    for line, text in enumerate(texts, first_line):
        own = [text] if request.split_in is None else _sentences(text, request.split_in)
        parts += own if text.strip() else []
        lines += [line] * (len(parts) - len(lines))
    sources = encode_side(
        predictor,
        parts,
        prefix=request.prefix,
        tag=request.tags.source,
        special=request.special,
        lines=lines,
    )
    candidates = [[Candidate("", 0.0)] for _ in texts]
    written = [
        [Output(ids[len(request.tags.target) :], score) for ids, score in outputs]
        for outputs in generate_with_terms(predictor, parts, sources, request, lines=lines)
    ]
    if request.special and not request.keep_special:
        _note_dropped(predictor.tokenizer, written)
    found = zip(lines, written, strict=True)
    for line, group in itertools.groupby(found, lambda each: each[0]):
        sentences = [_candidates(predictor.tokenizer, outputs, request) for _, outputs in group]
        best, scores = zip(*(each[0] for each in sentences), strict=True)
        joined = [Candidate(join_sentences(best), sum(scores))]
        candidates[line - first_line] = sentences[0] if len(sentences) == 1 else joined
    return candidates


def _sentences(text: str, language: str) -> list[str]:
    """A tag such as `>>fr<<`, which chooses a multilingual model's language, goes with each."""
    tag = re.match(r"\s*(?:>>\S+?<<\s*)*", text)
    assert tag is not None
    found = split_sentences(text[tag.end() :], language) or [""]
    return [tag[0].lstrip() + sentence for sentence in found]


def _candidates(
    tokenizer: Tokenizer, outputs: Sequence[Output], request: Request
) -> list[Candidate]:
    decode = tokenizer.decode_special if request.keep_special else tokenizer.decode
    found = [
        Candidate(decode(_unframed(tokenizer, ids)).translate(LINE_BREAKS), score)
        for ids, score in outputs
    ]
    return found or [Candidate("", -math.inf)]


def _unframed(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    frame = tokenizer.translation_frame
    ids = ids[:-1] if ids[-1:] == [tokenizer.end] else ids
    return list(itertools.dropwhile(frame.before.__contains__, ids))


def _note_dropped(tokenizer: Tokenizer, written: Sequence[Sequence[Output]]) -> None:
    best = (_unframed(tokenizer, outputs[0].ids) for outputs in written if outputs)
    if found := [marks for ids in best if (marks := [t for t in ids if t in tokenizer.special])]:
        notices.say(
            f"{len(found):,} output(s) had special tokens, such as {tokenizer.pieces(found[0])[0]}, "
            "which are left out. To keep them, pass keep_special=True."
        )
