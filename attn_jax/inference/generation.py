"""Writes outputs for many sources: sorted by length, in batches of a few shapes."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from attn_jax.config import DecodeConfig
from attn_jax.data import Packing, Rows, Sequences
from attn_jax.data.tokenizers.base import start_token
from attn_jax.decoding import Rules
from attn_jax.decoding.loop import Strategy
from attn_jax.errors import UserError
from attn_jax.inference.batches import batches, bucket
from attn_jax.inference.left_kernels import for_steps
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.shortlist import shortlisted
from attn_jax.inference.stages import SMALL, Job, fewer_rows, search_batch
from attn_jax.models import Tokens, Transformer, count_parameters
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
    split_in: str | None = None
    """The language in which to find sentences, if each is to be translated apart."""
    special: bool = False
    """Whether a text that spells a special token means it."""
    keep_special: bool = False
    never_blank: bool = True
    batch_size: int | None = None
    seed: int = 0


def generate(
    predictor: Predictor, sources: Sequence[list[int]], request: Request, *, lines: Sequence[int]
) -> list[list[Output]]:
    """Each source's outputs, best first. `lines` numbers the sources, and with the seed fixes samples."""
    if request.batch_size is not None and request.batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {request.batch_size}.")
    rules, outputs = _rules(predictor, request), dict[int, list[Output]]()
    predictor, rules, vocabulary = shortlisted(for_steps(predictor), rules)

    def limit(source_length: int) -> int:
        wanted = request.decode.max_length or source_length + request.decode.extra_length
        return min(wanted, predictor.config.model.max_length)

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
        memory = _encode(predictor, [sources[index] for index in batch], rows, width, packed=staged)
        job = Job(memory, np.arange(width) < lengths[:, None], limits, keys)
        found = search_batch(predictor, job, request.strategy, rules, limit(width), staged=staged)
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
        end=tokenizer.end,
        banned=(*sorted(unwritable), *decode.banned_tokens),
        blank=(*tokenizer.blank, *spare) if request.never_blank else None,
        min_length=decode.min_length,
        no_repeat_ngram=decode.no_repeat_ngram,
        first=decode.first_token,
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
