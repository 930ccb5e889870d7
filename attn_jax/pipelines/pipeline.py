"""A loaded model, with a method for each thing that it can do."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack

import jax
import numpy as np
from jaxtyping import Float

from attn_jax.data.documents import file_documents
from attn_jax.data.labelled import file_labelled
from attn_jax.data.pairs import table_pairs
from attn_jax.data.sequences import in_chunks
from attn_jax.decoding import Sampling
from attn_jax.errors import UserError, suggestion
from attn_jax.models import Encoder, named_weights, with_weights
from attn_jax.models.ensemble import Ensemble
from attn_jax.parallel import hosts, weight_shardings
from attn_jax.pipelines import inputs, inspection
from attn_jax.pretrained.folder import StoredModel
from attn_jax.pretrained.saving import save_model
from attn_jax.storage import PathLike
from attn_jax.tasks import Predictor, Task, translation
from attn_jax.tasks.base import Metrics
from attn_jax.tasks.classification import Classification, Prediction
from attn_jax.tasks.encoding import per_text, pooled
from attn_jax.tasks.generation import Request
from attn_jax.tasks.masked_lm import Guess, MaskedLM
from attn_jax.tasks.mixture import Mixture
from attn_jax.tasks.translation import Candidate, Translation
from attn_jax.viz import Attention

Kind = TypeVar("Kind", bound=Task)


class Options(TypedDict, total=False):
    """How to write an output. What is left out, or None, is as the model's config says."""

    beam: int | None
    length_penalty: float | None
    max_length: int | None
    """Of the output, in tokens."""
    min_length: int | None
    temperature: float | None
    """This, `top_k` or `top_p` turns sampling on."""
    top_k: int | None
    top_p: float | None
    seed: int | None
    prefix: str | None
    """Put before each text."""
    split_sentences: bool | None
    """Translate each sentence of a text apart, and join the results."""
    batch_size: int | None
    task: str | None
    """Which task of a multi-task model."""


