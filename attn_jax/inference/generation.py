"""From a request and sources in tokens, to outputs in tokens."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from attn_jax.config import DecodeConfig
from attn_jax.data.directions import Tags
from attn_jax.data.glossary import Glossary
from attn_jax.data.tokenizers.base import start_token
from attn_jax.decoding import Beam, Greedy, Rules, Sampling
from attn_jax.decoding.constrained import Constrained
from attn_jax.decoding.loop import Strategy
from attn_jax.errors import UserError
from attn_jax.inference.left_kernels import for_steps
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.queues import Search, Sentence, decode_all
from attn_jax.inference.shortlist import shortlisted
from attn_jax.models import Decoder

_ODD = 0x9E3779B9


class Output(NamedTuple):
    ids: list[int]
    score: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """How to write."""

    strategy: Strategy
    decode: DecodeConfig
    prefix: str = ""
    tags: Tags = Tags()  # noqa: RUF009
    split_in: str | None = None
    """The language in which to find sentences, if each is to be translated apart."""
    special: bool = False
    """Whether a text that spells a special token means it."""
    keep_special: bool = False
    never_blank: bool = True
    batch_size: int | None = None
    seed: int = 0
    glossary: Glossary | None = None
    one_shape: bool = False
    """Whether to compile one program for these sources, whatever the model writes for them."""


def search_request(decode: DecodeConfig, n: int, given: Mapping[str, Any], **rest: Any) -> Request:
    """How to write `n` outputs, with those of `Options` that are `given`."""

    def pick(*names: str) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    lengths = pick("beam", "length_penalty", "max_length", "min_length")
    lengths.setdefault("beam", max(n, decode.beam))
    decode, sampling = dataclasses.replace(decode, **lengths), pick("temperature", "top_k", "top_p")
    if sampling and (given.get("beam", 1) > 1 or n > 1):
        raise UserError("Sampling gives one output, and takes no beam. Choose one or the other.")
    search: Greedy | Beam = Sampling(**sampling) if sampling else Greedy()
    if not sampling and (decode.beam, n) != (1, 1):
        search = Beam(
            decode.beam, alpha=decode.length_penalty, offset=decode.length_offset, outputs=n
        )
    if "glossary" in given:
        rest["glossary"] = Glossary(given["glossary"])
    return Request(strategy=search, decode=decode, **rest | pick("prefix", "batch_size", "seed"))


def generate(
    predictor: Predictor,
    sources: Sequence[list[int]],
    request: Request,
    *,
    lines: Sequence[int],
    terms: Sequence[Sequence[list[int]]] = (),
) -> list[list[Output]]:
    """Each source's outputs, best first. `lines` numbers the sources, and with the seed fixes samples.

    For a `Decoder` the sources are prompts, and the outputs what follows them. `terms` are each
    source's, for a constrained search.
    """
    if request.batch_size is not None and request.batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {request.batch_size}.")
    if not sources:
        return []
    predictor = for_steps(predictor, len(sources) * request.strategy.width)
    needed = {token for own in terms for term in own for token in term}
    predictor, rules, vocabulary = shortlisted(predictor, rules_for(predictor, request), needed)
    if isinstance(strategy := request.strategy, Constrained):
        joining = np.flatnonzero(np.isin(vocabulary, strategy.joining)).tolist()
        strategy = dataclasses.replace(strategy, joining=tuple(joining))
    continues = isinstance(predictor.model, Decoder)
    limit = functools.partial(output_limit, predictor, request.decode)

    def sentence(number: int, source: list[int]) -> Sentence:
        # The sentences of one line must not share their draws.
        nth = number - bisect.bisect_left(lines, lines[number])
        key = (request.seed ^ nth * _ODD) % 2**32, lines[number]
        own = [vocabulary.searchsorted(term).tolist() for term in terms[number]] if terms else []
        start = source[-1] if continues else rules.start
        return Sentence(source, start, limit(len(source)), key, own)

    search = Search(
        strategy,
        rules,
        lambda longest: limit(1 if continues else longest),
        request.batch_size,
        request.one_shape,
    )
    return [
        [
            Output(vocabulary[tokens[:length]].tolist(), float(score))
            for tokens, length, score in zip(*found, strict=True)
            if score != -math.inf
        ]
        for found in decode_all(
            predictor, list(itertools.starmap(sentence, enumerate(sources))), search
        )
    ]


def output_limit(
    predictor: Predictor, decode: DecodeConfig, source_length: Any, least: Any = min
) -> Any:
    """The most tokens to write. For an array of lengths, `least` is its library's `minimum`."""
    most = predictor.config.model.max_length
    if isinstance(predictor.model, Decoder):
        return least(decode.max_length or decode.extra_length, most + 1 - source_length)
    return least(decode.max_length or source_length + decode.extra_length, most)


def rules_for(predictor: Predictor, request: Request) -> Rules:
    tokenizer, decode = predictor.tokenizer, request.decode
    # An embedding table may have more rows than the vocabulary has tokens.
    spare = range(tokenizer.size, predictor.config.model.vocab_size or 0)
    unwritable = set(tokenizer.unwritable) - ({tokenizer.mask} if request.keep_special else set())
    return Rules(
        start=start_token(decode, tokenizer),
        end=(tokenizer.end, *decode.end_tokens)[-1],
        banned=(*sorted(unwritable), *decode.banned_tokens),
        blank=(*tokenizer.blank, *spare) if request.never_blank else None,
        min_length=decode.min_length + len(request.tags.target),
        no_repeat_ngram=decode.no_repeat_ngram,
        first=(*request.tags.target, decode.first_token)[0],
        last=decode.last_token,
    )
