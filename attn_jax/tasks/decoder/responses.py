"""Dialogues as a causal model's examples, of which only the responses are scored."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from attn_jax import notices
from attn_jax.config import DataConfig
from attn_jax.data import Tokenizer
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.cache import tokenised
from attn_jax.data.files.splits import Split
from attn_jax.data.tokenizers.chat import Chat, Example, own_template, plain_template
from attn_jax.errors import UserError
from attn_jax.inference.continuing import encode_prompts, losses_of
from attn_jax.inference.predictor import Predictor
from attn_jax.tasks.base import Metrics


@dataclasses.dataclass(frozen=True)
class Responses:
    """Each example's inputs, and the token that follows each: -1 where that is not scored."""

    inputs: Sequences
    labels: Sequences
    records: Int[np.ndarray, " examples"]
    """The number of the dialogue that each comes from."""
    fingerprint: str

    @classmethod
    def read(
        cls, split: Split, tokenizer: Tokenizer, data: DataConfig, limit: int, owner: object
    ) -> "Responses":
        """One over the `limit` is refused, unless `data.too_long` says otherwise."""
        chat = Chat(tokenizer, template_for(tokenizer, data))

        def encode(records: list[Any]) -> list[list[list[int]]]:
            inputs, labels, counts = [], [], []
            for where, prompt, completion in records:
                try:
                    examples = list(_examples(chat, data, prompt, completion))
                except UserError as error:
                    raise UserError(f"{where}: {error}") from None
                for ids, scored in examples:
                    if len(ids) - 1 > limit and data.too_long is None:
                        raise UserError(
                            f"{where}, has {len(ids):,} tokens, and this model's limit is {limit:,}. "
                            "Shorten it, or set data.too_long=skip or data.too_long=cut."
                        )
                    end = limit + 1 if data.too_long == "cut" else None
                    own = np.where(scored, ids, -1)[1:end].tolist()
                    labels.append(own if max(own, default=-1) >= 0 else [])
                    inputs.append(ids[: len(labels[-1])])
                counts.append([len(examples)])
            return [inputs, labels, counts]

        key = (
            tokenizer.digest,
            chat.template,
            limit,
            data.too_long,
            data.prefix,
            data.special_tokens,
        )
        (inputs, labels, counts), fingerprint = tokenised(split, encode, key, owner)
        return cls(inputs, labels, np.repeat(np.arange(len(counts)), counts.ids), fingerprint)

    def first_held_out(self, share: float, most_tokens: int) -> int:
        """The example from which on whole dialogues make up no more than this."""
        offsets = self.inputs.offsets
        start = offsets.searchsorted(offsets[-1] - min(share * offsets[-1], most_tokens))
        return int(self.records.searchsorted(self.records[max(start, 1) - 1], side="right"))

    def after(self, start: int) -> "Responses":
        inputs, labels = (Sequences(s.ids, s.offsets[start:]) for s in (self.inputs, self.labels))
        return Responses(inputs, labels, self.records[start:], "")

    def measure(self, predictor: Predictor) -> Metrics:
        """Per token of the responses."""
        lengths, limit = self.inputs.lengths, predictor.config.model.max_length
        if (over := int((lengths > limit).sum())) or not lengths.all():
            notices.say("Responses past the limit on a dialogue's tokens are not scored.")
        kept = np.flatnonzero(lengths).tolist()
        inputs, labels = (
            Sequences.of([side[n][:limit].tolist() for n in kept])
            if over or len(kept) < len(lengths)
            else side
            for side in (self.inputs, self.labels)
        )
        scored = labels.ids[labels.offsets[0] :] >= 0
        if not (tokens := int(scored.sum())):
            raise UserError(f"No response starts within {limit:,} tokens, so none can be scored.")
        loss = float(losses_of(predictor, inputs, labels).sum()) / tokens
        count = len(np.unique(self.records))
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 80)),
            "tokens": tokens,
            "dialogues": count,
        }


def template_for(tokenizer: Tokenizer, data: DataConfig) -> str:
    if data.chat_template and "{{" not in data.chat_template:
        raise UserError(
            f"data.chat_template={data.chat_template[:60]!r} writes no message. It takes a template's "
            "own Jinja text, and not the name of a file."
        )
    return data.chat_template or own_template(tokenizer) or plain_template(tokenizer)


def texts_of(split: Split) -> Iterator[str]:
    """For a new vocabulary."""
    for _, *sides in split:
        for side in sides:
            yield from [side] if isinstance(side, str) else (m.get("content", "") for m in side)


def _examples(chat: Chat, data: DataConfig, prompt: Any, completion: Any) -> Iterator[Example]:
    if not isinstance(prompt, str):
        yield from chat.examples([*prompt, *completion], given=len(prompt))
        return
    tokenizer, prompt, special = chat.tokenizer, data.prefix + prompt, data.special_tokens
    start, ids = encode_prompts(tokenizer, [prompt, prompt + completion], special=special)
    if ids[: len(start)] != start:  # `generate` will not know what follows the prompt either
        ids = start + (tokenizer.encode_prompts if special else tokenizer.encode)([completion])[0]
    yield [*ids, tokenizer.end], [place >= len(start) for place in range(len(ids) + 1)]
