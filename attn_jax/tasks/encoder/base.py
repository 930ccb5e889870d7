"""What the tasks with a head on the encoder share: packed rows, and their heads in Transformers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from attn_jax import notices
from attn_jax.data import Tokenizer
from attn_jax.data.batching.packing import Packing, Rows
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.cache import tokenised
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference.batches import places_in
from attn_jax.inference.encoding import encode_texts, fill_tokens
from attn_jax.models import Encoder, Tokens
from attn_jax.models.heads import DecoderClassificationHead
from attn_jax.ops.dropout import split_key
from attn_jax.tasks.base import Heads
from attn_jax.tasks.lengths import check_within, grown, report_packing, row_limit, rows_grow
from attn_jax.tasks.reading import ReadingTask


class EncoderTask(ReadingTask):
    separable = True

    @property
    def cuts(self) -> bool:
        return not rows_grow(self.data) and self.data.too_long != "skip"

    def outputs(self, model: Encoder, tokens: Tokens) -> Array:
        """The head's, for one text a row: what an exported program gives."""
        return token_logits(model, tokens, name=self.name)

    def rows_per_epoch(self) -> int:
        return len(self.packing)

    def pack(
        self, source: str, sides: list[Sequences], full_lengths: np.ndarray, noun: str
    ) -> None:
        """Plans the rows. `full_lengths` are those of the examples before they were cut to a row."""
        if rows_grow(self.data):
            check_within(full_lengths, row_limit(self.config), source, noun)
            self.data = grown(self.data, self.config, full_lengths.max(initial=0))
        length, skips = self.data.row_length, self.data.too_long == "skip"
        first, *others = (side.lengths for side in sides)
        planned = (
            [first, np.max(others, axis=0)] if others else [first]
        )  # each side has its own rows
        self.packing = Packing(
            [np.where(skips & (full_lengths > length), full_lengths, each) for each in planned],
            length,
            seed=self.config.train.seed,
            most=places_in(length),
        )
        report_packing(self.packing, source, len(full_lengths), noun)
        if not skips and (cut := int((full_lengths > length).sum())):
            notices.say(f"{cut:,} of the {noun} are cut to data.row_length={length} tokens.")

    @property
    def longest(self) -> int:
        """Tokens that training may keep of an example."""
        return row_limit(self.config) if rows_grow(self.data) else self.data.row_length

    @property
    def window(self) -> int:
        """Tokens that are read at once, where longer texts are read in windows."""
        limit = self.config.model.max_length
        return min(self.settings.window or limit, limit)

    def row_window(self) -> int:
        """The window to train with."""
        if (window := self.settings.window) and rows_grow(self.data):
            self.data = grown(self.data, self.config, window)
        length = self.data.row_length
        if window and window > length:
            raise UserError(
                f"task.window={window} is over data.row_length={length}. Change one of them."
            )
        return window or length


class TextTask(EncoderTask):
    """One result for each text, or pair of texts."""

    takes_pairs = True

    def texts(self) -> Iterable[str]:
        return (text for *texts, _ in self.open(self.data.train) for text in texts)

    def outputs(self, model: Encoder, tokens: Tokens) -> Array:
        return text_logits(model, tokens, name=self.name)[:, 0]

    def pack_texts(
        self,
        tokenizer: Tokenizer,
        split: Split,
        target: Callable[[Any], list[int] | None],
        key: object,
    ) -> tuple[Sequences, str]:
        """Returns each example's `target`, and a fingerprint. One whose `target` is None is left out.

        Args:
            target: From the last field of a record to whole numbers.
            key: Whatever `target` depends on.
        """
        length, edition = self.longest, self.data.edition

        def encode(records: list[Any]) -> list[list[list[int]]]:
            kept = [
                (record[:-1], own) for record in records if (own := target(record[-1])) is not None
            ]
            texts = encode_texts(tokenizer, [texts for texts, _ in kept], length, edition=edition)
            facts = [
                [t.second_start, t.full_length, *own]
                for t, (_, own) in zip(texts, kept, strict=True)
            ]
            return [[text.ids for text in texts], facts]

        (self._texts, facts), fingerprint = tokenised(
            split, encode, ("labelled", tokenizer.digest, length, edition, key), self
        )
        leading = facts.offsets[:-1, None] + np.arange(2)
        self._second_starts, full_lengths = facts.ids[leading].T
        self.pack(split.name, [self._texts], full_lengths, "examples")
        bare = len(tokenizer.encoder_frame.around([], [] if split.texts > 1 else None))
        if blank := int((full_lengths == bare).sum()):
            notices.say(f"{blank:,} of the examples have no text.")
        offsets = facts.offsets - 2 * np.arange(len(facts.offsets))
        return Sequences(np.delete(facts.ids, leading), offsets), fingerprint

    def check_lengths(self, tokenizer: Tokenizer, split: str) -> None:
        limit, opened = self.config.model.max_length, self.open(split)

        def check() -> None:
            framed = encode_texts(tokenizer, [r[:-1] for r in self.examples_of(opened)], limit)
            check_within(np.array([t.full_length for t in framed]), limit, opened.name, "examples")

        self.once(opened, ("lengths", tokenizer.digest, limit), check)

    def placed(self, rows: np.ndarray) -> tuple[Rows, Tokens]:
        placed = self.packing.rows(rows)
        return placed, fill_tokens(placed, self._texts, self._second_starts)


