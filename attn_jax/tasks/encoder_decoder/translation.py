"""Translation, summarising, and any other task that is learned from pairs of texts."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from attn_jax import notices, ops
from attn_jax.config import DataConfig, TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.batching.packing import Packing
from attn_jax.data.batching.sampling import Turns
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.cache import tokenised
from attn_jax.data.examples import PAIRS, directions, placeholders
from attn_jax.data.examples.directions import Tags
from attn_jax.data.examples.overlap import Overlap, overlap
from attn_jax.data.files.splits import MissingSplit, Split
from attn_jax.data.languages import language_of
from attn_jax.data.tokenizers import unicode_forms
from attn_jax.data.tokenizers.base import start_token
from attn_jax.data.tokenizers.sentences import split_sentences
from attn_jax.errors import UserError, suggestion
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
    MetricsOfTexts,
    blank_tokens,
    refuse_options,
    register_task,
)
from attn_jax.tasks.encoder_decoder.text_to_text import Pairs, TextToText, note_spelled
from attn_jax.tasks.lengths import check_within, grown, report_packing, row_limit, rows_grow
from attn_jax.tasks.metrics import bleu, rouge
from attn_jax.tasks.reading import ReadingTask
from attn_jax.training.gradients import Loss

_SAMPLE, _SENTENCE_SAMPLE = 20_000, 1000
_FEW_PARAGRAPHS = 0.2  # a corpus of sentences has some lines of two, and a splitter errs
_FEW_PLACEHOLDERS = 5
_METRICS = ("bleu", "rouge")


class _Encoded(NamedTuple):
    """One corpus's training data, in one direction."""

    name: str
    sides: Sequence[Sequences]
    fingerprint: str
    held_out: list[int]
    """The pairs that validation or the test has too."""


class _Packed(NamedTuple):
    sides: Sequence[Sequences]
    packing: Packing


