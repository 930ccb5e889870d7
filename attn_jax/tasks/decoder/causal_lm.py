"""A language model, as GPT is: each token is predicted from those before it."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Int, PRNGKeyArray

from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference import continuing
from attn_jax.inference.context_lengths import losses_by_position
from attn_jax.inference.generation import Request, search_request
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Decoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.tasks.base import Heads, Metrics, blank_tokens, register_task
from attn_jax.tasks.encoder_decoder.text_to_text import note_spelled
from attn_jax.tasks.running_text import WRITING_KEYS, RunningText
from attn_jax.training.gradients import Loss
from attn_jax.viz.lengths import LengthScores

_SCORED_AT_ONCE = 4096  # windows


class Batch(NamedTuple):
    tokens: Tokens
    labels: Int[AnyArray, "batch length"]


@register_task("causal_lm")
class CausalLM(RunningText):
    needs_encoder = False
    reads = WRITING_KEYS
    huggingface_heads: ClassVar[Heads] = {
        "gpt2": ("GPT2LMHeadModel", {}),
        "llama": ("LlamaForCausalLM", {}),
        "qwen2": ("Qwen2ForCausalLM", {}),
        "qwen3": ("Qwen3ForCausalLM", {}),
    }
    _ended = True

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig:
        return TaskConfig()

    def window(self, tokenizer: Tokenizer) -> int:
        return self.data.row_length

    def batch(self, rows: np.ndarray) -> Batch:
        """Rows are full. Each document in one sees only itself, and counts its own positions."""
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
        return {"causal_lm": Loss(model.loss(*batch, key=key), (batch.tokens.segments != 0).sum())}

    def measure(self, predictor: Predictor, tokens: Int[np.ndarray, " tokens"]) -> Metrics:
        """Every token counts once, each document's end too. A long one is read a row at a time."""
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
        if unused := sorted(
            name for name in ("to", "source", "split_sentences", "glossary") if given.get(name)
        ):
            raise UserError(f"A causal model continues a text, and takes no {' or '.join(unused)}.")
        settings = {"prefix": self.data.prefix, "keep_special": self.data.special_tokens}
        return search_request(self.config.decode, n, given, one_line=False, **settings)

    def generate(
        self,
        predictor: Predictor,
        prompts: Sequence[str],
        *,
        keep_special: bool | None,
        **options: Any,
    ) -> list[str]:
        request = self.request(predictor.tokenizer, **options)
        if keep_special is not None:
            request = dataclasses.replace(request, keep_special=keep_special)
        return continuing.continuations(predictor, prompts, request)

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