TEXT_KEYS = ("task.pooling", "task.pooler_activation", "task.head_norm", "data.label")
LABEL_KEYS = ("task.labels", "data.classes")
_ROBERTAS = {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}
TEXT_HEADS: Heads = {
    "bert": (
        "BertForSequenceClassification",
        {"pooler": "~pooler.dense", "classifier": "classifier"},
    ),
    "roberta": ("RobertaForSequenceClassification", _ROBERTAS),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", _ROBERTAS),
    "mpnet": ("MPNetForSequenceClassification", _ROBERTAS),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"pooler": "pre_classifier", "classifier": "classifier"},
    ),
    "modernbert": (
        "ModernBertForSequenceClassification",
        {"pooler": "head.dense", "norm": "head.norm", "classifier": "classifier"},
    ),
}


def text_outputs(config: Mapping[str, Any], head: Callable[[str], np.ndarray | None]) -> int:
    """How many a Hugging Face model gives for a text; 0 if it has no such head."""
    named, bias = config.get("architectures"), head("classifier.bias")
    return (
        0
        if bias is None or (named and TEXT_HEADS[config["model_type"]][0] not in named)
        else len(bias)
    )


def token_heads(suffix: str, classifier: str) -> Heads:
    """Transformers' heads with an output for each token, whose classes end in `suffix`."""
    families = {
        "bert": "Bert",
        "roberta": "Roberta",
        "xlm-roberta": "XLMRoberta",
        "mpnet": "MPNet",
        "distilbert": "DistilBert",
    }
    modern = {"transform": "head.dense", "norm": "head.norm", "classifier": "classifier"}
    plain = {
        family: (name + suffix, {"classifier": classifier}) for family, name in families.items()
    }
    return plain | {"modernbert": (f"ModernBert{suffix}", modern)}


def label_names(config: Mapping[str, Any], count: int) -> tuple[str, ...]:
    """Of a Hugging Face model's outputs."""
    names = config.get("id2label") or {}
    return tuple(str(names.get(str(n), f"LABEL_{n}")) for n in range(count))


def held_places(tokens: Tokens) -> Bool[Array, "batch places"]:
    """Which of a row's places hold an example."""
    return jnp.arange(places_in(tokens.segments.shape[1])) < tokens.segments.max(
        axis=1, keepdims=True
    )


def text_logits(
    model: Any, tokens: Tokens, *, name: str, key: PRNGKeyArray | None = None
) -> Float[Array, "batch places outputs"]:
    encoder_key, head_key = split_key(key, 2)
    head = model.heads[name]
    if isinstance(head, DecoderClassificationHead):
        x = model.decode(tokens, head.decoder_inputs(tokens), key=encoder_key)
    else:
        x = model.encode(tokens, key=encoder_key)
    return head(x, tokens, places_in(x.shape[1]), key=head_key)


def token_logits(
    model: Encoder, tokens: Tokens, *, name: str, key: PRNGKeyArray | None = None
) -> Float[Array, "batch length outputs"]:
    encoder_key, head_key = split_key(key, 2)
    return model.heads[name](model.encode(tokens, key=encoder_key), key=head_key)
