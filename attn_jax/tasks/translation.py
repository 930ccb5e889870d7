"""Translation, and any other task from one text to another."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import DecodeConfig
from attn_jax.data import Packing, Rows, Sequences, Tokenizer, unicode_forms
from attn_jax.data.pairs import open_pairs
from attn_jax.data.sentences import join_sentences, split_sentences
from attn_jax.data.sequences import tokenised
from attn_jax.data.tokenizers.base import start_token
from attn_jax.decoding import Beam, Greedy
from attn_jax.errors import UserError
from attn_jax.models import Tokens, Transformer
from attn_jax.models.embeddings import AnyArray
from attn_jax.ops.losses import symmetric_divergence
from attn_jax.tasks.base import Metrics, Task, blank_tokens, register_task, report_packing
from attn_jax.tasks.bleu import corpus_scores
from attn_jax.tasks.generation import Output, Request, generate
from attn_jax.tasks.inference import Predictor, places_in, warn_of_cut
from attn_jax.training.gradients import Loss

# Whatever any reader could take for the end of a line.
_LINE_BREAKS = dict.fromkeys(map(ord, "\0\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"), " ")
_SAMPLE = 20_000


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
    evaluates_unprepared = True

    def texts(self) -> Iterable[str]:
        return (text.strip() for pair in open_pairs(self.data, self.data.train) for text in pair)

    def digest(self, split: str) -> str:
        return open_pairs(self.data, split).digest

    def prepare(self, tokenizer: Tokenizer) -> str:
        special = self.data.special_tokens

        def encode(pairs: list[tuple[str, ...]]) -> list[list[list[int]]]:
            sides = []
            for side, prefix in enumerate((self.data.prefix, "")):
                encoded = (tokenizer.encode_prompts if special else tokenizer.encode)(
                    [prefix + pair[side].strip() for pair in pairs], target=side == 1
                )
                framed = zip(map(tokenizer.translation_frame.around, encoded), pairs, strict=True)
                sides.append([ids if pair[side].strip() else [] for ids, pair in framed])
            return sides

        split = open_pairs(self.data, self.data.train).announced()
        unicode_forms.check_training(tokenizer, split)
        if not special:
            sample = map(" ".join, itertools.islice(split, _SAMPLE))
            what = f"of the first {_SAMPLE:,} pairs of {split.name}"
            note_spelled(tokenizer, sample, what, "set data.special_tokens=true")
        self.sides, fingerprint = tokenised(
            split, encode, ("pairs", tokenizer.digest, self.data.prefix, special)
        )
        lengths = [side.lengths for side in self.sides]
        self.packing = Packing(lengths, self.data.row_length, seed=self.config.train.seed)
        self._start = start_token(self.config.decode, tokenizer)
        report_packing(self.packing, split.name, len(lengths[0]), "pairs")
        return fingerprint

    def check_split(self, split: str) -> None:
        open_pairs(self.data, split).announced()
        self._read(split)

    def batch(self, rows: np.ndarray) -> Batch:
        return _batch(self.packing.rows(rows), self.sides, self._start)

    def blank(self) -> Batch:
        tokens = blank_tokens(self.data.row_length)
        return Batch(tokens, tokens, tokens.ids)

    def losses(self, model: Transformer, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        smoothing, real = self.settings.label_smoothing, batch.target.segments != 0
        if not self.settings.consistency:
            total = model.loss(*batch, smoothing=smoothing, key=key)
            return {"translation": Loss(total, real.sum())}
        # R-Drop (Liang et al., 2021). Each row goes in twice, and dropout differs from row to row.
        source, target, _ = jax.tree.map(lambda rows: jnp.repeat(rows, 2, axis=0), batch)
        x = model.decode(source, target, key=key)
        passes = [model.logits(x[0::2]), model.logits(x[1::2])]
        first, second = (ops.cross_entropy(z, batch.labels, smoothing=smoothing) for z in passes)
        each = {
            "translation": (first + second) / 2,
            "consistency": self.settings.consistency * symmetric_divergence(*passes),
        }
        return {name: Loss(jnp.where(real, each[name], 0).sum(), real.sum()) for name in each}

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        return self.evaluate_with_texts(predictor, split, quick=quick)[0]

    def evaluate_with_texts(
        self, predictor: Predictor, split: str, *, quick: bool = False
    ) -> tuple[Metrics, list[str], list[str]]:
        """The scores, the translations and the references."""
        request, pairs = self._request(greedy=quick), self._read(split)
        unicode_forms.check_pairs(predictor.tokenizer, pairs, open_pairs(self.data, split).files)
        metrics, outputs = evaluate_pairs(predictor, pairs, request, chrf=not quick)
        return metrics, outputs, [target for _, target in pairs]

    def score(self, metrics: Metrics) -> float:
        # Early on BLEU is noise about 0, and the loss tells checkpoints apart better.
        return metrics["bleu"] if metrics["bleu"] >= 1 else -metrics["loss"]

    def examples(self, predictor: Predictor, split: str) -> list[str]:
        sources = [source for source, _ in self._read(split)[:5]]
        found = translate(predictor, sources, self._request())
        return [
            f"{source}\n  -> {best.text}" for source, (best,) in zip(sources, found, strict=True)
        ]

    def _request(self, *, greedy: bool = False) -> Request:
        decode, special = self.config.decode, self.data.special_tokens
        strategy = Greedy() if greedy else search_for(decode)
        return Request(
            strategy=strategy,
            decode=decode,
            prefix=self.data.prefix,
            special=special,
            keep_special=special,
        )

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
    prefix: str = "",
    target: bool = False,
    special: bool = False,
    lines: Sequence[int] | None = None,
) -> list[list[int]]:
    """Texts as the model takes them: framed, and within its limit. Warnings name their `lines`."""
    tokenizer, frame = predictor.tokenizer, predictor.tokenizer.translation_frame
    if special:
        encoded = tokenizer.encode_prompts([prefix + text for text in texts], target=target)
        if any(max(ids, default=0) >= (predictor.config.model.vocab_size or 0) for ids in encoded):
            raise UserError("This model has no mask token. Take it out of the prompt.")
    else:
        encoded = tokenizer.encode([prefix + text.strip() for text in texts], target=target)
    limit, reserved = predictor.config.model.max_length, len(frame.around([]))
    for line, ids in zip(lines or range(1, len(texts) + 1), encoded, strict=True):
        if len(ids) + reserved > limit:
            warn_of_cut(line, len(ids) + reserved, limit)
    return [frame.around(ids[: limit - reserved]) for ids in encoded]


def translate(
    predictor: Predictor,
    texts: Sequence[str],
    request: Request,
    *,
    first_line: int = 1,
) -> list[list[Candidate]]:
    """Each text's candidates, each on one line. A blank text has one, which is empty."""
    unicode_forms.check_inputs(predictor.tokenizer, texts, first_line=first_line)
    parts, lines = list[str](), list[int]()
    for line, text in enumerate(texts, first_line):
        own = [text] if request.split_in is None else _sentences(text, request.split_in)
        parts += own if text.strip() else []
        lines += [line] * (len(parts) - len(lines))
    sources = encode_side(
        predictor, parts, prefix=request.prefix, special=request.special, lines=lines
    )
    candidates = [[Candidate("", 0.0)] for _ in texts]
    written = generate(predictor, sources, request, lines=lines)
    if request.special and not request.keep_special:
        _note_dropped(predictor.tokenizer, written)
    found = zip(lines, written, strict=True)
    for line, group in itertools.groupby(found, lambda each: each[0]):
        sentences = [_candidates(predictor.tokenizer, outputs, request) for _, outputs in group]
        best, scores = zip(*(each[0] for each in sentences), strict=True)
        joined = [Candidate(join_sentences(best), sum(scores))]
        candidates[line - first_line] = sentences[0] if len(sentences) == 1 else joined
    return candidates


