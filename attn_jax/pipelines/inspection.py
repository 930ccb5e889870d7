"""Looks inside a model: the weights of its heads, and what it does without some of them."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers.base import start_token
from attn_jax.data.tokenizers.sentences import join_sentences
from attn_jax.errors import UserError, suggestion
from attn_jax.inference.batches import bucket, without_nan
from attn_jax.inference.continuing import encode_prompts
from attn_jax.inference.encoding import encode_texts
from attn_jax.inference.generation import Request
from attn_jax.inference.terms import generate_with_terms
from attn_jax.inference.translating import encode_side, parts_of
from attn_jax.models import Decoder, Tokens, named_weights, with_weights
from attn_jax.models.context import Watcher, watched
from attn_jax.storage import PathLike, as_path
from attn_jax.tasks import Predictor
from attn_jax.viz import Attention, AttentionMap

_LAYERS = {
    "encoder": "encoder.layers.{}.self_attention",
    "decoder": "decoder.layers.{}.self_attention",
    "cross": "decoder.layers.{}.cross_attention",
}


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
    tokenizer, limit = predictor.tokenizer, predictor.config.model.max_length
    ((ids, second_start, length),) = encode_texts(tokenizer, [text], limit)
    if isinstance(text, str) and (masked := tokenizer.encode_masked(text)):
        frame = tokenizer.encoder_frame
        ids = frame.around(masked[: limit - len(frame.around([]))])
        second_start, length = len(ids), len(frame.around(masked))
    predictor.check_lengths([length])
    weights, pieces = predictor.call(_weights, _row([ids], second_start)), tokenizer.pieces(ids)
    return Attention(
        encoder=_map(weights["encoder"], pieces, pieces),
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
    parts = parts_of(text, request) if target is None else [text]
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
    weights = predictor.call(_weights, _row(sources), _row(inputs))
    read, written, fed = (
        tokenizer.pieces([*itertools.chain(*each)]) for each in (sources, labels, inputs)
    )
    return Attention(
        encoder=_map(weights["encoder"], read, read),
        decoder=_map(weights["decoder"], written, fed),
        cross=_map(weights["cross"], written, read),
        output=join_sentences(map(tokenizer.decode, labels)),
        text=text,
        model_name=name,
    )


def causal_attention(predictor: Predictor, text: str, name: str | None) -> Attention:
    tokenizer, limit = predictor.tokenizer, predictor.config.model.max_length
    (ids,) = encode_prompts(tokenizer, [text], special=True)
    if len(ids) < 2:
        raise UserError("The text is too short: each token is drawn by what it follows.")
    predictor.check_lengths([len(ids)])
    weights, pieces = (
        predictor.call(_weights, _row([ids[:limit][:-1]])),
        tokenizer.pieces(ids[:limit]),
    )
    return Attention(
        decoder=_map(weights["decoder"], pieces[1:], pieces[:-1]), text=text, model_name=name
    )


def heads_shape(predictor: Predictor, kind: str) -> tuple[int, int]:
    """Layers and heads."""
    config = predictor.config.model
    kinds = list(_LAYERS) if config.decoder_layers else ["encoder"]
    kinds = ["decoder"] if isinstance(predictor.model, Decoder) else kinds
    if kind not in kinds:
        raise UserError(f"This model has no {kind!r} attention. {suggestion(kind, kinds)}")
    return config.encoder_layers if kind == "encoder" else config.decoder_layers, config.heads


def without_heads(predictor: Predictor, heads: Iterable[tuple[str, int, int]]) -> Predictor:
    """A head's rows of W_O become zero. The program stays the same, so nothing compiles again."""
    weights, width = named_weights(predictor.model), predictor.config.model.value_width
    for kind, layer, head in heads:
        layers, count = heads_shape(predictor, kind)
        if not (0 <= layer < layers and 0 <= head < count):
            raise UserError(
                f"{kind} has layers 0 to {layers - 1} and heads 0 to {count - 1}, not {layer} and {head}."
            )
        name, kept = (
            _LAYERS[kind].format(layer) + ".output",
            np.arange(count * width) // width != head,
        )
        if f"{name}.kernel" in weights:
            name, kept = f"{name}.kernel", kept[:, None]
        else:
            name += ".matrix.rows"  # narrow, and transposed
        weights[name] = jax.device_put(weights[name] * kept, weights[name].sharding)
    return dataclasses.replace(predictor, model=with_weights(predictor.model, weights))


def _row(texts: Sequence[list[int]], second_start: int | None = None) -> Tokens:
    count, length = len(texts), sum(map(len, texts))
    row = Rows(1, max(32, bucket(length)), np.arange(count), np.zeros(count, int), np.arange(count))
    ids, segments, positions = row.fill(Sequences.of(texts))
    return Tokens(ids, segments, positions, segments * (positions >= (second_start or length)))


def _weights(model: Any, *tokens: Tokens) -> dict[str, jax.Array]:
    """For each kind of attention, `[batch, layer, head, query, key]`."""
    model = watched(model, watcher := Watcher(read=["*_attention.weights"]))
    (model.decode if isinstance(model, Decoder) or tokens[1:] else model.encode)(*tokens)
    found = {}
    for kind, name in _LAYERS.items():
        blocks = (
            getattr(model, stack).layers if hasattr(model, stack := name.partition(".")[0]) else ()
        )
        names = [
            name.format(n)
            for n, block in enumerate(blocks)
            if hasattr(block, name.rpartition(".")[2])
        ]
        if lacking := [each for each in names if f"{each}.weights" not in watcher.activations]:
            raise UserError(
                f"{lacking[0]} has no attention weights to draw. A mixer shows its own with "
                'context.tap("weights", array), whose axes are [rows, heads, query, key].'
            )
        if names:
            found[kind] = jnp.stack([watcher.activations[f"{each}.weights"] for each in names], 1)
    return found


def _map(weights: np.ndarray, queries: list[str], keys: list[str]) -> AttentionMap:
    real = weights[0, :, :, : len(queries), : len(keys)].astype(np.float32)
    return AttentionMap(without_nan(real), queries, keys)
