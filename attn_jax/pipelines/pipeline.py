"""A loaded model, with a method for each thing that it can do."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

import jax
import numpy as np
from jaxtyping import Float

from attn_jax import notices
from attn_jax.data.sequences import in_chunks
from attn_jax.errors import UserError, suggestion
from attn_jax.inference.encoding import pooled
from attn_jax.inference.translating import Candidate
from attn_jax.models import Decoder, Encoder, named_weights, weight_axes, with_weights
from attn_jax.models.ensemble import Ensemble
from attn_jax.models.narrow import format_of
from attn_jax.parallel import hosts, weight_shardings
from attn_jax.pipelines import inputs, inspection
from attn_jax.pretrained.adapters import Adapters
from attn_jax.pretrained.folder import StoredModel
from attn_jax.pretrained.saving import save_files, save_model
from attn_jax.storage import PathLike
from attn_jax.tasks import Predictor, Task
from attn_jax.tasks.answering import Answer
from attn_jax.tasks.base import KINDS, Metrics, defines, prepare_for_evaluating
from attn_jax.tasks.masked_lm import Guess
from attn_jax.tasks.mixture import Mixture
from attn_jax.tasks.tagging import Entity
from attn_jax.viz import Attention

_JOBS = ("generate", "classify", "tag", "answer", "fill_mask", "predict")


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
    to: str | None
    """The language to write, for a model that has several."""
    source: str | None
    """The language of the texts, for a model that must be told, as M2M-100 and NLLB must."""
    split_sentences: bool | None
    """Translate each sentence of a text apart, and join the results."""
    glossary: Mapping[str, str] | None
    """Source terms, and the target term that the output must have wherever one occurs."""
    batch_size: int | None
    """Sentences that are decoded at once."""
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

    def __init__(
        self,
        mixture: Mixture,
        predictor: Predictor,
        name: str | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self._mixture, self._name, self._told_of_recipe = mixture, name, False
        self._adapters, self._as_loaded = (
            adapters,
            jax.tree.leaves(predictor.model) if adapters else [],
        )
        self.model, self.tokenizer, self.config = (
            predictor.model,
            predictor.tokenizer,
            predictor.config,
        )
        self._ready, self._made_from = predictor, self._parts()

    @property
    def predictor(self) -> Predictor:
        """The model on its devices, as a task's methods take it."""
        # Made again when one of the attributes, or a weight inside the model, has been replaced.
        parts = self._parts()
        if len(parts) != len(self._made_from) or any(map(operator.is_not, parts, self._made_from)):
            if not isinstance(self.model, Encoder | Decoder | Ensemble):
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

    @property
    def tasks(self) -> Mapping[str, Task]:
        """Its tasks by name. Their own methods take `predictor`."""
        ensemble = isinstance(self.predictor.model, Ensemble)  # which has no heads
        return {
            n: task for n, task in self._mixture.tasks.items() if task.needs_decoder or not ensemble
        }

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
        task, given = self._task("translate_groups", options, "translate")
        yield from task.translate_groups(self.predictor, inputs.grouped(groups), n, **given)

    def generate(
        self,
        prompts: Iterable[str],
        *,
        keep_special: bool | None = None,
        first_line: int = 1,
        **options: Unpack[Options],
    ) -> list[str]:
        """What T5 or BART writes for each prompt, or a causal model after it.

        `<extra_id_0>` and the like are special tokens here.

        Args:
            keep_special: Whether the outputs keep theirs. By default they do after span corruption
                or denoising, and else as `data.special_tokens` says.
            first_line: The first prompt's number, for warnings and for sampling.
        """
        task, given = self._task("generate", options, "generate")
        prompts = inputs.listed(prompts, "prompts")
        return task.generate(
            self.predictor, prompts, keep_special=keep_special, first_line=first_line, **given
        )

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        prefix: str | None = None,
        special: bool | None = None,
        to: str | None = None,
        source: str | None = None,
        task: str | None = None,
    ) -> list[float]:
        """The log-probability of each target, given its source; for a causal model, after it.

        With `special`, `<extra_id_0>` and the like are special tokens, and else plain text. By default
        that is as `data.special_tokens` says.
        """
        options: Options = {"prefix": prefix, "to": to, "source": source, "task": task}
        chosen, given = self._task("log_probabilities", options, "score")
        pairs = inputs.paired(sources, targets)
        return chosen.log_probabilities(self.predictor, pairs, special=special, **given)

    def evaluate(
        self,
        sources: Iterable[str],
        references: Iterable[str | Sequence[str]],
        *,
        tokenize: str | None = None,
        metric: Literal["bleu", "rouge"] | None = None,
        **options: Unpack[Options],
    ) -> Metrics:
        """`bleu` and `chrf`, or `rouge1`, `rouge2` and `rougeL`; their `signature`; and `perplexity`.

        Args:
            references: One for each source, or a list of several.
            tokenize: sacreBLEU's tokenizer.
            metric: By default, the model's `task.metric`.
        """
        task, given = self._task("evaluate_pairs", options, "translate")
        pairs = inputs.with_references(sources, references)
        return task.evaluate_pairs(self.predictor, pairs, tokenize=tokenize, metric=metric, **given)

    def evaluate_file(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        label: str | None = None,
        encoding: str | None = None,
        tokenize: str | None = None,
        metric: Literal["bleu", "rouge"] | None = None,
        **options: Unpack[Options],
    ) -> Metrics:
        """The task's measures on a table of pairs or of labelled texts, or on plain text.

        Args:
            columns: The table's texts, by name or number; by default, as in training.
            label: Its labels, likewise.
        """
        task, given = self._task("evaluate_file", options, "be evaluated on a file")
        table = {
            "columns": columns,
            "label": label,
            "encoding": encoding,
            "tokenize": tokenize,
            "metric": metric,
        }
        prepare_for_evaluating(task, self.tokenizer)
        return task.evaluate_file(
            self.predictor, path, **{k: v for k, v in table.items() if v}, **given
        )

    def evaluate_split(self, split: str | None = None, *, task: str | None = None) -> Metrics:
        """The task's measures on a split of the data that it was trained on; by default, validation."""
        chosen, _ = self._task("evaluate", {"task": task}, "be evaluated")
        prepare_for_evaluating(chosen, self.tokenizer)
        return chosen.evaluate(self.predictor, split or chosen.data.validation)

    def predict(
        self, texts: Iterable[str | tuple[str, str]], *, task: str | None = None
    ) -> list[Any]:
        """What the task's own `predict` gives for each text, or pair: a label, say, or a translation."""
        chosen, texts = (
            self._task("predict", {"task": task}, "predict")[0],
            inputs.listed(texts, pairs=True),
        )
        if len(found := list(chosen.predict(self.predictor, texts)) if texts else []) != len(texts):
            raise UserError(
                f"The task {chosen.name} gave {len(found)} results for {len(texts)} texts."
            )
        return found

    def classify(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        task: str | None = None,
        first_line: int = 1,
    ) -> list[Any]:
        """A `Prediction` for each text, or pair of texts; from a multi-label model, `Labels`.

        Warnings number the texts from `first_line`.
        """
        chosen, _ = self._task("classify", {"task": task}, "classify")
        return chosen.classify(
            self.predictor, inputs.listed(texts, pairs=True), first_line=first_line
        )

    def fill_mask(self, text: str, *, top_k: int = 5, task: str | None = None) -> list[Guess]:
        """The likeliest tokens for the `[MASK]` or `<mask>` in the text, best first."""
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        chosen, _ = self._task("fill_mask", {"task": task}, "fill masks")
        return chosen.fill_mask(self.predictor, inputs.one_text(text, "text"), top_k)

    def tag(
        self, texts: Iterable[str | Sequence[str]], *, task: str | None = None
    ) -> list[list[Entity]]:
        """The entities of each text, however long. A text is a string, or a list of words."""
        chosen, _ = self._task("tag", {"task": task}, "tag")
        return chosen.tag(self.predictor, inputs.texts_or_words(texts))

    def answer(
        self,
        questions: Iterable[str],
        contexts: Iterable[str],
        *,
        no_answer: bool | None = None,
        task: str | None = None,
    ) -> list[Answer]:
        """The span of each context, however long, that answers its question.

        Args:
            contexts: One for each question, or a single string for all.
            no_answer: Whether an empty answer may be given; by default, if it was trained to.
        """
        chosen, _ = self._task("answer", {"task": task}, "answer")
        questions = inputs.listed(questions, "questions")
        contexts = [contexts] * len(questions) if isinstance(contexts, str) else contexts
        pairs = inputs.paired(questions, contexts, "contexts", first="questions")
        return chosen.answer(self.predictor, pairs, no_answer=no_answer)

    def embed(
        self,
        texts: Iterable[str],
        *,
        pooling: Literal["mean", "first", "model"] = "mean",
        prompt: str | None = None,
        task: str | None = None,
        first_line: int = 1,
    ) -> Float[np.ndarray, "texts width"]:
        """One vector a text. Warnings number the texts from `first_line`.

        Args:
            pooling: The mean of the encoder's output, or its first token's; or the "model"'s own
                recipe, which is what sentence-transformers gives.
            prompt: With "model": the name of one of the recipe's prompts, such as "query".
        """
        if pooling not in ("mean", "first", "model"):
            raise UserError(
                f"pooling is mean or first, or model for its own recipe, not {pooling!r}."
            )
        if isinstance(self.model, Decoder):
            raise UserError(
                "A causal model has no encoder to embed with. It can generate and score."
            )
        texts, has_recipe = inputs.listed(texts, pairs=True), bool(self._able("embed"))
        if pooling == "model" and has_recipe:
            chosen, _ = self._task("embed", {"task": task}, "embed")
            return chosen.embed(self.predictor, texts, prompt=prompt, first_line=first_line)
        if prompt is not None:
            raise UserError(
                'A prompt is part of a recipe: it needs pooling="model", and a model that has one.'
            )
        if (has_recipe or pooling == "model") and not self._told_of_recipe:
            self._told_of_recipe = True
            notices.say(
                'This model has a recipe of its own for embedding, which pooling="model" follows.'
                if has_recipe
                else "This model has no recipe for embedding, so each vector is the mean of its tokens."
            )
        if not texts:
            return np.zeros((0, self.config.model.d_model), np.float32)
        return self._single("embed").per_text(
            texts, pooled, first=pooling == "first", first_line=first_line
        )

    def attention(
        self, text: str | tuple[str, str], target: str | None = None, **options: Unpack[Options]
    ) -> Attention:
        """Every head's weights, on the model's own translation or on the given `target`.

        An encoder alone takes a text, which may have a `[MASK]`, or a pair of texts. A causal model
        takes a text, which a `target` continues.
        """
        text = inputs.one_text(text, "text", pairs=True)
        target = target if target is None else inputs.one_text(target, "target")
        if not self.config.model.decoder_layers:
            if target is not None:
                raise UserError("This model is an encoder alone, and takes no target.")
            return inspection.encoder_attention(self.predictor, text, self._name)
        if not isinstance(text, str):
            raise UserError("Give this model one text, and the other as its target.")
        task, given = self._task("request", options, "translate")
        predictor, request = (
            self._single("show its attention"),
            task.request(self.tokenizer, **given),
        )
        if isinstance(self.model, Decoder):
            return inspection.causal_attention(
                predictor, request.prefix + text + (target or ""), self._name
            )
        return inspection.translation_attention(predictor, text, target, request, self._name)

    def with_shortlist(self, texts: Iterable[str]) -> "Pipeline":
        """A copy that writes only the tokens of these target-language texts, and so writes faster."""
        if isinstance(self.model, Decoder):
            raise UserError("A shortlist is for an encoder-decoder, and this is a causal model.")
        tokens = set[int]()
        for chunk in in_chunks(inputs.streamed(texts, "texts"), 4096):
            tokens.update(*self.tokenizer.encode(chunk, target=True))
        if not tokens.difference(self.tokenizer.blank):
            raise UserError("The shortlist has no text. Give sentences in the target language.")
        predictor = dataclasses.replace(self.predictor, shortlist=frozenset(tokens))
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
        before, shape = measure(self), inspection.heads_shape(self.predictor, kind)
        after = [measure(self.without_heads([(kind, *place)])) for place in np.ndindex(shape)]  # type: ignore[list-item]
        return np.reshape(after, shape) - before

    def save(
        self,
        folder: PathLike,
        *,
        format: Literal["attn-jax", "huggingface", "peft", "stablehlo"] = "attn-jax",
    ) -> None:
        """Writes a new folder that `aj.load` opens, or that Transformers does. A shortlist is not kept.

        A run's adapters are merged into the weights, but "peft" writes them alone. "stablehlo" writes
        the model's whole job as a program that JAX alone runs.
        """
        if format == "stablehlo":
            from attn_jax.pipelines import stablehlo

            predictor = self._single("be saved")
            files = stablehlo.files(predictor, self.tasks)
            hosts.on_first_host(lambda: save_files(files, folder))
            return
        if (narrow := format_of(self.model)) != "float32":
            raise UserError(
                f"These weights are rounded to {narrow}, which only stablehlo keeps. Load the model "
                "without weights= to save it, and round it whenever you load it."
            )
        if format == "peft" and any(
            map(operator.is_not, self._as_loaded, jax.tree.leaves(self.model))
        ):
            raise UserError(
                "This model's weights have been replaced, so its adapters no longer describe it."
            )
        weights = hosts.to_host(named_weights(self._single("be saved").model))
        try:
            with_weights(self._mixture.skeleton, weights)
        except UserError as error:
            raise UserError(
                f"This model's config does not describe it, so it could not be opened again. {error}"
            ) from None
        stored = StoredModel(self.config, self.tokenizer, weights)
        hosts.on_first_host(
            lambda: save_model(
                stored, folder, format, KINDS, weight_axes(self.model), self._adapters
            )
        )

    def _single(self, action: str) -> Predictor:
        if isinstance(self.model, Ensemble):
            raise UserError(f"An ensemble cannot {action}. Load one of its models.")
        return self.predictor

    def _able(self, method: str) -> dict[str, Task]:
        return {name: task for name, task in self.tasks.items() if defines(task, method)}

    def _task(self, method: str, options: Options, action: str) -> tuple[Any, dict[str, Any]]:
        """The task that has this method, and the other options that are given."""
        for unknown in options.keys() - Options.__annotations__:
            raise TypeError(
                f"Unknown option {unknown}. {suggestion(unknown, Options.__annotations__)}"
            )
        given: dict[str, Any] = {
            name: value for name, value in options.items() if value is not None
        }
        able, name = self._able(method), given.pop("task", None)
        if not able:
            kinds = ", ".join(sorted({task.settings.kind for task in self.tasks.values()}))
            others = [name for name in _JOBS if self._able(name)] + ["embed"] * (
                not isinstance(self.model, Ensemble | Decoder)
            )
            raise UserError(
                f"This model cannot {action}: its task is {kinds}. It can {', '.join(others)}."
            )
        if name not in able and (name is not None or len(able) > 1):
            raise UserError(f"Choose a task, with --task or task=: {', '.join(able)}.")
        return able[name or next(iter(able))], given
