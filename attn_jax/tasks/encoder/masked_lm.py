"""BERT's pre-training: masked tokens, and whether one text follows another."""

import collections
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.batching.masking import MaskedRows, MaskedText, document_edges
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.cache import token_dtype, tokenised
from attn_jax.data.examples import LINES
from attn_jax.data.examples.documents import is_held_out
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference.batches import batches, bucket, without_nan
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.heads import MaskedLMHead
from attn_jax.ops.dropout import split_key
from attn_jax.tasks.base import (
    Heads,
    Metrics,
    register_task,
)
from attn_jax.tasks.lengths import report_packing
from attn_jax.tasks.running_text import HELD_OUT_SHARE, HELD_OUT_TOKENS, Corpus
from attn_jax.training.gradients import Loss

_COUNTED_FOR_UNIGRAMS = 50_000_000
_DRAWS = 100
_ROBERTAS = {"transform": "lm_head.dense", "norm": "lm_head.layer_norm", "bias": "lm_head.bias"}


class Guess(NamedTuple):
    """A token for a masked place."""

    token: str
    probability: float


@register_task("masked_lm")
class MaskedLM(Corpus):
    roles = LINES
    reads = ("task.next_sentence",)
    huggingface_heads: ClassVar[Heads] = {
        "bert": (
            "BertForMaskedLM",
            {
                "transform": "cls.predictions.transform.dense",
                "norm": "cls.predictions.transform.LayerNorm",
                "bias": "cls.predictions.bias",
                "next_sentence.pooler": "~pooler.dense",
                "next_sentence.classifier": "cls.seq_relationship",
            },
        ),
        "roberta": ("RobertaForMaskedLM", _ROBERTAS),
        "xlm-roberta": ("XLMRobertaForMaskedLM", _ROBERTAS),
        "mpnet": ("MPNetForMaskedLM", _ROBERTAS),
        "modernbert": (
            "ModernBertForMaskedLM",
            {"transform": "head.dense", "norm": "head.norm", "bias": "decoder.bias"},
        ),
        "distilbert": (
            "DistilBertForMaskedLM",
            {
                "transform": "vocab_transform",
                "norm": "vocab_layer_norm",
                "bias": "vocab_projector.bias",
            },
        ),
    }

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        pair = (head(f"next_sentence.{part}.kernel") for part in ("pooler", "classifier"))
        paired = all(tensor is not None for tensor in pair)
        return None if head("transform.kernel") is None else TaskConfig(next_sentence=paired)

    def tokens_of(self, split: Split, tokenizer: Tokenizer) -> tuple[Sequences, str]:
        def encode(records: list[tuple[str, ...]]) -> list[list[list[int]]]:
            return [tokenizer.encode([line.strip() for (line,) in records])]

        key = ("lines", tokenizer.digest)
        (lines,), fingerprint = tokenised(split, encode, key, self, dtype=token_dtype(tokenizer))
        if not lines.offsets[-1]:
            raise UserError(f"{split.name} has only blank lines.")
        return lines, fingerprint

    def prepare(self, tokenizer: Tokenizer) -> str:
        lines, fingerprint = self.tokens_of(split := self.open_training(), tokenizer)
        if is_held_out(self.data, self.data.validation):
            lines, self._held_out = _hold_out(lines)
        self.text = self._masked(lines, tokenizer, self.config.train.seed)
        sample = lines.ids[: min(lines.offsets[-1], _COUNTED_FOR_UNIGRAMS)]
        parts = np.array_split(sample, 16)  # bincount copies what it counts, at 8 bytes a token
        counts = np.sum([np.bincount(part, minlength=tokenizer.size) for part in parts], axis=0) + 1
        self._unigram_losses, self._is_prepared = -np.log(counts / counts.sum()), True
        report_packing(self.text.packing, split.name, len(self.text), "spans")
        return f"{fingerprint}:{len(lines)}"

    def rows_per_epoch(self) -> int:
        return len(self.text.packing)

    def head(self, rngs: nnx.Rngs) -> MaskedLMHead:
        return MaskedLMHead(self.config.model, self.settings, rngs=rngs)

    def batch(self, rows: np.ndarray) -> MaskedRows:
        return self.text.fill(self.text.packing.rows(rows), rows)

    def blank(self) -> MaskedRows:
        return MaskedRows.blank(self.data.row_length)

    def count_tokens(self, batch: Any) -> Int[Array, ""]:
        return (batch.segments != 0).sum()

    def losses(self, model: Encoder, batch: Any, key: PRNGKeyArray | None) -> dict[str, Loss]:
        chosen, next_logits = _forward(model, batch, self.name, key)
        bias = model.heads[self.name].bias[...]
        total = model.embedding.loss(chosen, batch.labels, batch.counted, bias=bias)
        losses = {"masked_lm": Loss(total, batch.counted.sum())}
        if next_logits is not None:
            each = jnp.where(
                batch.next_counted, ops.cross_entropy(next_logits, batch.next_labels), 0
            )
            losses["next_sentence"] = Loss(each.sum(), batch.next_counted.sum())
        return losses

    def fill_mask(self, predictor: Predictor, text: str, count: int) -> list[Guess]:
        """The likeliest tokens for the one mask in `text`."""
        tokenizer = predictor.tokenizer
        mask = _mask_token(tokenizer)
        if (masked := tokenizer.encode_masked(text)) is None:
            raise UserError("Write [MASK] or <mask> exactly once in the text.")
        frame = tokenizer.encoder_frame
        predictor.check_lengths([len(frame.around(masked))])
        room = predictor.config.model.max_length - len(frame.around([]))
        start = max(
            0, min(masked.index(mask) - room // 2, len(masked) - room)
        )  # a cut keeps the mask
        ids = frame.around(masked[start : start + room])
        row = np.zeros((1, max(16, bucket(len(ids)))), np.int32)
        row[0, : len(ids)] = ids
        valid, place = np.arange(row.size)[None] < len(ids), np.array([[ids.index(mask)]])
        probabilities = predictor.call(_probabilities, row, valid, place, name=self.name)[0, 0]
        without_nan(probabilities)
        ranked = (
            t for t in np.argsort(-probabilities[: tokenizer.size]) if t not in tokenizer.special
        )
        best = [token for token, _ in zip(ranked, range(count), strict=False)]
        names = [
            tokenizer.decode([t]).strip().strip("\ufffd") or tokenizer.pieces([t])[0] for t in best
        ]
        return [Guess(name, float(probabilities[t])) for name, t in zip(names, best, strict=True)]

    def _masked(self, lines: Sequences, tokenizer: Tokenizer, seed: int) -> MaskedText:
        _mask_token(tokenizer)
        length = min(self.data.row_length, self.config.model.max_length)
        return MaskedText(lines, tokenizer, length, paired=self.settings.next_sentence, seed=seed)

    def measure(self, predictor: Predictor, lines: Sequences) -> Metrics:
        """The masks are the same every time. `mask_*` leaves out chosen tokens that stay visible."""
        for seed in range(_DRAWS):  # in a text of a few tokens, one draw may choose none
            if means := self._means(predictor, lines, seed):
                return means | {"sentences": int((lines.lengths > 0).sum())}
        raise UserError("The text to score has no token that could be masked.")

    def _means(self, predictor: Predictor, lines: Sequences, seed: int) -> Metrics:
        text, values = (
            self._masked(lines, predictor.tokenizer, seed),
            collections.defaultdict[str, list](list),
        )
        for index, rows in enumerate(batches(text.packing, predictor.mesh)):
            batch = text.fill(rows, index * rows.height + np.arange(rows.height))
            losses, right, next_right = predictor.call(_judge, batch, name=self.name)
            hidden = np.take_along_axis(batch.ids, batch.places, 1) == predictor.tokenizer.mask
            values["loss"] += losses[batch.counted].tolist()
            values["accuracy"] += right[batch.counted].tolist()
            values["mask_loss"] += losses[batch.counted & hidden].tolist()
            if self._unigram_losses is not None:
                labels = batch.labels[batch.counted & hidden]
                values["mask_unigram_loss"] += self._unigram_losses[labels].tolist()
            if next_right is not None:
                values["next_sentence_accuracy"] += next_right[batch.next_counted].tolist()
        means = {name: float(np.mean(each)) for name, each in values.items() if each}
        return means if "loss" in means else {}


def _mask_token(tokenizer: Tokenizer) -> int:
    if tokenizer.mask is None:
        raise UserError("Masked LM needs a vocabulary with a [MASK] or <mask> token.")
    return tokenizer.mask


def _hold_out(lines: Sequences) -> tuple[Sequences, Sequences | None]:
    """The last documents, or of a few long ones the last lines, become the validation text."""
    total = lines.offsets[-1]
    wanted = total - min(HELD_OUT_SHARE * total, HELD_OUT_TOKENS)
    for edges in (document_edges(lines), lines.offsets):
        cut = edges[edges <= wanted].max()
        if cut > 0 and total - cut <= 4 * (total - wanted):
            line = int(lines.offsets.searchsorted(cut))
            notices.say(f"No validation file, so the last {total - cut:,} tokens are held out.")
            return Sequences(lines.ids[:cut], lines.offsets[: line + 1]), Sequences(
                lines.ids[cut:], lines.offsets[line:] - cut
            )
    return lines, None


def _forward(
    model: Encoder, batch: Any, name: str, key: PRNGKeyArray | None
) -> tuple[Array, Array | None]:
    head, (encoder_key, head_key) = model.heads[name], split_key(key, 2)
    tokens = Tokens(batch.ids, batch.segments, batch.positions, batch.types)
    x, spans = model.encode(tokens, key=encoder_key), batch.next_labels.shape[1]
    next_logits = head.next_sentence and head.next_sentence(x, tokens, spans, key=head_key)
    return head(x, batch.places), next_logits


def _judge(model: Encoder, batch: Any, *, name: str) -> tuple[Array, Array, Array | None]:
    chosen, next_logits = _forward(model, batch, name, None)
    logits = model.embedding.logits(chosen, bias=model.heads[name].bias[...])
    next_right = None if next_logits is None else next_logits.argmax(-1) == batch.next_labels
    return ops.cross_entropy(logits, batch.labels), logits.argmax(-1) == batch.labels, next_right


def _probabilities(
    model: Encoder, ids: Array, valid: Array, places: Array, *, name: str
) -> Float[Array, "batch places vocab"]:
    head = model.heads[name]
    chosen = head(model.encode(Tokens.padded(ids, valid)), places)
    return jax.nn.softmax(model.embedding.logits(chosen, bias=head.bias[...]))
