"""A language model, as GPT is: each token of a text, or of a response, follows from those before it."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Int, PRNGKeyArray

from attn_jax import notices
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.batching.packing import Packing
from attn_jax.data.examples import TEXT_OR_DIALOGUES
from attn_jax.data.examples.documents import is_held_out
from attn_jax.data.files.splits import Split
from attn_jax.data.tokenizers.base import end_tokens
from attn_jax.data.tokenizers.chat import Chat, own_template
from attn_jax.errors import UserError
from attn_jax.inference import continuing
from attn_jax.inference.context_lengths import losses_by_position
from attn_jax.inference.generation import Request, search_request
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Decoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.tasks.base import Heads, Metrics, blank_tokens, register_task
from attn_jax.tasks.decoder import responses
from attn_jax.tasks.decoder.responses import Responses
from attn_jax.tasks.encoder_decoder.text_to_text import note_spelled
from attn_jax.tasks.lengths import grown, report_packing, row_limit
from attn_jax.tasks.reading import ReadingTask
from attn_jax.tasks.running_text import (
    HELD_OUT_SHARE,
    HELD_OUT_TOKENS,
    WRITING_KEYS,
    RunningText,
)
from attn_jax.training.gradients import Loss
from attn_jax.viz.lengths import LengthScores

_SCORED_AT_ONCE = 4096  # windows
_FOR_TRANSLATORS = ("glossary", "mbr", "placeholders", "source", "split_sentences", "to")


class Batch(NamedTuple):
    tokens: Tokens
    labels: Int[AnyArray, "batch length"]


@register_task("causal_lm")
class CausalLM(RunningText):
    needs_encoder = False
    roles = TEXT_OR_DIALOGUES
    reads = (*WRITING_KEYS, "data.chat_template")
    huggingface_heads: ClassVar[Heads] = {
        "gpt2": ("GPT2LMHeadModel", {}),
        "llama": ("LlamaForCausalLM", {}),
        "qwen2": ("Qwen2ForCausalLM", {}),
        "qwen3": ("Qwen3ForCausalLM", {}),
    }
    _ended = True
    _responses: Responses | None = None
    """After `prepare`, if it learns from dialogues."""

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig:
        return TaskConfig()

    def window(self, tokenizer: Tokenizer) -> int:
        return self.data.row_length

    def texts(self) -> Iterable[str]:
        split = self.open(self.data.train)
        return responses.texts_of(split) if _has_dialogues(split) else super().texts()

    def prepare(self, tokenizer: Tokenizer) -> str:
        if not _has_dialogues(split := self.open_training()):
            return super().prepare(tokenizer)
        if self.once(split, "chats", lambda: any(isinstance(r[1], list) for r in split)):
            template = responses.template_for(tokenizer, self.data)
            self.data = dataclasses.replace(self.data, chat_template=template)
        limit = self.data.row_length if self.data.too_long else row_limit(self.config)
        self.tokenizer, self._is_prepared = tokenizer, True
        self._responses = found = Responses.read(split, tokenizer, self.data, limit, self)
        lengths = found.inputs.lengths
        if not self.data.too_long:
            self.data = grown(self.data, self.config, lengths.max())
        if is_held_out(self.data, self.data.validation):
            lengths = lengths[: found.first_held_out(HELD_OUT_SHARE, HELD_OUT_TOKENS)]
            if count := len(found.inputs) - len(lengths):
                notices.say(f"No validation file, so the last {count:,} dialogues are held out.")
                self._held_out = found.after(len(lengths))
        self._packing = Packing([lengths], self.data.row_length, seed=self.config.train.seed)
        report_packing(self._packing, split.name, len(lengths), "dialogues")
        return f"{found.fingerprint}:{len(lengths)}"

    def rows_per_epoch(self) -> int:
        return len(self._packing) if self._responses else super().rows_per_epoch()

    def check_examples(self, split: Split) -> None:
        (ReadingTask if _has_dialogues(split) else RunningText).check_examples(self, split)

    def check_lengths(self, tokenizer: Tokenizer, split: str) -> None:
        if not is_held_out(self.data, split) and _has_dialogues(opened := self.open(split)):
            self.tokens_of(opened, tokenizer)

    def tokens_of(self, split: Split, tokenizer: Tokenizer) -> tuple[Any, str]:
        if not _has_dialogues(split):
            return super().tokens_of(split, tokenizer)
        found = Responses.read(split, tokenizer, self.data, self.config.model.max_length, self)
        return found, found.fingerprint

    def batch(self, rows: np.ndarray) -> Batch:
        """Each document or dialogue of a row sees only itself, and counts its own positions."""
        if self._responses:
            placed = self._packing.rows(rows)
            return Batch(
                Tokens(*placed.fill(self._responses.inputs)), placed.fill(self._responses.labels)[0]
            )
        tokens, places = self.windows(rows, more=1), np.arange(self.data.row_length)
        starts = tokens[:, :-1] == self.tokenizer.end
        ids = np.where(starts, continuing.document_start(self.tokenizer), tokens[:, :-1])
        starts[:, 0] = True
        positions = places - np.maximum.accumulate(starts * places, axis=1)
        parts = (ids, starts.cumsum(axis=1), positions)
        return Batch(Tokens(*(part.astype(np.int32) for part in parts)), tokens[:, 1:])

    def blank(self) -> Batch:
        tokens = blank_tokens(self.data.row_length)
        return Batch(tokens, tokens.ids)

    def losses(self, model: Decoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        counted = (batch.tokens.segments != 0) & (batch.labels >= 0)
        return {"causal_lm": Loss(model.loss(*batch, key=key), counted.sum())}

    def measure(
        self, predictor: Predictor, tokens: Int[np.ndarray, " tokens"] | Responses
    ) -> Metrics:
        """Every token counts once, each document's end too. A long one is read a row at a time."""
        if isinstance(tokens, Responses):
            return tokens.measure(predictor)
        tokenizer, length = (
            predictor.tokenizer,
            min(self.data.row_length, self.config.model.max_length),
        )
        edges = np.union1d([0, len(tokens)], np.flatnonzero(tokens == tokenizer.end) + 1)
        total, words, windows = 0.0, 0, list[continuing.Window]()
        for start, end in itertools.pairwise(edges):
            ids = [continuing.document_start(tokenizer), *tokens[start:end].tolist()]
            words += len(tokenizer.decode(ids).split())
            windows += [(ids[at : at + length + 1], 1) for at in range(0, end - start, length)]
            if len(windows) >= _SCORED_AT_ONCE or end == len(tokens):
                total, windows = (
                    total + float(continuing.window_losses(predictor, windows).sum()),
                    [],
                )
        unigrams = self._unigram_losses
        return {
            "loss": total / len(tokens),
            **({} if unigrams is None else {"unigram_loss": float(unigrams[tokens].mean())}),
            "perplexity": math.exp(min(total / len(tokens), 80)),
            "word_perplexity": math.exp(min(total / max(1, words), 80)),
            "tokens": len(tokens),
            "words": words,
        }

    def scores_by_length(
        self, predictor: Predictor, lengths: Sequence[int], split: str | Split
    ) -> LengthScores:
        """On a split of its own data, or on a file that is open."""
        model, longest = self.config.model, max(lengths)
        if model.positions == "learned" and longest > model.max_length:
            raise UserError(
                f"This model has learned positions for {model.max_length:,} tokens, so it cannot read "
                f"{longest:,}. Choose shorter lengths, or train with another model.positions."
            )
        tokens = self.held_out(predictor.tokenizer, split) if isinstance(split, str) else None
        if tokens is None:
            self.check_examples(split := self.open(split) if isinstance(split, str) else split)
            tokens = self.tokens_of(split, predictor.tokenizer)[0]
        if isinstance(tokens, Responses):
            raise UserError(
                "Scoring by length needs running text, and not dialogues. Name a file of it."
            )
        if len(tokens) < longest:
            raise UserError(
                f"The text has {len(tokens):,} tokens, too few for a length of {longest:,}. Choose "
                "shorter lengths, or a longer text."
            )
        found = {n: losses_by_position(predictor, tokens, n) for n in sorted(set(lengths))}
        return LengthScores(
            loss={n: float(totals.sum()) / len(tokens) for n, (totals, _) in found.items()},
            tokens=len(tokens),
            by_position=np.divide(*found[longest]),
            trained_length=self.data.row_length if self.config.train.lengths else model.max_length,
        )

    def request(self, tokenizer: Tokenizer, n: int = 1, **given: Any) -> Request:
        if unused := [name for name in _FOR_TRANSLATORS if given.get(name)]:
            raise UserError(f"A causal model continues a text, and takes no {' or '.join(unused)}.")
        settings = {"prefix": self.data.prefix, "keep_special": self.data.special_tokens}
        return search_request(self.config.decode, n, given, one_line=False, **settings)

    def generate(
        self,
        predictor: Predictor,
        prompts: Sequence[Any],
        *,
        keep_special: bool | None,
        **options: Any,
    ) -> list[str]:
        request = self.request(predictor.tokenizer, **options)
        if keep_special is not None:
            request = dataclasses.replace(request, keep_special=keep_special)
        if all(isinstance(prompt, str) for prompt in prompts):
            texts = [request.prefix + prompt for prompt in prompts]
            encoded = continuing.encode_prompts(predictor.tokenizer, texts, special=True)
            return continuing.continuations(predictor, encoded, request)
        if "prefix" in options:
            raise UserError("A conversation takes no prefix. Put that in a system message.")
        chat, encoded = self._chat(predictor.tokenizer), []
        for number, messages in zip(predictor.numbers, prompts, strict=False):
            try:
                encoded.append(chat.prompt(messages))
            except UserError as error:
                raise UserError(f"Conversation {number}: {error}") from None
        ends = tuple(dict.fromkeys((*end_tokens(request.decode, chat.tokenizer), *chat.turn_ends)))
        request = dataclasses.replace(
            request, decode=dataclasses.replace(request.decode, end_tokens=ends)
        )
        return continuing.continuations(predictor, encoded, request)

    def _chat(self, tokenizer: Tokenizer) -> Chat:
        if not (template := self.data.chat_template or own_template(tokenizer)):
            raise UserError(
                "This model has no chat template, and has not learned from conversations. Give it "
                "plain texts to continue, or first train it on a column of messages."
            )
        return Chat(tokenizer, template)

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[str]:
        if not all(isinstance(text, str) for text in texts):
            raise UserError("This model takes texts, and not pairs of them.")
        return self.generate(predictor, texts, keep_special=None)

    def log_probabilities(
        self,
        predictor: Predictor,
        pairs: Sequence[Sequence[str]],
        *,
        special: bool | None,
        **options: Any,
    ) -> list[float]:
        prefix = self.request(predictor.tokenizer, **options).prefix
        if special is None and not (special := self.data.special_tokens):
            note_spelled(predictor.tokenizer, pairs, "pair(s)", "pass special=True")
        pairs = [(prefix + prompt, rest) for prompt, rest in pairs]
        return continuing.log_probabilities(predictor, pairs, special=bool(special)).tolist()


def _has_dialogues(split: Split) -> bool:
    return split.texts == 2
