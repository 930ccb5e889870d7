"""Translation, and any other task from one text to another."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import TaskConfig
from attn_jax.data import Packing, Tokenizer, unicode_forms
from attn_jax.data.pairs import open_pairs, table_pairs
from attn_jax.data.sequences import tokenised
from attn_jax.data.tokenizers.base import start_token
from attn_jax.decoding import Beam, Greedy, Sampling
from attn_jax.errors import UserError
from attn_jax.inference.generation import Request
from attn_jax.inference.likelihood import Batch, log_probabilities, pair_batch
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.translating import Candidate, translate
from attn_jax.models import Transformer
from attn_jax.ops.losses import symmetric_divergence
from attn_jax.storage import PathLike
from attn_jax.tasks.base import (
    Heads,
    Metrics,
    Task,
    blank_tokens,
    register_task,
    report_packing,
    table_settings,
)
from attn_jax.tasks.bleu import corpus_scores
from attn_jax.training.gradients import Loss

_SAMPLE = 20_000

Pairs = Sequence[Sequence[str]]


@register_task("translation")
class Translation(Task):
    needs_decoder = True
    separable = True
    evaluates_unprepared = True
    huggingface_heads: ClassVar[Heads] = {
        "t5": ("T5ForConditionalGeneration", {}),
        "bart": ("BartForConditionalGeneration", {}),
        "marian": ("MarianMTModel", {}),
        "pegasus": ("PegasusForConditionalGeneration", {}),
    }

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig:
        return TaskConfig()

    def texts(self) -> Iterable[str]:
        return (text.strip() for pair in open_pairs(self.data, self.data.train) for text in pair)

    def digest(self, split: str) -> str:
        return open_pairs(self.data, split).digest

    def prepare(self, tokenizer: Tokenizer) -> str:
        data, frame = self.data, tokenizer.translation_frame
        room = data.row_length - len(frame.around([])) if data.too_long == "cut" else None

        def encode(pairs: list[tuple[str, ...]]) -> list[list[list[int]]]:
            read, sides, cut = (
                tokenizer.encode_prompts if data.special_tokens else tokenizer.encode,
                [],
                [],
            )
            for side, prefix in enumerate((data.prefix, "")):
                texts = [pair[side].strip() for pair in pairs]
                encoded = read([prefix + text for text in texts], target=side == 1)
                framed = (frame.around(ids[:room]) for ids in encoded)
                sides.append([ids if text else [] for ids, text in zip(framed, texts, strict=True)])
                cut.append([len(ids) > (room or math.inf) for ids in encoded])
            # One token for each pair that is cut, so that the cache keeps their count.
            marks = [[1] * any(pair) for pair in zip(*cut, strict=True)]
            return [*sides, marks] if room else sides

        split = open_pairs(data, data.train).announced()
        unicode_forms.check_training(tokenizer, split)
        if not data.special_tokens:
            what = f"of the first {_SAMPLE:,} pairs of {split.name}"
            _note_spelled(
                tokenizer, itertools.islice(split, _SAMPLE), what, "set data.special_tokens=true"
            )
        settings = ("pairs", tokenizer.digest, data.prefix, data.special_tokens, room)
        fields, fingerprint = tokenised(split, encode, settings)
        self.sides, self._start = fields[:2], start_token(self.config.decode, tokenizer)
        lengths = [side.lengths for side in self.sides]
        self.packing = Packing(lengths, data.row_length, seed=self.config.train.seed)
        report_packing(self.packing, split.name, len(lengths[0]), "pairs")
        if room and (count := len(fields[2].ids)):
            notices.say(
                f"{count:,} of the pairs are cut to data.row_length={data.row_length} tokens."
            )
        return fingerprint

    def rows_per_epoch(self) -> int:
        return len(self.packing)

    def check_split(self, split: str) -> None:
        open_pairs(self.data, split).announced()
        self._read(split)

    def batch(self, rows: np.ndarray) -> Batch:
        return pair_batch(self.packing.rows(rows), self.sides, self._start)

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
        return self._evaluate(predictor, split, quick=quick)[0]

    def evaluate_with_texts(
        self, predictor: Predictor, split: str
    ) -> tuple[Metrics, list[str], list[str]]:
        if type(self).evaluate is not Translation.evaluate:  # a subclass has measures of its own
            return super().evaluate_with_texts(predictor, split)
        return self._evaluate(predictor, split, quick=False)

    def evaluate_file(self, predictor: Predictor, path: PathLike, **options: Any) -> Metrics:
        data, trained_on = table_settings(self, options)
        pairs = list(table_pairs(path, data, trained_on=trained_on).announced())
        return self.evaluate_pairs(predictor, pairs, **options)

    def evaluate_pairs(
        self, predictor: Predictor, pairs: Pairs, *, tokenize: str | None = None, **options: Any
    ) -> Metrics:
        if not pairs:
            raise UserError("There are no sentences to evaluate on.")
        if not (request := self.request(**options)).special:
            _note_spelled(
                predictor.tokenizer, pairs, "pair(s)", "train with data.special_tokens=true"
            )
        return _scores(predictor, pairs, request, tokenize=tokenize)[0]

    def score(self, metrics: Metrics) -> float:
        # Early on BLEU is noise about 0, and the loss tells checkpoints apart better.
        return metrics["bleu"] if metrics["bleu"] >= 1 else -metrics["loss"]

    def examples(self, predictor: Predictor, split: str) -> list[str]:
        sources = [source for source, _ in self._read(split)[:5]]
        outputs = self.predict(predictor, sources)
        return [f"{source}\n  -> {output}" for source, output in zip(sources, outputs, strict=True)]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[str]:
        if not all(isinstance(text, str) for text in texts):
            raise UserError("A translation model takes texts, and not pairs of them.")
        return [best.text for best, *_ in translate(predictor, texts, self.request())]

    def translate_groups(
        self, predictor: Predictor, groups: Iterable[list[str]], n: int, **options: Any
    ) -> Iterator[list[list[Candidate]]]:
        request, line = self.request(n, **options), 1
        for texts in groups:
            yield translate(predictor, texts, request, first_line=line)
            line += len(texts)

    def generate(
        self,
        predictor: Predictor,
        prompts: Sequence[str],
        *,
        keep_special: bool | None,
        **options: Any,
    ) -> list[str]:
        keep = self.data.special_tokens if keep_special is None else keep_special
        request = self.request(**options)
        request = dataclasses.replace(request, never_blank=False, special=True, keep_special=keep)
        return [best.text for best, *_ in translate(predictor, prompts, request)]

    def log_probabilities(
        self, predictor: Predictor, pairs: Pairs, *, special: bool | None, **options: Any
    ) -> list[float]:
        request = self.request(**options)
        if special is not None:
            request = dataclasses.replace(request, special=special)
        elif not request.special:
            _note_spelled(predictor.tokenizer, pairs, "pair(s)", "pass special=True")
        return log_probabilities(predictor, pairs, request)[0].tolist() if pairs else []

    def request(self, n: int = 1, **given: Any) -> Request:
        """How to write `n` outputs, with those of `Options` that are `given`."""

        def pick(*names: str) -> dict[str, Any]:
            return {name: given[name] for name in names if name in given}

        lengths = pick("beam", "length_penalty", "max_length", "min_length")
        lengths.setdefault("beam", max(n, self.config.decode.beam))
        decode = dataclasses.replace(self.config.decode, **lengths)
        sampling = pick("temperature", "top_k", "top_p")
        if sampling and (given.get("beam", 1) > 1 or n > 1):
            raise UserError(
                "Sampling gives one output, and takes no beam. Choose one or the other."
            )
        if given.get("split_sentences") and n > 1:
            raise UserError(
                "A paragraph has one translation. Choose n-best or splitting, not both."
            )
        search: Greedy | Beam = Sampling(**sampling) if sampling else Greedy()
        if not sampling and (decode.beam, n) != (1, 1):
            search = Beam(
                decode.beam, alpha=decode.length_penalty, offset=decode.length_offset, outputs=n
            )
        return Request(
            strategy=search,
            decode=decode,
            prefix=given.get("prefix", self.data.prefix),
            special=self.data.special_tokens,
            keep_special=self.data.special_tokens,
            split_in=self.data.source if given.get("split_sentences") else None,
            **pick("batch_size", "seed"),
        )

    def _evaluate(
        self, predictor: Predictor, split: str, *, quick: bool
    ) -> tuple[Metrics, list[str], list[str]]:
        request, pairs = self.request(beam=1) if quick else self.request(), self._read(split)
        unicode_forms.check_pairs(predictor.tokenizer, pairs, open_pairs(self.data, split).files)
        metrics, outputs = _scores(predictor, pairs, request, chrf=not quick)
        return metrics, outputs, [target for _, target in pairs]

    def _read(self, split: str) -> list[tuple[str, ...]]:
        records = open_pairs(self.data, split)
        if not (pairs := list(records)):
            raise UserError(f"{records.name} is empty.")
        return pairs


def _scores(
    predictor: Predictor, pairs: Pairs, request: Request, **scoring: Any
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


def _note_spelled(
    tokenizer: Tokenizer, pairs: Iterable[Sequence[str]], what: str, cure: str
) -> None:
    if found := tokenizer.spelled_markers(map(" ".join, pairs)):
        notices.say(
            f"{len(found):,} {what} spell a special token, such as {found[0]}, which is read as "
            f"plain text. To read it as the token, {cure}."
        )
