"""Translation, and any other task from one text to another."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import DecodeConfig
from attn_jax.data import Packing, Rows, Sequences, Tokenizer
from attn_jax.data.pairs import open_pairs
from attn_jax.data.sequences import tokenised
from attn_jax.decoding import Beam, Greedy
from attn_jax.errors import UserError
from attn_jax.models import Tokens, Transformer
from attn_jax.models.embeddings import AnyArray
from attn_jax.tasks.base import Metrics, Task, blank_tokens, register_task, report_packing
from attn_jax.tasks.bleu import corpus_scores
from attn_jax.tasks.generation import Request, generate, start_token
from attn_jax.tasks.inference import Predictor, places_in
from attn_jax.training.gradients import Loss

# Whatever any reader could take for the end of a line.
_LINE_BREAKS = dict.fromkeys(map(ord, "\0\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"), " ")


class Batch(NamedTuple):
    source: Tokens
    target: Tokens
    """The decoder's input: each sentence of `labels`, one place later, after the start token."""
    labels: Int[AnyArray, "batch length"]


class Candidate(NamedTuple):
    """An output, and its log-probability; from beam search, divided by the length penalty."""

    text: str
    score: float


@register_task("translation")
class Translation(Task):
    needs_decoder = True
    separable = True

    def texts(self) -> Iterable[str]:
        return itertools.chain.from_iterable(open_pairs(self.data, self.data.train))

    def texts_digest(self) -> str:
        return open_pairs(self.data, self.data.train).digest

    def prepare(self, tokenizer: Tokenizer) -> str:
        def encode(pairs: list[tuple[str, ...]]) -> list[list[list[int]]]:
            sides = []
            for side, prefix in enumerate((self.data.prefix, "")):
                encoded = tokenizer.encode(
                    [prefix + pair[side] for pair in pairs], target=side == 1
                )
                framed = zip(map(tokenizer.translation_frame.around, encoded), pairs, strict=True)
                sides.append([ids if pair[side].strip() else [] for ids, pair in framed])
            return sides

        split = open_pairs(self.data, self.data.train)
        self.sides, fingerprint = tokenised(
            split, encode, ("pairs", tokenizer.digest, self.data.prefix)
        )
        lengths = [side.lengths for side in self.sides]
        self.packing = Packing(lengths, self.data.row_length, seed=self.config.train.seed)
        self._start = start_token(self.config.decode, tokenizer)
        report_packing(self.packing, split.name, len(lengths[0]), "pairs")
        return fingerprint

    def check_split(self, split: str) -> None:
        self._read(split)

    def batch(self, rows: np.ndarray) -> Batch:
        return _batch(self.packing.rows(rows), self.sides, self._start)

    def blank(self) -> Batch:
        tokens = blank_tokens(self.data.row_length)
        return Batch(tokens, tokens, tokens.ids)

    def losses(self, model: Transformer, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        total = model.loss(*batch, smoothing=self.settings.label_smoothing, key=key)
        return {"translation": Loss(total, (batch.target.segments != 0).sum())}

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        decode = self.config.decode
        request = Request(strategy=Greedy() if quick else search_for(decode), decode=decode)
        return evaluate_pairs(
            predictor, self._read(split), request, self.data.prefix, chrf=not quick
        )

    def score(self, metrics: Metrics) -> float:
        # Early on BLEU is noise about 0, and the loss tells checkpoints apart better.
        return metrics["bleu"] if metrics["bleu"] >= 1 else -metrics["loss"]

    def examples(self, predictor: Predictor, split: str) -> list[str]:
        sources = [source for source, _ in self._read(split)[:5]]
        request = Request(strategy=search_for(self.config.decode), decode=self.config.decode)
        found = translate(predictor, sources, request, self.data.prefix)
        return [
            f"{source}\n  -> {best.text}" for source, (best,) in zip(sources, found, strict=True)
        ]

    def _read(self, split: str) -> list[tuple[str, ...]]:
        records = open_pairs(self.data, split)
        if not (pairs := list(records)):
            raise UserError(f"{records.name} is empty.")
        return pairs


def search_for(decode: DecodeConfig, *, outputs: int = 1) -> Greedy | Beam:
    if decode.beam == outputs == 1:
        return Greedy()
    return Beam(
        decode.beam, alpha=decode.length_penalty, offset=decode.length_offset, outputs=outputs
    )


def encode_side(
    predictor: Predictor,
    texts: Sequence[str],
    *,
    target: bool = False,
    prompts: bool = False,
    first_line: int = 1,
) -> list[list[int]]:
    """Texts as the model takes them: framed, and within its limit."""
    tokenizer, frame = predictor.tokenizer, predictor.tokenizer.translation_frame
    encoded = tokenizer.encode_prompts(texts) if prompts else tokenizer.encode(texts, target=target)
    if prompts and any(
        max(ids, default=0) >= len(predictor.model.embedding.table) for ids in encoded
    ):
        raise UserError("This model has no mask token. Take it out of the prompt.")
    encoded = predictor.within_limit(encoded, len(frame.around([])), first_line=first_line)
    return [frame.around(ids) for ids in encoded]


def translate(
    predictor: Predictor,
    texts: Sequence[str],
    request: Request,
    prefix: str,
    *,
    prompts: bool = False,
    first_line: int = 1,
) -> list[list[Candidate]]:
    """Each text's candidates, each on one line. A blank text has one, which is empty."""
    sources = encode_side(
        predictor,
        [prefix + (text if prompts else text.strip()) for text in texts],
        prompts=prompts,
        first_line=first_line,
    )
    filled = [index for index, text in enumerate(texts) if text.strip()]
    lines = [first_line + index for index in filled]
    found = generate(predictor, [sources[index] for index in filled], request, lines=lines)
    candidates = [[Candidate("", 0.0)] for _ in texts]
    for index, outputs in zip(filled, found, strict=True):
        candidates[index] = [
            Candidate(predictor.tokenizer.decode(ids).translate(_LINE_BREAKS), score)
            for ids, score in outputs
        ] or [Candidate("", -math.inf)]
    return candidates


def log_probabilities(
    predictor: Predictor, pairs: Sequence[Sequence[str]], prefix: str
) -> tuple[np.ndarray, np.ndarray]:
    """Of each target given its source, and each target's number of tokens."""
    sides = [
        Sequences.of(encode_side(predictor, [prefix + source for source, _ in pairs])),
        Sequences.of(encode_side(predictor, [target for _, target in pairs], target=True)),
    ]
    start = start_token(predictor.config.decode, predictor.tokenizer)
    losses = predictor.per_example(
        sides, lambda rows: predictor.call(_losses, _batch(rows, sides, start))
    )
    return -losses.astype(float), sides[1].lengths


def evaluate_pairs(
    predictor: Predictor,
    pairs: Sequence[Sequence[str]],
    request: Request,
    prefix: str,
    **scoring: Any,
) -> Metrics:
    """Every pair counts, empty and over-long ones too. `loss` has no label smoothing."""
    found = translate(predictor, [source for source, _ in pairs], request, prefix)
    scores = corpus_scores(
        [best.text for best, *_ in found], [target for _, target in pairs], **scoring
    )
    log_probs, lengths = log_probabilities(predictor, pairs, prefix)
    loss = float(-log_probs.sum() / lengths.sum())
    return scores | {"loss": loss, "perplexity": math.exp(min(loss, 80)), "sentences": len(pairs)}


def _batch(rows: Rows, sides: Sequence[Sequences], start: int) -> Batch:
    labels, segments, positions = rows.fill(sides[1])
    inputs = np.where(positions == 0, np.int32(start), np.roll(labels, 1, axis=1))
    return Batch(Tokens(*rows.fill(sides[0])), Tokens(inputs, segments, positions), labels)


def _losses(model: Transformer, batch: Batch) -> Float[Array, "batch places"]:
    losses = ops.cross_entropy(model(batch.source, batch.target), batch.labels)
    numbers = jnp.arange(1, places_in(losses.shape[1]) + 1)
    return jnp.where(batch.target.segments[:, None] == numbers[:, None], losses[:, None], 0).sum(-1)
