"""Writes outputs for many sources: sorted by length, in batches of a few shapes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, UInt32

from attn_jax.config import DecodeConfig
from attn_jax.data import Tokenizer
from attn_jax.decoding import Hypotheses, Rules
from attn_jax.decoding.loop import Strategy, advance
from attn_jax.decoding.progress import begin
from attn_jax.errors import UserError
from attn_jax.models import Tokens, Transformer
from attn_jax.parallel.mesh import whole_rows
from attn_jax.tasks.inference import Predictor, bucket

_SHORTEST_SOURCE = 32
_SLOTS_A_DEVICE = 8192  # rows × beams × source length, in a batch whose size is not given


class Output(NamedTuple):
    ids: list[int]
    score: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """How to write."""

    strategy: Strategy
    decode: DecodeConfig
    never_blank: bool = True
    batch_size: int | None = None
    seed: int = 0


def start_token(decode: DecodeConfig, tokenizer: Tokenizer) -> int:
    return tokenizer.start if decode.start_token is None else decode.start_token


def generate(
    predictor: Predictor, sources: Sequence[list[int]], request: Request, *, lines: Sequence[int]
) -> list[list[Output]]:
    """Each source's outputs, best first. `lines` numbers the sources, and with the seed fixes samples."""
    if request.batch_size is not None and request.batch_size < 1:
        raise UserError(f"The batch size must be at least 1, not {request.batch_size}.")
    rules, outputs = _rules(predictor, request), dict[int, list[Output]]()

    def limit(source_length: int) -> int:
        wanted = request.decode.max_length or source_length + request.decode.extra_length
        return min(wanted, predictor.config.model.max_length)

    for batch, rows, width in _batches(sources, request, whole_rows(1, predictor.mesh)):
        ids, (lengths, limits) = np.zeros((rows, width), np.int32), np.zeros((2, rows), np.int32)
        keys = np.full((rows, 2), request.seed % 2**32, np.uint32)
        for row, index in enumerate(batch):
            lengths[row], keys[row, 1] = len(sources[index]), lines[index]
            ids[row, : lengths[row]], limits[row] = sources[index], limit(lengths[row])
        found = predictor.call(
            _search,
            ids,
            lengths,
            limits,
            keys,
            strategy=request.strategy,
            rules=rules,
            length=limit(width),
        )
        for index, *hypotheses in zip(batch, *found, strict=False):
            outputs[index] = [
                Output(tokens[:length].tolist(), float(score))
                for tokens, length, score in zip(*hypotheses, strict=True)
                if score != -math.inf
            ]
    return [outputs[index] for index in range(len(sources))]


def _rules(predictor: Predictor, request: Request) -> Rules:
    tokenizer, decode = predictor.tokenizer, request.decode
    # An embedding table may have more rows than the vocabulary has tokens.
    spare = range(tokenizer.size, predictor.config.model.vocab_size or 0)
    return Rules(
        start=start_token(decode, tokenizer),
        end=tokenizer.end,
        banned=(*tokenizer.unwritable, *decode.banned_tokens),
        blank=(*tokenizer.blank, *spare) if request.never_blank else None,
        min_length=decode.min_length,
        no_repeat_ngram=decode.no_repeat_ngram,
        first=decode.first_token,
        last=decode.last_token,
    )


def _batches(
    sources: Sequence[list[int]], request: Request, shards: int
) -> Iterator[tuple[list[int], int, int]]:
    """Indices of sources, with the rows and the width to pad them to."""
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    while order:
        width = max(_SHORTEST_SOURCE, bucket(len(sources[order[0]])))
        fitting = shards * min(64, max(1, _SLOTS_A_DEVICE // (width * request.strategy.width)))
        rows = min(request.batch_size or fitting, bucket(len(sources)))
        yield order[:rows], rows, width
        order = order[rows:]


def _search(
    model: Transformer,
    ids: Int[Array, "batch source"],
    lengths: Int[Array, " batch"],
    limits: Int[Array, " batch"],
    keys: UInt32[Array, "batch 2"],
    *,
    strategy: Strategy,
    rules: Rules,
    length: int,
) -> Hypotheses:
    source = Tokens.padded(ids, jax.numpy.arange(ids.shape[1]) < lengths[:, None])
    cache = model.start(source, length, beams=strategy.width)
    progress = begin(
        limits,
        keys,
        start=rules.start,
        length=length,
        beams=strategy.width,
        outputs=strategy.outputs,
    )
    return advance(model.step, cache, progress, strategy, rules)[1].found
