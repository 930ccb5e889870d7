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
from attn_jax.config.checks import conform
from attn_jax.config.schema import MAX_BEAM
from attn_jax.data import Tokenizer
from attn_jax.data.examples.directions import Tags
from attn_jax.data.examples.glossary import Glossary
from attn_jax.data.tokenizers.base import end_tokens, start_token
from attn_jax.decoding import Beam, Greedy, Rules, Sampling
from attn_jax.decoding.constrained import Constrained
from attn_jax.decoding.loop import Strategy
from attn_jax.errors import UserError
from attn_jax.inference.batches import without_nan
from attn_jax.inference.left_kernels import for_steps
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.queues import Search, Sentence, decode_all
from attn_jax.inference.shortlist import shortlisted
from attn_jax.models import Decoder

_ODD = 0x9E3779B9
_SAMPLING = ("temperature", "top_k", "top_p")
_FOR_MBR: dict[str, Any] = {"temperature": 0.7, "top_k": 20}
_MOST_SAMPLES = 256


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
    keep_special: bool | None = False
    """Whether outputs keep theirs. With None, those do whose source has one of T5's sentinels."""
    one_line: bool = True
    """Whether each output must be one line, and no blank one, as a translation is."""
    batch_size: int | None = None
    seed: int = 0
    glossary: Glossary | None = None
    placeholders: bool = False
    """Whether a translation must have the tags and placeholders of its source."""
    part_length: int | None = None
    """If set, a text over the model's limit is summarised in parts of so many tokens."""
    outputs: int = 1
    samples: int = 1
    """For each text."""
    mbr: bool = False
    """Whether the best samples are those most like the others, rather than the likeliest."""
    one_shape: bool = False
    """Whether to compile one program for these sources, whatever the model writes for them."""


def search_request(decode: DecodeConfig, n: int, given: Mapping[str, Any], **rest: Any) -> Request:
    """How to write `n` outputs, with those of `Options` that are `given`."""

    def pick(*names: str) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    own = pick("beam", "length_penalty", "max_length", "min_length", "stop", "repetition_penalty")
    own.setdefault("beam", max(min(n, MAX_BEAM), decode.beam))
    decode = _with_room(dataclasses.replace(decode, **own), given)
    if "glossary" in given:
        rest["glossary"] = Glossary(given["glossary"])
    rest |= pick("prefix", "batch_size", "seed")
    strategy, samples = _strategy(decode, n, given), conform(given.get("mbr", n), int, "mbr")
    if isinstance(strategy, Sampling):
        if not 1 <= n <= samples <= _MOST_SAMPLES:
            raise UserError(
                f"{n} output(s) cannot come of {samples} sample(s). Ask for 1 to {_MOST_SAMPLES} "
                "samples, and for no more outputs than that."
            )
        rest |= {"samples": samples, "mbr": "mbr" in given}
    return Request(strategy=strategy, decode=decode, outputs=n, **rest)


def _with_room(decode: DecodeConfig, given: Mapping[str, Any]) -> DecodeConfig:
    """The model's own limit on an output gives way to a call's `min_length`."""
    least = given.get("min_length", 0)
    if least > given.get("max_length", least):
        raise UserError(f"min_length={least} is over max_length={decode.max_length}.")
    most = decode.max_length and max(decode.max_length, least)
    return dataclasses.replace(
        decode, max_length=most, extra_length=max(decode.extra_length, least)
    )


def _strategy(decode: DecodeConfig, n: int, given: Mapping[str, Any]) -> Strategy:
    """A model samples if its config says so, unless the call asks for what only a search gives."""
    asked = {name: given[name] for name in _SAMPLING if name in given}
    usual = {name: value for name in _SAMPLING if (value := getattr(decode, name)) is not None}
    searches = n != 1 or given.keys() & {"beam", "length_penalty", "glossary"}
    if "mbr" in given and not asked:
        asked = usual or _FOR_MBR
    if asked or (usual and given.get("sample", True) and not searches):
        if "glossary" in given:
            raise UserError("A glossary needs beam search, and cannot go with sampling.")
        if given.get("beam", 1) > 1 or "length_penalty" in given:
            raise UserError("Sampling takes no beam or length penalty. Choose one or the other.")
        return Sampling(**usual | asked)
    if "seed" in given:
        raise UserError("A seed is for sampling. Give a temperature, top_k or top_p with it.")
    if (decode.beam, n) != (1, 1):
        return Beam(
            decode.beam, alpha=decode.length_penalty, offset=decode.length_offset, outputs=n
        )
    if "length_penalty" in given and "glossary" not in given:
        raise UserError("Greedy search has no length penalty. Give a beam of 2 or more with it.")
    return Greedy()


