"""Texts through a causal model: what it writes after a prompt, and how likely it finds a text."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float

from attn_jax import ops
from attn_jax.data import Tokenizer
from attn_jax.data.batching.packing import Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers.base import end_tokens, shared_start
from attn_jax.inference.batches import per_example, places_in
from attn_jax.inference.generation import Request, before_stop, generate
from attn_jax.inference.likelihood import summed_by_place
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Decoder, Tokens

Window = tuple[Sequence[int], int]
"""Tokens, and how many at their start are only read. The others are scored."""


def document_start(tokenizer: Tokenizer) -> int:
    """What comes before a document's first token. GPT-2 has only the end of the one before."""
    return (*tokenizer.before_prompt, tokenizer.end)[0]


def encode_prompts(tokenizer: Tokenizer, texts: Sequence[str], *, special: bool) -> list[list[int]]:
    """As Transformers would, and never without a token."""
    encoded = (tokenizer.encode_prompts if special else tokenizer.encode)(texts) if texts else []
    return [[*tokenizer.before_prompt, *ids] or [document_start(tokenizer)] for ids in encoded]


def continuations(predictor: Predictor, encoded: list[list[int]], request: Request) -> list[str]:
    """Each prompt and its continuation, put end to end, are the whole text."""
    tokenizer, limit = predictor.tokenizer, predictor.config.model.max_length
    predictor.check_lengths(map(len, encoded), what="Prompt")
    kept = limit - min(request.decode.max_length or request.decode.extra_length, limit // 2)
    start = len(tokenizer.before_prompt)
    for ids in encoded:
        if len(ids) > limit:  # its end is what goes on, and models lean on their first token
            del ids[start : start + len(ids) - kept]
    ends, texts = end_tokens(request.decode, tokenizer), []
    decode = tokenizer.decode_special if request.keep_special else tokenizer.decode
    for prompt, (best, *_) in zip(encoded, generate(predictor, encoded, request), strict=True):
        ids = best.ids[:-1] if best.ids[-1] in ends else best.ids
        # Decoded alone, it would lose the space before its first word.
        before, whole = decode(prompt), decode(prompt + ids)
        texts.append(before_stop(whole[shared_start(before, whole) :], request.decode))
    return texts


def log_probabilities(
    predictor: Predictor, pairs: Sequence[Sequence[str]], *, special: bool
) -> Float[np.ndarray, " pairs"]:
    """Of each continuation after its prompt. A token that spans the two counts as the continuation's.

    A text over the model's limit is read in windows, each of which scores its second half.
    """
    limit, windows, owners = predictor.config.model.max_length, list[Window](), list[int]()
    prompts, wholes = (
        encode_prompts(predictor.tokenizer, texts, special=special)
        for texts in ([pair[0] for pair in pairs], [pair[0] + pair[1] for pair in pairs])
    )
    for number, (prompt, ids) in enumerate(zip(prompts, wholes, strict=True)):
        if not (given := shared_start(prompt, ids)):
            ids, given = [document_start(predictor.tokenizer), *ids], 1
        step = limit // 2 if len(ids) > limit + 1 else len(ids)
        for start in range(given, len(ids), step):
            first = max(0, (end := min(start + step, len(ids))) - limit - 1)
            windows.append((ids[first:end], start - first))
            owners.append(number)
    return -np.bincount(owners, window_losses(predictor, windows), len(pairs)).astype(float)


def window_losses(predictor: Predictor, windows: Sequence[Window]) -> Float[np.ndarray, " windows"]:
    """The summed cross-entropy of each."""
    if not windows:
        return np.zeros(0)
    inputs = Sequences.of([ids[:-1] for ids, _ in windows])
    labels = Sequences.of([[-1] * (given - 1) + list(ids[given:]) for ids, given in windows])
    return losses_of(predictor, inputs, labels)


def losses_of(
    predictor: Predictor, inputs: Sequences, labels: Sequences
) -> Float[np.ndarray, " texts"]:
    """The summed cross-entropy of each text's labels, but for those that are negative."""

    def losses(rows: Rows) -> np.ndarray:
        return predictor.call(_losses, Tokens(*rows.fill(inputs)), rows.fill(labels)[0])

    return per_example([inputs, labels], losses, predictor.mesh).astype(float)


def _losses(model: Decoder, tokens: Tokens, labels: Array) -> Float[Array, "batch places"]:
    losses = ops.cross_entropy(model(tokens), labels)
    return summed_by_place(losses, tokens.segments * (labels >= 0), places_in(labels.shape[1]))