@register_task("translation")
class Translation(ReadingTask, TextToText):
    roles = PAIRS
    reads = (
        *("task.label_smoothing", "task.consistency", "task.metric", "decode.*"),
        *("data.source", "data.target", "data.pairs", "data.temperature", "data.prefix"),
        *("data.special_tokens", "data.target_length", "data.mix"),
    )
    huggingface_heads: ClassVar[Heads] = {
        "t5": ("T5ForConditionalGeneration", {}),
        "mt5": ("MT5ForConditionalGeneration", {}),
        "bart": ("BartForConditionalGeneration", {}),
        "marian": ("MarianMTModel", {}),
        "pegasus": ("PegasusForConditionalGeneration", {}),
        "m2m_100": ("M2M100ForConditionalGeneration", {}),
    }

    single_sentences: bool | None = None
    """After `prepare`: whether it learns from sentences, so that a paragraph must be split."""
    trains_on_validation = False
    """After `prepare`: whether validation has every one of its pairs, as in a first try on a few."""
    drops_placeholders = False
    """After `prepare`: whether its targets mostly lack the tags and placeholders of their sources."""

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig:
        return TaskConfig()

    def texts(self) -> Iterable[str]:
        splits = (self._open(data, data.train) for data in self._training)
        return (text.strip() for split in splits for pair in split for text in pair)

    def markers(self) -> list[str]:
        targets = {target for _, target in self.data.directions if self.data.pairs}
        return list(map(directions.TARGET_TAG.format, sorted(targets)))

    def digest(self, split: str) -> str:
        if split == self.data.train:
            return "+".join(self._open(data, data.train).digest for data in self._training)
        return "+".join(self._open(data, split).digest for data in self._directions.values())

    def prepare(self, tokenizer: Tokenizer) -> str:
        self._start = start_token(self.config.decode, tokenizer)
        encoded = [self._encode(tokenizer, data, n) for n, data in enumerate(self._training)]
        for each in encoded if rows_grow(self.data) else ():
            self._grow_rows(each.name, *(side.lengths for side in each.sides))
        if self.data.test is None and all(len(e.held_out) == len(e.sides[0]) for e in encoded):
            self.trains_on_validation, encoded = True, [e._replace(held_out=[]) for e in encoded]
        self.packed = list(map(self._pack, encoded))
        if self.data.edition > 1:
            self.single_sentences = all(self._has_sentences(tokenizer, e.sides[0]) for e in encoded)
            self.drops_placeholders = _drops_placeholders(tokenizer, encoded)
        rows = np.array([len(each.packing) for each in self.packed])
        pairs = np.array([each.packing.examples for each in self.packed])
        drawn, shares = (
            (pairs / pairs.max()) ** (1 / self.data.temperature),
            [*self.data.shares.values()],
        )
        if shares:
            drawn = drawn.reshape(1 + len(shares), -1)
            drawn = (drawn.T / drawn.sum(axis=1) * [1 - sum(shares), *shares]).T.ravel()
        self._turns = Turns(drawn * rows / pairs)
        if self.data.pairs or shares:
            names = [each.name for each in encoded] if shares else self._directions
            notices.say(
                f"Pairs are drawn as {', '.join(map('{} {:.1%}'.format, names, drawn / drawn.sum()))}."
            )
        return "+".join(each.fingerprint for each in encoded)

    def rows_per_epoch(self) -> int:
        return sum(len(each.packing) for each in self.packed)

    def check_split(self, split: str) -> None:
        for data in self._directions.values():
            self.check_examples(self._open(data, split))

    def check_lengths(self, tokenizer: Tokenizer, split: str) -> None:
        for data in self._directions.values():
            self._check_lengths(tokenizer, data, self._open(data, split))

    def batch(self, rows: np.ndarray) -> Batch:
        turns, numbers = self._turns.of(rows)
        parts = [
            pair_batch(
                packing.rows(numbers[turns == n]), sides, self._start, self.data.target_length
            )
            for n, (sides, packing) in enumerate(self.packed)
            if n in turns
        ]
        places = turns.argsort(kind="stable").argsort()
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[places], *parts)

    def blank(self) -> Batch:
        target = blank_tokens(self.data.target_length or self.data.row_length)
        return Batch(blank_tokens(self.data.row_length), target, target.ids)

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
        """With several pairs, each measure is their mean, and `bleu_en-de` and the like are their own."""
        each, metric = dict[str, Metrics](), self.settings.metric
        for name, data in self._directions.items():
            options = self._languages(data) | ({"beam": 1} if quick else {})
            pairs = self.examples_of(self._open(data, split))
            request = self.request(predictor.tokenizer, sample=False, **options)
            request = dataclasses.replace(request, one_shape=quick)
            each[name], outputs = _scores(predictor, pairs, request, metric, chrf=not quick)
        if self.data.pairs:
            return _combined(each)
        if metric == "bleu" and all(len(pair) == 2 for pair in pairs):
            return MetricsOfTexts(each[name], outputs, [pair[1] for pair in pairs])
        return each[name]

    def evaluate_file(self, predictor: Predictor, path: PathLike, **options: Any) -> Metrics:
        data = self.data
        if data.pairs or directions.is_multilingual(predictor.tokenizer):
            self.tags(predictor.tokenizer, options)  # which asks for a language that is not known
            data = directions.asked(data, options.get("to"), options.get("source"))
            data = dataclasses.replace(data, path=None, found_columns=())
        pairs = list(self.open_file(path, data, options).announced())
        refuse_options(
            self, {n: options[n] for n in ("label", "classes", "no_answer") if n in options}
        )
        return self.evaluate_pairs(predictor, pairs, **options)

    def evaluate_pairs(
        self,
        predictor: Predictor,
        pairs: Pairs,
        *,
        tokenize: str | None = None,
        metric: str | None = None,
        **options: Any,
    ) -> Metrics:
        if not pairs:
            raise UserError("There are no sentences to evaluate on.")
        if (metric := metric or self.settings.metric) not in _METRICS:
            raise UserError(f"Unknown metric {metric!r}. {suggestion(metric, _METRICS)}")
        if tokenize and metric != "bleu":
            raise UserError(
                "--tokenize chooses the tokenizer of BLEU, and this is scored by ROUGE."
            )
        if not (request := self.request(predictor.tokenizer, sample=False, **options)).special:
            cure = "train with data.special_tokens=true"
            note_spelled(predictor.tokenizer, pairs, "pair(s)", cure)
        return _scores(predictor, pairs, request, metric, tokenize=tokenize)[0]

    def score(self, metrics: Metrics) -> float:
        if "rouge1" in metrics:
            return (metrics["rouge1"] + metrics["rouge2"] + metrics["rougeL"]) / 3
        # Early on BLEU is noise about 0, and the loss tells checkpoints apart better.
        found = metrics["bleu" if "bleu" in metrics else "char_bleu"]
        return found if found >= 1 else -metrics["loss"]

    def examples(self, predictor: Predictor, split: str) -> list[str]:
        lines = list[str]()
        for data in self._directions.values():
            pairs = self.examples_of(self._open(data, split))[: max(1, 5 // len(self._directions))]
            request = self.request(predictor.tokenizer, sample=False, **self._languages(data))
            found = translate(predictor, [pair[0] for pair in pairs], request)
            lines += [
                f"{pair[0]}\n  -> {each[0].text}" for pair, each in zip(pairs, found, strict=True)
            ]
        return lines

    def translate(
        self, predictor: Predictor, texts: Sequence[str], n: int, **options: Any
    ) -> list[list[Candidate]]:
        return translate(predictor, texts, self.whole_request(predictor, n, **options))

    def tags(self, tokenizer: Tokenizer, given: Mapping[str, Any]) -> Tags:
        to, data, train = given.get("to"), self.data, self.config.train
        # Only a run's `data.target` says what a model writes. An import's is the default.
        trained = bool(train.lengths)
        if to and trained and not (data.pairs or directions.is_multilingual(tokenizer)):
            if (language_of(to) or to) == (language_of(data.target) or data.target):
                to = None
            elif not directions.target_tags(tokenizer):
                raise UserError(f"This model writes only {data.target}, and not {to}.")
        return directions.tags_for(tokenizer, data, to, given.get("source"))

    @property
    def _directions(self) -> dict[str, DataConfig]:
        return directions.for_each_pair(self.data)

    @property
    def _training(self) -> list[DataConfig]:
        """Each direction of each corpus, the main one first."""
        corpora = self.data, *directions.corpora(self.data).values()
        return [each for data in corpora for each in directions.for_each_pair(data).values()]

    def _languages(self, data: DataConfig) -> dict[str, Any]:
        """The options that choose this direction."""
        return {"to": data.target, "source": data.source} if self.data.pairs else {}

    def _open(self, data: DataConfig, split: str) -> Split:
        if not self.data.pairs:
            return (
                self.roles.open(data, split) if data.path in self.data.shares else self.open(split)
            )
        return self.roles.open(data, directions.split_of_pair(data, split))

    def _check_lengths(self, tokenizer: Tokenizer, data: DataConfig, split: Split) -> None:
        limit = self.config.model.max_length

        def check() -> None:
            *sides, _ = self._framed(tokenizer, data, list(split), (None, None))
            lengths = np.max([list(map(len, side)) for side in sides], axis=0)
            check_within(lengths, limit, split.name, "pairs")

        self.once(split, ("lengths", self._framing(tokenizer, data), limit), check)

    def _framing(self, tokenizer: Tokenizer, data: DataConfig) -> object:
        """All that `_framed` depends on."""
        tags = self.tags(tokenizer, self._languages(data))
        return tokenizer.digest, data.prefix, data.special_tokens, data.edition, tags

    def _framed(
        self, tokenizer: Tokenizer, data: DataConfig, pairs: Pairs, limits: Sequence[int | None]
    ) -> list[list[list[int]]]:
        """Sources and targets within their `limits`, and one token for each pair that is cut."""
        frame, tags = tokenizer.translation_frame, self.tags(tokenizer, self._languages(data))
        read = tokenizer.encode_prompts if data.special_tokens else tokenizer.encode
        sides, cut = [], []
        for side, (prefix, limit) in enumerate(zip((data.prefix, ""), limits, strict=True)):
            room = limit and limit - len(frame.around(tags[side]))
            texts = [pair[side].strip() for pair in pairs]
            if data.edition > 1:
                texts = unicode_forms.as_known(tokenizer, texts, target=side == 1)
            encoded = read([prefix + text for text in texts], target=side == 1)
            framed = (frame.around([*tags[side], *ids[:room]]) for ids in encoded)
            sides.append([ids if text else [] for ids, text in zip(framed, texts, strict=True)])
            cut.append([len(ids) > (room or math.inf) for ids in encoded])
        return [*sides, [[1] * any(pair) for pair in zip(*cut, strict=True)]]

    def _encode(self, tokenizer: Tokenizer, data: DataConfig, place: int) -> _Encoded:
        limits = _row_lengths(data) if self.cuts else (None, None)

        def encode(records: list[tuple[str, ...]]) -> list[list[list[int]]]:
            pairs = [(source, each) for source, *all_ in records for each in all_]
            return self._framed(tokenizer, data, pairs, limits)[: 2 + self.cuts]

        def spelled_markers() -> list[str]:
            return tokenizer.spelled_markers(map(" ".join, itertools.islice(split, _SAMPLE)))

        is_only = not (self.data.pairs or place)
        split = self.open_training() if is_only else self._open(data, data.train).announced()
        if not data.special_tokens:
            found = self.once(split, ("spelled", tokenizer.digest), spelled_markers)
            what = f"of the first {_SAMPLE:,} pairs of {split.name}"
            note_spelled(tokenizer, zip(found), what, "set data.special_tokens=true")
        settings = ("pairs", self._framing(tokenizer, data), limits)
        (sources, targets, *marks), fingerprint = tokenised(split, encode, settings, self)
        if marks and (count := len(marks[0].ids)):
            notices.say(f"{count:,} of the pairs are cut to {_row_keys(data)} tokens.")
        if any(tags := self.tags(tokenizer, self._languages(data))):
            spelled = [" ".join(tokenizer.pieces(tag)) or "nothing" for tag in tags]
            notices.say("{} comes before each source, and {} before each target.".format(*spelled))
        name = split.name + f" ({data.source}-{data.target})" * bool(self.data.pairs)
        return _Encoded(name, (sources, targets), fingerprint, self._held_out_in(split, name))

    def _held_out_in(self, split: Split, name: str) -> list[int]:
        """A run of the first edition has trained on those, and must keep its rows."""
        if self.data.edition == 1:
            return []
        names, scored = {self.data.validation, self.data.test} - {self.data.train}, list[Split]()
        for data, other in itertools.product(
            self._directions.values(), sorted(filter(None, names))
        ):
            with contextlib.suppress(MissingSplit):
                scored.append(self._open(data, other))
        key = "overlap", [each.digest for each in scored]
        found = Overlap(*self.once(split, key, lambda: overlap(split, itertools.chain(*scored))))
        self.say_once(found.notes(name))
        return found.held_out

    def _grow_rows(self, name: str, sources: np.ndarray, targets: np.ndarray) -> None:
        whole = np.minimum(sources, targets) > 0
        longer = np.maximum(sources, targets) * whole
        check_within(longer, row_limit(self.config), name, "pairs")
        self.data = grown(self.data, self.config, longer.max())
        if self.data.target_length:
            needed, most = (targets * whole).max(), self.data.row_length
            self.data = grown(self.data, self.config, needed, "target_length", most)

    def _pack(self, encoded: _Encoded) -> _Packed:
        (name, (sources, targets), _, held_out), (length, target_length) = (
            encoded,
            _row_lengths(self.data),
        )
        if len(held_out) == len(sources):
            raise UserError(
                f"Every pair of {name} is in the validation or test data too. Give those other pairs, "
                f"or to score on the training data itself, set data.validation={self.data.train}."
            )
        # A target is planned as if it were as much longer as its row is shorter.
        stretched = -(-targets.lengths * length // target_length)
        stretched[held_out] = 0
        packing = Packing([sources.lengths, stretched], length, seed=self.config.train.seed)
        packing.empty -= len(held_out)
        report_packing(packing, name, len(sources) - len(held_out), "pairs", _row_keys(self.data))
        return _Packed((sources, targets), packing)

    def _has_sentences(self, tokenizer: Tokenizer, sources: Sequences) -> bool:
        if self.settings.metric != "bleu" or self.data.special_tokens:
            return False
        sample = range(0, len(sources), -(-len(sources) // _SENTENCE_SAMPLE))
        texts = (tokenizer.decode(sources[n].tolist()) for n in sample)
        prefix, language = self.data.prefix.strip(), self.data.directions[0][0]
        several = [len(split_sentences(text.removeprefix(prefix), language)) > 1 for text in texts]
        return sum(several) <= _FEW_PARAGRAPHS * len(several)


def _drops_placeholders(tokenizer: Tokenizer, encoded: Sequence[_Encoded]) -> bool:
    """As where a tag only steers the model, or where its targets are no translations."""
    texts = (
        [tokenizer.decode(side[n].tolist()) for side in sides]
        for _, sides, *_ in encoded
        for n in range(0, len(sides[0]), -(-len(sides[0]) // _SENTENCE_SAMPLE))
    )
    kept = [placeholders.are_kept(*pair) for pair in texts if placeholders.found_in(pair[0])]
    return len(kept) >= _FEW_PLACEHOLDERS and 2 * sum(kept) < len(kept)


def _row_lengths(data: DataConfig) -> tuple[int, int]:
    return data.row_length, data.target_length or data.row_length


def _row_keys(data: DataConfig) -> str:
    of_targets = f" or data.target_length={data.target_length}" * bool(data.target_length)
    return f"data.row_length={data.row_length}{of_targets}"


def _scores(
    predictor: Predictor, pairs: Pairs, request: Request, metric: str, **for_bleu: Any
) -> tuple[Metrics, list[str]]:
    """Scores and outputs. Every pair counts, an empty one too. `loss` has no label smoothing."""
    log_probs, lengths = log_probabilities(predictor, pairs, request)
    found = translate(predictor, [pair[0] for pair in pairs], request)
    outputs, references = [best.text for best, *_ in found], [pair[1:] for pair in pairs]
    if metric == "rouge":
        scores = rouge.corpus_scores(outputs, references)
    else:
        scores = bleu.corpus_scores(outputs, references, **for_bleu)
    loss = float(-log_probs.sum() / lengths.sum())
    scores |= {"loss": loss, "perplexity": math.exp(min(loss, 80)), "sentences": len(pairs)}
    return scores, outputs


def _combined(each: Mapping[str, Metrics]) -> Metrics:
    """Each measure's mean over the directions that have it, and then each direction's own."""
    scores, by_name = list(each.values()), dict[str, dict[str, float]]()
    for pair, own in each.items():
        for name, value in own.items():
            if isinstance(value, float) and name != "perplexity":
                by_name.setdefault(name, {})[f"{name}_{pair}"] = value
    means = {name: float(np.mean([*own.values()])) for name, own in by_name.items()}
    return (
        means
        | {name: value for own in by_name.values() for name, value in own.items()}
        | {
            "signature": " ".join(dict.fromkeys(pair["signature"] for pair in scores)),
            "perplexity": math.exp(min(means["loss"], 80)),
            "sentences": sum(pair["sentences"] for pair in scores),
        }
    )