def _sentences(text: str, language: str) -> list[str]:
    """A tag such as `>>fr<<`, which chooses a multilingual model's language, goes with each."""
    tag = re.match(r"\s*(?:>>\S+?<<\s*)*", text)
    assert tag is not None
    found = split_sentences(text[tag.end() :], language) or [""]
    return [tag[0].lstrip() + sentence for sentence in found]


def _candidates(
    tokenizer: Tokenizer, outputs: Sequence[Output], request: Request
) -> list[Candidate]:
    decode = tokenizer.decode_special if request.keep_special else tokenizer.decode
    found = [
        Candidate(decode(_unframed(tokenizer, ids)).translate(_LINE_BREAKS), score)
        for ids, score in outputs
    ]
    return found or [Candidate("", -math.inf)]


def _unframed(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    frame = tokenizer.translation_frame
    ids = ids[:-1] if ids[-1:] == [tokenizer.end] else ids
    return list(itertools.dropwhile(frame.before.__contains__, ids))


def _note_dropped(tokenizer: Tokenizer, written: Sequence[Sequence[Output]]) -> None:
    best = (_unframed(tokenizer, outputs[0].ids) for outputs in written if outputs)
    if found := [marks for ids in best if (marks := [t for t in ids if t in tokenizer.special])]:
        notices.say(
            f"{len(found):,} output(s) had special tokens, such as {tokenizer.pieces(found[0])[0]}, "
            "which are left out. To keep them, pass keep_special=True."
        )


def note_spelled(tokenizer: Tokenizer, texts: Iterable[str], what: str, cure: str) -> None:
    if found := tokenizer.spelled_markers(texts):
        notices.say(
            f"{len(found):,} {what} spell a special token, such as {found[0]}, which is read as "
            f"plain text. To read it as the token, {cure}."
        )


def log_probabilities(
    predictor: Predictor, pairs: Sequence[Sequence[str]], request: Request
) -> tuple[np.ndarray, np.ndarray]:
    """Of each target given its source, and each target's number of tokens."""
    unicode_forms.check_pairs(predictor.tokenizer, pairs)
    encode = functools.partial(encode_side, predictor, special=request.special)
    sides = [
        Sequences.of(encode([source for source, _ in pairs], prefix=request.prefix)),
        Sequences.of(encode([target for _, target in pairs], target=True)),
    ]
    start = start_token(predictor.config.decode, predictor.tokenizer)
    losses = predictor._per_example(
        sides, lambda rows: predictor.call(_losses, _batch(rows, sides, start))
    )
    return -losses.astype(float), sides[1].lengths


def evaluate_pairs(
    predictor: Predictor,
    pairs: Sequence[Sequence[str]],
    request: Request,
    **scoring: Any,
) -> tuple[Metrics, list[str]]:
    """Scores and translations. Empty and over-long pairs count too. `loss` has no label smoothing."""
    found = translate(predictor, [source for source, _ in pairs], request)
    outputs = [best.text for best, *_ in found]
    unicode_forms.check_pairs(predictor.tokenizer, pairs, outputs=outputs)
    scores = corpus_scores(outputs, [target for _, target in pairs], **scoring)
    log_probs, lengths = log_probabilities(predictor, pairs, request)
    loss = float(-log_probs.sum() / lengths.sum())
    scores |= {"loss": loss, "perplexity": math.exp(min(loss, 80)), "sentences": len(pairs)}
    return scores, outputs


def _batch(rows: Rows, sides: Sequence[Sequences], start: int) -> Batch:
    labels, segments, positions = rows.fill(sides[1])
    inputs = np.where(positions == 0, np.int32(start), np.roll(labels, 1, axis=1))
    return Batch(Tokens(*rows.fill(sides[0])), Tokens(inputs, segments, positions), labels)


def _losses(model: Transformer, batch: Batch) -> Float[Array, "batch places"]:
    losses = ops.cross_entropy(model(batch.source, batch.target), batch.labels)
    numbers = jnp.arange(1, places_in(losses.shape[1]) + 1)
    return jnp.where(batch.target.segments[:, None] == numbers[:, None], losses[:, None], 0).sum(-1)