class Pipeline:
    """What `aj.load` returns. A single string counts as a list of one.

    Attributes:
        model: The Flax module, with its weights.
        tokenizer: Its vocabulary.
        config: Its whole config.

    Each of these may be replaced, and the methods then use the new one.
    """

    def __init__(self, mixture: Mixture, predictor: Predictor, name: str | None = None) -> None:
        self._mixture, self._name = mixture, name
        self.model, self.tokenizer, self.config = (
            predictor.model,
            predictor.tokenizer,
            predictor.config,
        )
        self._ready, self._made_from = predictor, self._parts()

    @property
    def _predictor(self) -> Predictor:
        """Made again when one of the attributes, or a weight inside the model, has been replaced."""
        parts = self._parts()
        if len(parts) != len(self._made_from) or any(map(operator.is_not, parts, self._made_from)):
            if not isinstance(self.model, Encoder | Ensemble):
                raise UserError(f"model must be a whole model, not a {type(self.model).__name__}.")
            if not isinstance(self.model, Ensemble):
                if self.config.model not in (self._ready.config.model, self.model.config):
                    raise UserError("config.model only describes the model. Replace `model` too.")
                self.config = dataclasses.replace(self.config, model=self.model.config)
            if self.config != self._ready.config:
                self._mixture = Mixture(self.config)
            placed = jax.device_put(self.model, weight_shardings(self.model, self._ready.mesh))
            self._ready = dataclasses.replace(
                self._ready, model=placed, tokenizer=self.tokenizer, config=self.config
            )
            self._made_from = self._parts()
        return self._ready

    def _parts(self) -> list[Any]:
        return [self.model, self.tokenizer, self.config, *jax.tree.leaves(self.model)]

    def __repr__(self) -> str:
        return f"Pipeline for {', '.join(self._mixture.tasks)}: {self.model!r}"

    def translate(self, texts: Iterable[str], **options: Unpack[Options]) -> list[str]:
        """One line for each text: empty for a blank text, and for no other."""
        return [best.text for best, *_ in self.n_best(texts, 1, **options)]

    def n_best(
        self, texts: Iterable[str], n: int, **options: Unpack[Options]
    ) -> list[list[Candidate]]:
        """Each text's `n` best translations, with their scores."""
        return next(self.translate_groups([inputs.listed(texts)], n, **options))

    def translate_groups(
        self, groups: Iterable[list[str]], n: int = 1, **options: Unpack[Options]
    ) -> Iterator[list[list[Candidate]]]:
        """`n_best` of each list of texts as it arrives, for a stream that is too long to hold."""
        request, line = self._request(n, options), 1
        for texts in inputs.grouped(groups):
            yield translation.translate(self._predictor, texts, request, first_line=line)
            line += len(texts)

    def generate(
        self,
        prompts: Iterable[str],
        *,
        keep_special: bool | None = None,
        **options: Unpack[Options],
    ) -> list[str]:
        """As `translate`, for T5 and BART: `<extra_id_0>` and the like are special tokens here.

        With `keep_special` the outputs keep theirs. By default that is as `data.special_tokens` says.
        """
        request = self._request(1, options)
        keep = request.keep_special if keep_special is None else keep_special
        request = dataclasses.replace(request, never_blank=False, special=True, keep_special=keep)
        found = translation.translate(self._predictor, inputs.listed(prompts, "prompts"), request)
        return [best.text for best, *_ in found]

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        prefix: str | None = None,
        special: bool | None = None,
        task: str | None = None,
    ) -> list[float]:
        """The log-probability of each target, given its source.

        With `special`, `<extra_id_0>` and the like are special tokens, and else plain text. By default
        that is as `data.special_tokens` says.
        """
        request = self._request(1, {"prefix": prefix, "task": task})
        if not (pairs := inputs.paired(sources, targets)):
            return []
        if special is not None:
            request = dataclasses.replace(request, special=special)
        elif not request.special:
            translation.note_spelled(
                self.tokenizer, map(" ".join, pairs), "pair(s)", "pass special=True"
            )
        return translation.log_probabilities(self._predictor, pairs, request)[0].tolist()

    def evaluate(
        self,
        sources: Iterable[str],
        references: Iterable[str],
        *,
        tokenize: str | None = None,
        **options: Unpack[Options],
    ) -> Metrics:
        """`bleu`, `chrf`, `perplexity` and sacreBLEU's `signature`. `tokenize` names its tokenizer."""
        if not (pairs := inputs.paired(sources, references, "references")):
            raise UserError("There are no sentences to evaluate on.")
        request = self._request(1, options)
        if not request.special:
            cure = "train with data.special_tokens=true"
            translation.note_spelled(self.tokenizer, map(" ".join, pairs), "pair(s)", cure)
        return translation.evaluate_pairs(self._predictor, pairs, request, tokenize=tokenize)[0]

    def evaluate_file(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        label: str | None = None,
        encoding: str | None = None,
        tokenize: str | None = None,
        **options: Unpack[Options],
    ) -> Metrics:
        """On a table of pairs, on a table of labelled texts, or for a masked LM on plain text."""
        kinds = (Translation, Classification, MaskedLM)
        task: Task = self._task(kinds, options.get("task"), "be evaluated on a file")
        columns = [columns] if isinstance(columns, str) else columns
        trained_on = None if columns or label else task.data
        columns, label = tuple(columns or task.data.columns), label or task.data.label
        data = dataclasses.replace(task.data, columns=columns, label=label, encoding=encoding)
        if isinstance(task, MaskedLM):
            return task.evaluate_split(self._predictor, file_documents(path, encoding=encoding))
        if isinstance(task, Classification):
            split = file_labelled(path, data, task.settings.labels, trained_on=trained_on)
            return task.evaluate_split(self._predictor, split)
        pairs = list(table_pairs(path, data, trained_on=trained_on).announced())
        return self.evaluate(
            [p[0] for p in pairs], [p[1] for p in pairs], tokenize=tokenize, **options
        )

    def classify(
        self, texts: Iterable[str | tuple[str, str]], *, task: str | None = None
    ) -> list[Prediction]:
        """The label of each text, or pair of texts."""
        return self._classify(inputs.listed(texts, pairs=True), task, 1)

    def fill_mask(self, text: str, *, top_k: int = 5, task: str | None = None) -> list[Guess]:
        """The likeliest tokens for the `[MASK]` or `<mask>` in the text, best first."""
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        return self._task(MaskedLM, task, "fill masks").fill_mask(
            self._predictor, inputs.one_text(text, "text"), top_k
        )

    def embed(
        self, texts: Iterable[str], *, pooling: Literal["mean", "first"] = "mean"
    ) -> Float[np.ndarray, "texts d_model"]:
        """One vector a text, from the encoder's output."""
        if pooling not in ("mean", "first"):
            raise UserError(f"pooling is mean or first, not {pooling!r}.")
        if not (texts := inputs.listed(texts, pairs=True)):
            return np.zeros((0, self.config.model.d_model), np.float32)
        return per_text(self._single("embed"), texts, pooled, first=pooling == "first")

    def attention(
        self, text: str | tuple[str, str], target: str | None = None, **options: Unpack[Options]
    ) -> Attention:
        """Every head's weights, on the model's own translation or on the given `target`.

        An encoder alone takes a text, which may have a `[MASK]`, or a pair of texts.
        """
        text = inputs.one_text(text, "text", pairs=True)
        target = target if target is None else inputs.one_text(target, "target")
        if not self.config.model.decoder_layers:
            if target is not None:
                raise UserError("This model is an encoder alone, and takes no target.")
            return inspection.encoder_attention(self._predictor, text, self._name)
        if not isinstance(text, str):
            raise UserError("Give a translation model one text, and the other as its target.")
        return inspection.translation_attention(
            self._single("show its attention"), text, target, self._request(1, options), self._name
        )

    def with_shortlist(self, texts: Iterable[str]) -> "Pipeline":
        """A copy that writes only the tokens of these target-language texts, and so writes faster."""
        tokens = set[int]()
        for chunk in in_chunks(inputs.streamed(texts, "texts"), 4096):
            tokens.update(*self.tokenizer.encode(chunk, target=True))
        if not tokens.difference(self.tokenizer._blank):
            raise UserError("The shortlist has no text. Give sentences in the target language.")
        predictor = dataclasses.replace(self._predictor, _shortlist=frozenset(tokens))
        return Pipeline(self._mixture, predictor, self._name)

    def without_heads(self, heads: Iterable[tuple[str, int, int]]) -> "Pipeline":
        """A copy with these heads switched off, each as ("encoder", "decoder" or "cross", layer, head)."""
        predictor = inspection.without_heads(self._single("lose heads"), heads)
        name = self._name and self._name.removesuffix(", some heads off") + ", some heads off"
        return Pipeline(self._mixture, predictor, name)

    def head_effects(
        self, measure: Callable[["Pipeline"], float], kind: str
    ) -> Float[np.ndarray, "layer head"]:
        """How much `measure(model)`, such as a loss or BLEU, changes when each head alone is off."""
        before, shape = measure(self), inspection.heads_shape(self._predictor, kind)
        after = [measure(self.without_heads([(kind, *place)])) for place in np.ndindex(shape)]  # type: ignore[list-item]
        return np.reshape(after, shape) - before

    def save(
        self, folder: PathLike, *, format: Literal["attn-jax", "huggingface"] = "attn-jax"
    ) -> None:
        """Writes a new folder that `aj.load` opens, or that Transformers does. A shortlist is not kept."""
        weights = hosts.to_host(named_weights(self._single("be saved").model))
        try:
            with_weights(self._mixture.skeleton, weights)
        except UserError as error:
            raise UserError(
                f"This model's config does not describe it, so it could not be opened again. {error}"
            ) from None
        stored = StoredModel(self.config, self.tokenizer, weights)
        hosts.on_first_host(lambda: save_model(stored, folder, format))

    def _classify(self, texts: list[Any], task: str | None, first_line: int) -> list[Prediction]:
        classifier = self._task(Classification, task, "classify")
        return classifier.classify(self._predictor, texts, first_line=first_line)

    def _single(self, action: str) -> Predictor:
        if isinstance(self.model, Ensemble):
            raise UserError(f"An ensemble cannot {action}. Load one of its models.")
        return self._predictor

    def _request(self, n: int, options: Options) -> Request:
        for name in options.keys() - Options.__annotations__:
            raise TypeError(f"Unknown option {name}. {suggestion(name, Options.__annotations__)}")
        given: dict[str, Any] = {
            name: value for name, value in options.items() if value is not None
        }
        task = self._task(Translation, given.get("task"), "translate")

        def pick(*names: str) -> dict[str, Any]:
            return {name: given[name] for name in names if name in given}

        lengths: dict[str, Any] = {"beam": max(n, self.config.decode.beam)} | pick(
            "beam", "length_penalty", "max_length", "min_length"
        )
        decode = dataclasses.replace(self.config.decode, **lengths)
        sampling = pick("temperature", "top_k", "top_p")
        if sampling and (given.get("beam", 1) > 1 or n > 1):
            raise UserError(
                "Sampling gives one output, and takes no beam. Choose one or the other."
            )
        strategy = Sampling(**sampling) if sampling else translation.search_for(decode, outputs=n)
        if given.get("split_sentences") and n > 1:
            raise UserError(
                "A paragraph has one translation. Choose n-best or splitting, not both."
            )
        return Request(
            strategy=strategy,
            decode=decode,
            prefix=given.get("prefix", task.data.prefix),
            special=task.data.special_tokens,
            keep_special=task.data.special_tokens,
            split_in=task.data.source if given.get("split_sentences") else None,
            **pick("batch_size", "seed"),
        )

    def _task(
        self, kind: type[Kind] | tuple[type[Kind], ...], name: str | None, action: str
    ) -> Kind:
        model = self._predictor.model  # first, since a new config has new tasks
        tasks = self._mixture.tasks
        if isinstance(model, Ensemble):
            tasks = {name: task for name, task in tasks.items() if isinstance(task, Translation)}
        able = {name: task for name, task in tasks.items() if isinstance(task, kind)}
        if not able:
            kinds = ", ".join(sorted({task.settings.kind for task in tasks.values()}))
            raise UserError(f"This model cannot {action}: its task is {kinds}.")
        if name is None and len(able) == 1:
            return next(iter(able.values()))
        if name not in able:
            raise UserError(f"Choose a task, with --task or task=: {', '.join(able)}.")
        return able[name]
