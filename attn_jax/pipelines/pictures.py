"""A model's attention on one text, with the tokens to draw it by."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers.base import shared_start, start_token
from attn_jax.data.tokenizers.sentences import join_sentences
from attn_jax.errors import UserError
from attn_jax.inference.batches import bucket, without_nan
from attn_jax.inference.continuing import encode_prompts
from attn_jax.inference.generation import Request
from attn_jax.inference.parts import parts_of
from attn_jax.inference.sides import encode_side
from attn_jax.inference.terms import generate_with_terms
from attn_jax.inspection.running import KINDS
from attn_jax.inspection.weights import SCORES, Seen, score, seen
from attn_jax.models import Tokens
from attn_jax.pipelines.rows import encoder_ids, repeated_tokens
from attn_jax.storage import PathLike, as_path
from attn_jax.tasks import Predictor
from attn_jax.viz import Attention, AttentionMap

_PROBE_ROWS = 2  # of random tokens, for the scores by which a page sorts heads


def model_name(source: PathLike, checkpoint: str | int | None, average: int | None) -> str:
    """What a page calls a model. Pages get shared, so it does not say where a folder lies."""
    folder = as_path(source)
    if not folder.exists():
        name = str(source)  # on the Hub
    else:
        name = f"{folder.parent.name}/" * folder.name.startswith("seed-") + folder.name
    if average is not None:
        return f"{name}, mean of {average} checkpoints"
    return name if checkpoint is None else f"{name}, checkpoint {checkpoint}"


def encoder_attention(
    predictor: Predictor, text: str | Sequence[str], name: str | None
) -> Attention:
    ids, second_start = encoder_ids(predictor, text)
    pieces, second = predictor.tokenizer.pieces(ids), second_start < len(ids)
    (found,) = _seen(predictor, [_row([ids], second_start)], "encoder")
    return Attention(
        encoder=_map(found, pieces, pieces, second_text=(second_start,) * 2 if second else None),
        text=text if isinstance(text, str) else (text[0], text[1]) if text[1:] else text[0],
        model_name=name,
    )


def translation_attention(
    predictor: Predictor, text: str, target: str | None, request: Request, name: str | None
) -> Attention:
    """Sentences that are translated apart share a packed row, and see nothing of each other."""
    tokenizer = predictor.tokenizer
    if not text.strip():
        raise UserError("The text is blank.")
    parts = parts_of(predictor, text, request) if target is None else [text]
    predictor = dataclasses.replace(predictor, numbers=[1] * len(parts))
    sources = encode_side(
        predictor, parts, prefix=request.prefix, tag=request.tags.source, special=True
    )
    if target is None:
        labels = [best.ids for best, *_ in generate_with_terms(predictor, parts, sources, request)]
    else:
        labels = encode_side(
            predictor, [target], tag=request.tags.target, target=True, special=True
        )
    inputs = [[start_token(request.decode, tokenizer), *ids[:-1]] for ids in labels]
    encoder, decoder, cross = _seen(predictor, [_row(sources), _row(inputs)], *KINDS)
    read, written, fed = (
        tokenizer.pieces([*itertools.chain(*each)]) for each in (sources, labels, inputs)
    )
    return Attention(
        encoder=_map(encoder, read, read),
        decoder=_map(decoder, written, fed),
        cross=_map(cross, written, read),
        output=join_sentences(map(tokenizer.decode, labels)),
        text=text,
        model_name=name,
    )


def causal_attention(predictor: Predictor, text: str, rest: str, name: str | None) -> Attention:
    """Of a text, and of the `rest` that continues it."""
    tokenizer, limit = predictor.tokenizer, predictor.config.model.max_length
    first, ids = encode_prompts(tokenizer, [text, text + rest], special=True)
    if len(ids) < 2:
        raise UserError("The text is too short: each token is drawn by what it follows.")
    predictor.check_lengths([len(ids)])
    ids, start = ids[:limit], shared_start(first, ids)
    (found,), pieces = _seen(predictor, [_row([ids[:-1]])], "decoder"), tokenizer.pieces(ids)
    more: dict[str, Any] = {"second_text": (start - 1, start) if 0 < start < len(ids) else None}
    if not found.dependence and limit >= 8:
        length = len(_row([ids[:-1]]).ids[0])
        probe = repeated_tokens(predictor, _PROBE_ROWS, longest=length)
        weights = np.concatenate(
            [
                _seen(predictor, [_row([row], length=length)], "decoder")[0].weights
                for row in probe.tolist()
            ]
        )
        weights = weights[..., : probe.shape[1], : probe.shape[1]]
        more["scores"] = {each: score(each, probe, weights) for each in SCORES}
    return Attention(
        decoder=_map(found, pieces[1:], pieces[:-1], **more),
        text=text + rest,
        model_name=name,
        segments=("text", "continuation"),
    )


def _row(texts: Sequence[list[int]], second_start: int | None = None, *, length: int = 0) -> Tokens:
    """Of few lengths, so that few programs are compiled."""
    count, length = len(texts), length or sum(map(len, texts))
    row = Rows(1, max(32, bucket(length)), np.arange(count), np.zeros(count, int), np.arange(count))
    ids, segments, positions = row.fill(Sequences.of(texts))
    return Tokens(ids, segments, positions, segments * (positions >= (second_start or length)))


def _seen(predictor: Predictor, tokens: list[Tokens], *kinds: str) -> list[Seen]:
    with predictor.on_its_mesh():
        return seen(predictor.model, tokens, kinds)


def _map(found: Seen, queries: list[str], keys: list[str], **more: Any) -> AttentionMap:
    real = found.weights[0, :, :, : len(queries), : len(keys)]
    return AttentionMap(without_nan(real), queries, keys, found.dependence, **more)
