"""Texts, pairs or ids as rows of tokens, one a row, for looking inside a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from attn_jax.data.batching.sampling import uniform
from attn_jax.data.tokenizers.base import start_token
from attn_jax.errors import UserError
from attn_jax.inference.continuing import document_start, encode_prompts
from attn_jax.inference.encoding import encode_texts
from attn_jax.inference.generation import Request
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.sides import encode_side
from attn_jax.models import Decoder, Tokens, Transformer
from attn_jax.pipelines import inputs

_REPEATED = 50  # tokens


def is_single(texts: Any) -> bool:
    """One text, pair or row of ids, and not a list of them. A tuple of two strings is a pair."""
    is_pair = (
        isinstance(texts, tuple) and len(texts) == 2 and all(isinstance(t, str) for t in texts)
    )
    return isinstance(texts, str) or is_pair or (_are_ids(texts) and np.ndim(texts[0]) == 0)


def tokens_of(
    predictor: Predictor, texts: Any, targets: Any, request: Request | None
) -> tuple[Tokens, ...]:
    """For each stack of the model. Padding follows the shorter rows."""
    model, sources = predictor.model, _listed(predictor, texts, "texts")
    rest = [""] * len(sources) if targets is None else _listed(predictor, targets, "targets")
    rest = rest * len(sources) if is_single(targets) else rest
    if len(sources) != len(rest):
        raise UserError(f"There are {len(sources):,} texts and {len(rest):,} targets.")
    if not isinstance(model, Decoder | Transformer):
        if targets is not None:
            raise UserError("This model is an encoder alone. Give it pairs, and no targets.")
        halves = (half for text in sources if isinstance(text, tuple) for half in text)
        if any(map(predictor.tokenizer.encode_masked, halves)):
            raise UserError("A pair cannot have a [MASK]. Give one text, or ids.")
        framed = [
            (t, len(t)) if isinstance(t, list) else encoder_ids(predictor, t, n)
            for n, t in enumerate(sources)
        ]
        return (_padded(*zip(*framed, strict=True)),)
    if any(isinstance(text, tuple) for text in (*sources, *rest)):
        raise UserError("Give this model a list of texts, and any second texts as its targets.")

    tokenizer, prefix = predictor.tokenizer, request.prefix if request else ""
    if isinstance(model, Decoder):
        if targets is not None and type(sources[0]) is not type(rest[0]):
            raise UserError("Give both the texts and their targets as text, or both as ids.")
        rows = [text + more if more else text for text, more in zip(sources, rest, strict=True)]
        if isinstance(rows[0], str):
            rows = encode_prompts(tokenizer, [prefix + text for text in rows], special=True)
        predictor.check_lengths(map(len, rows))
        return (_padded([ids[: model.config.max_length] for ids in rows]),)
    assert request is not None
    if isinstance(sources[0], str):
        sources = encode_side(
            predictor, sources, prefix=prefix, tag=request.tags.source, special=True
        )
    if isinstance(rest[0], str):
        labels = encode_side(predictor, rest, tag=request.tags.target, target=True, special=True)
        rest = [ids[:-1] for ids in labels]  # without the end token
    start = start_token(request.decode, tokenizer)
    return _padded(sources), _padded([[start, *ids][: model.config.max_length] for ids in rest])


def encoder_ids(
    predictor: Predictor, text: str | Sequence[str], place: int = 0
) -> tuple[list[int], int]:
    """With where its second text starts. A single text may have a `[MASK]`."""
    tokenizer, limit = predictor.tokenizer, predictor.config.model.max_length
    ((ids, second_start, length),) = encode_texts(tokenizer, [text], limit)
    if isinstance(text, str) and (masked := tokenizer.encode_masked(text)):
        frame = tokenizer.encoder_frame
        ids = frame.around(masked[: limit - len(frame.around([]))])
        second_start, length = len(ids), len(frame.around(masked))
    predictor.check_lengths([0] * place + [length])
    return ids, second_start


def repeated_tokens(
    predictor: Predictor, rows: int, longest: int = 2**31
) -> Int[np.ndarray, "rows length"]:
    """A start, and then random tokens twice. Bytes are left out, since few models have met most."""
    tokenizer, config = predictor.tokenizer, predictor.config
    size = min(tokenizer.size, config.model.vocab_size or tokenizer.size)
    pieces = enumerate(tokenizer.pieces(range(size)))
    usable = [
        n
        for n, piece in pieces
        if n not in tokenizer.special and not piece.startswith(("<0x", "[unused"))
    ]
    known = config.data.row_length if config.train.lengths else config.model.max_length
    count = min(_REPEATED, (min(known, longest) - 1) // 2, len(usable))
    half = np.array(
        [np.take(usable, uniform([row], len(usable)).argsort()[:count]) for row in range(rows)]
    )
    start = (*tokenizer.encoder_frame.before, document_start(tokenizer))[0]
    start = document_start(tokenizer) if isinstance(predictor.model, Decoder) else start
    return np.concatenate([np.full((rows, 1), start), half, half], axis=1)


def _are_ids(texts: Any) -> bool:
    while isinstance(texts, list | tuple) and texts:
        texts = texts[0]
    return type(texts) is int or (
        hasattr(texts, "dtype")
        and "int" in str(texts.dtype)
        and len(texts.shape) < 3
        and 0 not in texts.shape
    )


def _listed(predictor: Predictor, texts: Any, name: str) -> list[Any]:
    """Each a string, a pair of them, or a list of ids."""
    every = [texts] if is_single(texts) else texts
    if not _are_ids(every):
        if not (listed := inputs.listed(every, name, pairs=True)):
            raise UserError(f"There are no {name}.")
        return listed
    rows, size = [np.asarray(row).tolist() for row in every], predictor.config.model.vocab_size or 0
    for place, row in enumerate(rows):
        if not row or not all(type(token) is int and 0 <= token < size for token in row):
            raise UserError(f"{name}[{place}] must be ids from 0 to {size - 1}, and at least one.")
    predictor.check_lengths(map(len, rows))
    return [row[: predictor.config.model.max_length] for row in rows]


def _padded(rows: Sequence[Sequence[int]], second_starts: Sequence[int] | None = None) -> Tokens:
    lengths = np.array(list(map(len, rows)))
    ids = np.array([np.pad(row, (0, lengths.max() - len(row))) for row in rows], np.int32)
    places = np.arange(lengths.max(), dtype=np.int32)
    segments: Any = np.int32(places < lengths[:, None])
    starts = lengths if second_starts is None else np.array(second_starts)
    return Tokens(ids, segments, places * segments, segments * (places >= starts[:, None]))
