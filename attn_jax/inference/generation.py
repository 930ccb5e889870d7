"""Writes outputs for many sources: sorted by length, in batches of a few shapes."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from attn_jax.config import DecodeConfig
from attn_jax.data import Packing, Rows, Sequences
from attn_jax.data.directions import Tags
from attn_jax.data.tokenizers.base import start_token
from attn_jax.decoding import Beam, Greedy, Rules, Sampling
from attn_jax.decoding.loop import Strategy
from attn_jax.errors import UserError
from attn_jax.inference.batches import batches, bucket
from attn_jax.inference.left_kernels import for_steps
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.shortlist import shortlisted
from attn_jax.inference.stages import SMALL, Job, fewer_rows, search_batch
from attn_jax.models import Decoder, Tokens, Transformer, count_parameters
from attn_jax.ops.device import device_of
from attn_jax.parallel.mesh import whole_rows

_SHORTEST_SOURCE = 32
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
    return Request(strategy=search, decode=decode, **rest | pick("prefix", "batch_size", "seed"))


def generate(
    predictor: Predictor, sources: Sequence[list[int]], request: Request, *, lines: Sequence[int]
) -> list[list[Output]]:
    """Each source's outputs, best first. `lines` numbers the sources, and with the seed fixes samples.

    For a `Decoder` the sources are prompts, and the outputs what follows them.
    """
    if request.batch_size is not None and request.batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {request.batch_size}.")
    rules, outputs = _rules(predictor, request), dict[int, list[Output]]()
    predictor, rules, vocabulary = shortlisted(for_steps(predictor), rules)

    continues, most = isinstance(predictor.model, Decoder), predictor.config.model.max_length

    def limit(source_length: int) -> int:
        decode = request.decode
        if continues:
            return min(decode.max_length or decode.extra_length, most + 1 - source_length)
        return min(decode.max_length or source_length + decode.extra_length, most)

    staged = (
        len(sources) * request.strategy.width**0.5 * count_parameters(predictor.model)
        >= device_of(predictor.mesh).staged_from
    )
    for batch, rows, width in _batches(sources, request, predictor.mesh, staged=staged):
        lengths, limits = np.zeros((2, rows), np.int32)
        keys = np.full((rows, 2), request.seed % 2**32, np.uint32)
        for row, index in enumerate(batch):
            lengths[row], keys[row, 1] = len(sources[index]), lines[index]
            # The sentences of one line must not share their draws.
            keys[row, 0] ^= (index - bisect.bisect_left(lines, lines[index])) * _ODD % 2**32
            limits[row] = limit(len(sources[index]))
        own = [sources[index] for index in batch]
        if continues:
            memory, valid, starts = _prompts(own, rows, width)
        else:
            memory = _encode(predictor, own, rows, width, packed=staged)
            valid, starts = (
                np.arange(width) < lengths[:, None],
                np.full(rows, rules.start, np.int32),
            )
        job, longest = Job(memory, valid, starts, limits, keys), limit(1 if continues else width)
        found = search_batch(predictor, job, request.strategy, rules, longest, staged=staged)
        for index, *hypotheses in zip(batch, *found, strict=False):
            outputs[index] = [
                Output(vocabulary[tokens[:length]].tolist(), float(score))
                for tokens, length, score in zip(*hypotheses, strict=True)
                if score != -math.inf
            ]
    return [outputs[index] for index in range(len(sources))]


def _rules(predictor: Predictor, request: Request) -> Rules:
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


def _batches(
    sources: Sequence[list[int]], request: Request, mesh: Mesh, *, staged: bool
) -> Iterator[tuple[list[int], int, int]]:
    """Indices of sources, with the rows and the width to pad them to."""
    device, shards = device_of(mesh), whole_rows(1, mesh)
    order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    for width, group in itertools.groupby(
        order, lambda i: max(_SHORTEST_SOURCE, bucket(len(sources[i])))
    ):
        indices = list(group)
        fitting = shards * min(
            device.search_rows, max(1, device.search_slots // (width * request.strategy.width))
        )
        rows = request.batch_size or fitting
        while indices:
            # The last batch takes a smaller shape, from the same few that searches shrink to.
            while rows > 1 and len(indices) <= (fewer := fewer_rows(rows, request.strategy.width)):
                if rows <= SMALL and not staged and len(sources) > 1:
                    break
                rows = fewer
            yield indices[:rows], rows, width
            indices = indices[rows:]


def _prompts(prompts: list[list[int]], rows: int, width: int) -> tuple[np.ndarray, ...]:
    """All but their last tokens, which end together; where those are; and the last ones."""
    ids, valid = np.zeros((rows, width + 1), np.int32), np.zeros((rows, width + 1), bool)
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :], valid[row, -len(prompt) :] = prompt, True
    return ids[:, :-1], valid[:, :-1], ids[:, -1]


def _encode(
    predictor: Predictor, sources: list[list[int]], rows: int, width: int, *, packed: bool
) -> Float[np.ndarray, "rows width d_model"]:
    """The encoder's output. Packed, it costs nothing for padding."""
    sequences = Sequences.of(sources)
    if not packed:
        numbers = np.arange(len(sources))
        return predictor.call(
            _encoded, Tokens(*Rows(rows, width, numbers, numbers, 0 * numbers).fill(sequences))
        )
    memory = None
    for batch in batches(
        Packing([sequences.lengths], max(64, width)),
        predictor.mesh,
        tokens=device_of(predictor.mesh).source_tokens,
    ):
        tokens = Tokens(*batch.fill(sequences))
        vectors, real = predictor.call(_encoded, tokens), tokens.segments != 0
        memory = (
            np.zeros((rows, width, vectors.shape[-1]), vectors.dtype) if memory is None else memory
        )
        owners = np.repeat(batch.examples, sequences.lengths[batch.examples])
        memory[owners, tokens.positions[real]] = vectors[real]
    assert memory is not None
    return memory


def _encoded(model: Transformer, tokens: Tokens) -> Float[Array, "batch length d_model"]:
    return model.encode(tokens)
