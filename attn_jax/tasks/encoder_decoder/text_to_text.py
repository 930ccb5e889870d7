"""What every task of an encoder-decoder can do with its model: write a text for a text, and score one."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attn_jax import notices
from attn_jax.data import Tokenizer
from attn_jax.data.examples.directions import Tags
from attn_jax.errors import UserError
from attn_jax.inference.generation import Request, search_request
from attn_jax.inference.likelihood import log_probabilities
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.translating import translate
from attn_jax.tasks.base import Task

Pairs = Sequence[Sequence[str]]
"""Each is a source and its reference, and perhaps further references."""
_SUMMARISERS = ("bart", "pegasus")
_TRANSLATORS = (None, "marian", "m2m_100")  # T5, BART and Pegasus learned from documents


class TextToText(Task):
    needs_decoder = True
    separable = True

    @property
    def means_special(self) -> bool:
        """Whether special tokens are read in texts, and kept in outputs, unless a call says otherwise."""
        return self.data.special_tokens

    def tags(self, tokenizer: Tokenizer, given: Mapping[str, Any]) -> Tags:
        """For the languages among the `given` options."""
        if given.keys() & {"to", "source"}:
            raise UserError("This model does not translate, so it takes no language.")
        return Tags()

    def request(self, tokenizer: Tokenizer, n: int = 1, **given: Any) -> Request:
        """How to write `n` outputs, with those of `Options` that are `given`."""
        splits = given.get("split_sentences", self._reads_sentences(given))
        language = given.get("source", self.data.directions[0][0])
        # Nobody has looked whether a first edition's tags, such as <formal>, only steer its model.
        may_keep = self.data.edition > 1 and not self.means_special
        keeps = self.config.decode.placeholders
        keeps = may_keep and self._reads_sentences(given) if keeps is None else keeps
        return search_request(
            self.config.decode,
            n,
            given,
            prefix=self.data.prefix,
            tags=self.tags(tokenizer, given),
            special=self.means_special,
            keep_special=self.means_special,
            split_in=language if splits else None,
            placeholders=given.get("placeholders", keeps),
        )

    def whole_request(self, predictor: Predictor, n: int = 1, **given: Any) -> Request:
        """As `request`, but a summariser leaves nothing of a long document out, unless the call says so."""
        request, model, trained = (
            self.request(predictor.tokenizer, n, **given),
            self.config.model,
            self.config.train.lengths,
        )
        is_told = request.prefix.lower().startswith("summarize")
        summarises = self.settings.metric == "rouge" or (
            model.family in _SUMMARISERS and not trained
        )
        if predictor.told_to_cut or not (is_told or summarises):
            return request
        length = min(self.data.row_length, model.max_length) if trained else model.max_length
        return dataclasses.replace(request, part_length=length)

    def _reads_sentences(self, given: Mapping[str, Any]) -> bool:
        """A run has stored it. For an older one and for an import, the kind of model tells."""
        if self.config.decode.split_sentences is not None:
            return self.config.decode.split_sentences
        if self.means_special or self.settings.metric != "bleu" or self.data.target_length:
            return False
        told_to_translate = given.get("prefix", self.data.prefix).startswith("translate ")
        return told_to_translate or self.config.model.family in _TRANSLATORS

    def generate(
        self,
        predictor: Predictor,
        prompts: Sequence[Any],
        *,
        keep_special: bool | None,
        **options: Any,
    ) -> list[str]:
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise UserError("Conversations are for a causal model. Give this one plain texts.")
        keep = (self.means_special or None) if keep_special is None else keep_special
        request = self.request(
            predictor.tokenizer, **{"split_sentences": False, "placeholders": False} | options
        )
        request = dataclasses.replace(request, one_line=False, special=True, keep_special=keep)
        return [best.text for best, *_ in translate(predictor, prompts, request)]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[str]:
        if not all(isinstance(text, str) for text in texts):
            raise UserError("This model takes texts, and not pairs of them.")
        return [
            best.text for best, *_ in translate(predictor, texts, self.whole_request(predictor))
        ]

    def log_probabilities(
        self, predictor: Predictor, pairs: Pairs, *, special: bool | None, **options: Any
    ) -> list[float]:
        request = self.request(predictor.tokenizer, **options)
        if special is not None:
            request = dataclasses.replace(request, special=special)
        elif not request.special:
            note_spelled(predictor.tokenizer, pairs, "pair(s)", "pass special=True")
        return log_probabilities(predictor, pairs, request)[0].tolist() if pairs else []


def note_spelled(
    tokenizer: Tokenizer, pairs: Iterable[Sequence[str]], what: str, cure: str
) -> None:
    if found := tokenizer.spelled_markers(map(" ".join, pairs)):
        notices.say(
            f"{len(found):,} {what} spell a special token, such as {found[0]}, which is read as "
            f"plain text. To read it as the token, {cure}."
        )
