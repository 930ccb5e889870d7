"""What the tasks that learn from plain text share: its held-out end, and windows on its tokens."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int

from attn_jax import notices
from attn_jax.data import Tokenizer
from attn_jax.data.batching.sampling import window_starts
from attn_jax.data.examples import DOCUMENTS, Roles
from attn_jax.data.examples.documents import is_held_out, lines_of, token_stream
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError
from attn_jax.inference.predictor import Predictor
from attn_jax.tasks.base import Metrics
from attn_jax.tasks.reading import ReadingTask

HELD_OUT_SHARE, HELD_OUT_TOKENS = 0.05, 200_000
WRITING_KEYS = ("data.prefix", "data.special_tokens", "decode.*")
_COUNTED_FOR_UNIGRAMS = 2**22  # tokens, in stretches from all over the text
_STRETCHES = 64


class Corpus(ReadingTask):
    """Learns from plain text, whose end is held out where there is no validation file."""

    separable = True
    _held_out: Any = None
    _is_prepared = False
    _unigram_losses: Float[np.ndarray, " vocab"] | None = None

    def measure(self, predictor: Predictor, tokens: Any) -> Metrics:
        raise NotImplementedError

    def tokens_of(self, split: Split, tokenizer: Tokenizer) -> tuple[Any, str]:
        """As `measure` takes them, with their fingerprint."""
        raise NotImplementedError

    def texts(self) -> Iterable[str]:
        lines = lines_of(self.open(self.data.train))
        with notices.progress_bar("Reading", iterable=lines, unit=" lines", unit_scale=True) as bar:
            yield from bar

    def check_examples(self, split: Split) -> None:
        if not self.once(split, "text", lambda: any(lines_of(split))):
            raise UserError(f"{split.name} has only blank lines.")
        self.say_once(split.notes)

    def check_split(self, split: str) -> None:
        too_short = self._is_prepared and self._held_out is None
        if too_short or not is_held_out(self.data, split):
            super().check_split(split)

    def evaluate(self, predictor: Predictor, split: str, *, quick: bool = False) -> Metrics:
        held_out = self.held_out(predictor.tokenizer, split)
        return (
            super().evaluate(predictor, split)
            if held_out is None
            else self.measure(predictor, held_out)
        )

    def held_out(self, tokenizer: Tokenizer, split: str) -> Any:
        """The split's tokens, if it is the end of the training text."""
        if not self._is_prepared and is_held_out(self.data, split):
            self.prepare(tokenizer)
        return self._held_out if split == self.data.validation else None

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        return self.measure(predictor, self.tokens_of(split, predictor.tokenizer)[0])


class RunningText(Corpus):
    """A subclass says how many tokens a row takes, and `measure`s a text."""

    roles: ClassVar[Roles] = DOCUMENTS
    needs_decoder = True
    _ended: ClassVar[bool] = False
    """Whether the end token follows each document."""

    def window(self, tokenizer: Tokenizer) -> int:
        raise NotImplementedError

    def prepare(self, tokenizer: Tokenizer) -> str:
        self.tokenizer, self._window, self._is_prepared = tokenizer, self.window(tokenizer), True
        self.tokens, fingerprint = self.tokens_of(documents := self.open_training(), tokenizer)
        if is_held_out(self.data, self.data.validation) and (cut := self._last_start()):
            notices.say(
                f"No validation file, so the last {len(self.tokens) - cut:,} tokens are held out."
            )
            self.tokens, self._held_out = self.tokens[:cut], self.tokens[cut:]
        stretches = np.array_split(self.tokens, _STRETCHES)
        sample = np.concatenate([each[: _COUNTED_FOR_UNIGRAMS // _STRETCHES] for each in stretches])
        counts = np.bincount(sample, minlength=tokenizer.size) + 1
        self._unigram_losses = -np.log(counts / counts.sum())
        notices.say(
            f"{documents.name}: {len(self.tokens):,} tokens in {self.rows_per_epoch():,} rows."
        )
        return f"{fingerprint}:{len(self.tokens)}"

    def rows_per_epoch(self) -> int:
        return -(-len(self.tokens) // self._window)

    def windows(self, rows: Int[np.ndarray, " rows"], *, more: int = 0) -> np.ndarray:
        """Each row's tokens, and `more` of those that follow them."""
        starts = window_starts(rows, len(self.tokens), self._window, self.config.train.seed)
        places = (starts[:, None] + np.arange(self._window + more)) % len(self.tokens)
        return self.tokens[places].astype(np.int32)

    def tokens_of(self, split: Split, tokenizer: Tokenizer) -> tuple[Any, str]:
        special = self.data.special_tokens
        return token_stream(split, tokenizer, self, ended=self._ended, special=special)

    def _last_start(self) -> int:
        """Where the held-out text starts: with a document, if one starts near enough."""
        size = int(min(HELD_OUT_SHARE * len(self.tokens), HELD_OUT_TOKENS))
        cut = len(self.tokens) - size
        ends = np.flatnonzero(self.tokens[cut - size : cut] == self.tokenizer.end)
        return size and (cut - size + int(ends[-1]) + 1 if len(ends) else cut)