def generate(
    predictor: Predictor,
    sources: Sequence[list[int]],
    request: Request,
    *,
    terms: Sequence[Sequence[list[int]]] = (),
) -> list[list[Output]]:
    """Each source's outputs, best first. The predictor's `numbers` and the seed fix samples.

    For a `Decoder` the sources are prompts, and the outputs what follows them. `terms` are each
    source's, for a constrained search.
    """
    if request.batch_size is not None and request.batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {request.batch_size}.")
    if unsupported := request.decode.unsupported:
        raise UserError(
            f"This model writes with {', '.join(unsupported)}, which attn-jax cannot follow. To write "
            "without, export it, and set unsupported = [] under [decode] in the export's config.toml."
        )
    if not sources:
        return []
    predictor = for_steps(predictor, len(sources) * request.strategy.width)
    needed = {token for own in terms for term in own for token in term}
    predictor, rules, vocabulary = shortlisted(predictor, rules_for(predictor, request), needed)
    if isinstance(strategy := request.strategy, Constrained):
        joining = np.flatnonzero(np.isin(vocabulary, strategy.joining)).tolist()
        strategy = dataclasses.replace(strategy, joining=tuple(joining))
    continues = isinstance(predictor.model, Decoder)
    limit, lines = functools.partial(output_limit, predictor, request.decode), predictor.numbers
    owed = [sum(map(len, own)) for own in terms] or [0] * len(sources)

    def room(length: int, owed: int) -> int:
        """Terms may lengthen an output. A `max_length` gives way only where it cannot hold them."""
        usual, frame = limit(length), 1 + (rules.first is not None)
        if not owed or (request.decode.max_length and owed + frame <= usual):
            return usual
        return min(usual + owed + frame, predictor.config.model.max_length)

    def sentence(number: int, source: list[int]) -> Sentence:
        # The sentences of one line must not share their draws.
        nth = number - bisect.bisect_left(lines, lines[number], hi=number)
        key = (request.seed ^ nth * _ODD) % 2**32, lines[number]
        own = [vocabulary.searchsorted(term).tolist() for term in terms[number]] if terms else []
        start = source[-1] if continues else rules.start
        return Sentence(source, start, room(len(source), owed[number]), key, own)

    search = Search(
        strategy,
        rules,
        lambda longest: room(1 if continues else longest, max(owed)),
        request.batch_size,
        request.one_shape,
    )
    sentences = list(itertools.starmap(sentence, enumerate(sources)))
    written = [
        [
            Output(vocabulary[tokens[:length]].tolist(), float(score))
            for tokens, length, score in zip(*found[:2], without_nan(found.scores), strict=True)
            if score != -math.inf
        ]
        for found in decode_all(predictor, sentences, search)
    ]
    if not all(written):
        raise UserError(
            f"Text {lines[written.index([])]} has no output that keeps to all that is asked. Give "
            "it fewer glossary terms, a larger shortlist, or fewer limits in decode.*."
        )
    return written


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
    ends = end_tokens(decode, tokenizer)
    return Rules(
        start=start_token(decode, tokenizer),
        end=ends,
        banned=(*sorted(unwritable.difference(ends)), *decode.banned_tokens),
        blank=(*tokenizer.blank, *spare) if request.one_line else None,
        min_length=decode.min_length + len(request.tags.target),
        no_repeat_ngram=decode.no_repeat_ngram,
        repetition_penalty=decode.repetition_penalty,
        stops=_usual_spellings(tokenizer, decode.stop),
        first=(*request.tags.target, decode.first_token)[0],
        last=decode.last_token,
    )


def before_stop(text: str, decode: DecodeConfig) -> str:
    """The search only ends early on the usual tokens of a stop string. This finds it in any."""
    return text[: min((at for stop in decode.stop if (at := text.find(stop)) >= 0), default=None)]


def _usual_spellings(tokenizer: Tokenizer, stops: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """In tokens: at a word's end, before a word, and after a space."""
    found = set[tuple[int, ...]]()
    for stop in stops:
        word, *texts = tokenizer.encode(["a", f"a{stop}", f"a {stop}", f"a{stop}a"], target=True)
        runs = [ids[len(word) :] for ids in (*texts[:2], texts[2][:-1]) if ids[: len(word)] == word]
        start = len(tokenizer.decode(word))
        found |= {tuple(ids) for ids in runs if stop in tokenizer.decode(word + ids)[start:]}
    return tuple(sorted(found))
