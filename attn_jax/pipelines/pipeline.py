"""A loaded model, with a method for each thing that it can do."""

# Protocols are passed to `isinstance`, and never instantiated.
# mypy: disable-error-code="type-abstract"

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np
from jaxtyping import Float

from attn_jax.config.checks import Size, conform
from attn_jax.data.batching.sequences import in_chunks
from attn_jax.errors import UserError
from attn_jax.inference.encoding import pooled
from attn_jax.inference.translating import Candidate
from attn_jax.models import Decoder
from attn_jax.pipelines import inputs
from attn_jax.pipelines.inspected import Inspected
from attn_jax.pipelines.options import Options, TooLong
from attn_jax.storage import PathLike
from attn_jax.tasks import Task, jobs
from attn_jax.tasks.base import Metrics, checked
from attn_jax.tasks.decoder.causal_lm import CausalLM
from attn_jax.tasks.encoder import zero_shot
from attn_jax.tasks.encoder.answering import Answer
from attn_jax.tasks.encoder.classification import Classification
from attn_jax.tasks.encoder.contrastive import Contrastive
from attn_jax.tasks.encoder.masked_lm import Guess
from attn_jax.tasks.encoder.tagging import Entity
from attn_jax.viz import LengthScores


class Pipeline(Inspected):
    """What `aj.load` returns. A single string counts as a list of one.

    A text over the model's limit is read in parts where the job allows it, and else refused by its
    number. It is cut only with `too_long="cut"`, or if the model's training or recipe cut such texts.

    Attributes:
        model: The Flax module, with its weights.
        tokenizer: Its vocabulary.
        config: Its whole config.

    Each of these may be replaced, and the methods then use the new one.
    """

    def translate(self, texts: Iterable[str], **options: Unpack[Options]) -> list[str]:
        """One line for each text: empty for a blank text, and for no other."""
        return [best.text for best, *_ in self.n_best(texts, 1, **options)]

    def n_best(
        self, texts: Iterable[str], n: int, **options: Unpack[Options]
    ) -> list[list[Candidate]]:
        """Each text's `n` best translations, with their scores; with sampling, `n` samples."""
        return next(self.translate_groups([inputs.listed(texts)], n, **options))

    def translate_groups(
        self, groups: Iterable[list[str]], n: int = 1, **options: Unpack[Options]
    ) -> Iterator[list[list[Candidate]]]:
        """`n_best` of each list of texts as it arrives, for a stream that is too long to hold."""
        task, predictor, given = self._job(jobs.Translates, "translate", options)
        for texts in inputs.grouped(groups):
            yield task.translate(predictor, texts, n, **given)
            predictor = dataclasses.replace(predictor, numbers=predictor.numbers[len(texts) :])

    def generate(
        self,
        prompts: Iterable[str | Sequence[Mapping[str, Any]]],
        *,
        keep_special: bool | None = None,
        **options: Unpack[Options],
    ) -> list[str]:
        """What T5 or BART writes for each prompt, or a causal model after it.

        `<extra_id_0>` and the like are special tokens in a prompt, and plain text in a message.

        Args:
            prompts: Texts; or for a model with a chat template, conversations, each a list of
                `{"role", "content"}`. The result is then the assistant's next message.
            keep_special: Whether the outputs keep theirs. By default they do after span corruption
                or denoising, or where the prompt has a sentinel, and else as `data.special_tokens` says.
        """
        task, predictor, given = self._job(jobs.Writes, "generate", options)
        listed = inputs.prompts_or_conversations(prompts)
        return task.generate(predictor, listed, keep_special=keep_special, **given)

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        prefix: str | None = None,
        special: bool | None = None,
        to: str | None = None,
        source: str | None = None,
        too_long: TooLong = None,
        task: str | None = None,
    ) -> list[float]:
        """The log-probability of each target, given its source; for a causal model, after it.

        With `special`, `<extra_id_0>` and the like are special tokens, and else plain text. By default
        that is as `data.special_tokens` says.
        """
        options = {"prefix": prefix, "to": to, "source": source, "too_long": too_long, "task": task}
        chosen, predictor, given = self._job(jobs.Writes, "score", options)
        pairs = inputs.paired(sources, targets)
        return chosen.log_probabilities(predictor, pairs, special=special, **given)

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
        task, predictor, given = self._job(jobs.Translates, "translate", options)
        pairs = inputs.with_references(sources, references)
        scores = task.evaluate_pairs(predictor, pairs, tokenize=tokenize, metric=metric, **given)
        return checked(scores)

    def evaluate_file(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        label: str | None = None,
        classes: Sequence[str] | None = None,
        no_answer: bool | None = None,
        encoding: str | None = None,
        tokenize: str | None = None,
        metric: Literal["bleu", "rouge"] | None = None,
        **options: Unpack[Options],
    ) -> Metrics:
        """The task's measures on a table of pairs or of labelled texts, or on plain text.

        Args:
            columns: The table's texts, by name or number; by default, as in training.
            label: Its labels, likewise.
            classes: What its labels 0, 1 and so on stand for.
            no_answer: As for `answer`.
        """
        task, predictor, given = self._job(
            Task, "be evaluated on a file", options, jobs.evaluates_files
        )
        table = {
            "columns": columns,
            "label": label,
            "classes": classes,
            "no_answer": no_answer,
            "encoding": encoding,
            "tokenize": tokenize,
            "metric": metric,
        }
        given |= {name: value for name, value in table.items() if value is not None}
        return self._mixture.evaluate_file(task, predictor, path, **given)

    def evaluate_split(
        self, split: str | None = None, *, too_long: TooLong = None, task: str | None = None
    ) -> Metrics:
        """The task's measures on a split of the data that it was trained on; by default, validation."""
        options = {"too_long": too_long, "task": task}
        chosen, predictor, _ = self._job(Task, "be evaluated", options, jobs.evaluates)
        return self._mixture.evaluate(chosen, predictor, split)

    def evaluate_lengths(
        self,
        lengths: Iterable[int],
        path: PathLike | None = None,
        *,
        split: str | None = None,
        columns: Sequence[str] | None = None,
        encoding: str | None = None,
        task: str | None = None,
    ) -> LengthScores:
        """A causal model's loss on the same tokens at each length of context, past its limit too.

        The text is the file `path`, or else a split of its own data; by default, validation.
        """
        chosen, predictor, _ = self._job(CausalLM, "be scored by length", {"task": task})
        lengths = [conform(length, Size, "a length") for length in lengths]
        if not lengths or (path is not None and split is not None):
            raise UserError("Give one length or more, and at most one of a file and a split.")
        table = {k: v for k, v in {"columns": columns, "encoding": encoding}.items() if v}
        text = (
            chosen.open_file(path, chosen.data, table) if path else split or chosen.data.validation
        )
        return chosen.scores_by_length(predictor, lengths, text)

    def predict(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        too_long: TooLong = None,
        task: str | None = None,
    ) -> list[Any]:
        """What the task's own `predict` gives for each text, or pair: a label, say, or a translation."""
        options = {"too_long": too_long, "task": task}
        chosen, predictor, _ = self._job(Task, "predict", options, jobs.predicts)
        texts = inputs.listed(texts, pairs=True)
        if len(found := list(chosen.predict(predictor, texts)) if texts else []) != len(texts):
            raise UserError(
                f"The task {chosen.name} gave {len(found)} results for {len(texts)} texts."
            )
        return found

    def classify(
        self,
        texts: Iterable[str | tuple[str, str]],
        *,
        labels: Iterable[str] | None = None,
        hypothesis: str | None = None,
        too_long: TooLong = None,
        task: str | None = None,
    ) -> list[Any]:
        """A `Prediction` for each text, or pair of texts; from a multi-label model, `Labels`.

        Args:
            labels: For an NLI model: any labels to choose among, with no training (zero-shot).
            hypothesis: What a label's text must entail; by default, "This example is {}."
        """
        options = {"too_long": too_long, "task": task}
        if labels is not None:
            judge, predictor, _ = self._job(Classification, "classify by new labels", options)
            given = inputs.listed(texts), inputs.listed(labels, "labels")
            return zero_shot.classify(judge, predictor, *given, hypothesis)
        if hypothesis is not None:
            raise UserError("A hypothesis is for zero-shot classification. Give labels with it.")
        chosen, predictor, _ = self._job(jobs.Classifies, "classify", options)
        return chosen.classify(predictor, inputs.listed(texts, pairs=True))

    def fill_mask(
        self, text: str, *, top_k: int = 5, too_long: TooLong = None, task: str | None = None
    ) -> list[Guess]:
        """The likeliest tokens for the `[MASK]` or `<mask>` in the text, best first."""
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        options = {"too_long": too_long, "task": task}
        chosen, predictor, _ = self._job(jobs.FillsMasks, "fill masks", options)
        return chosen.fill_mask(predictor, inputs.one_text(text, "text"), top_k)

    def tag(
        self,
        texts: Iterable[str | Sequence[str]],
        *,
        too_long: TooLong = None,
        task: str | None = None,
    ) -> list[list[Entity]]:
        """The entities of each text, however long. A text is a string, or a list of words."""
        chosen, predictor, _ = self._job(jobs.Tags, "tag", {"too_long": too_long, "task": task})
        return chosen.tag(predictor, inputs.texts_or_words(texts))

    def answer(
        self,
        questions: Iterable[str],
        contexts: Iterable[str],
        *,
        no_answer: bool | None = None,
        too_long: TooLong = None,
        task: str | None = None,
    ) -> list[Answer]:
        """The span of each context, however long, that answers its question.

        Args:
            contexts: One for each question, or a single string for all.
            no_answer: Whether an empty answer may be given; by default, if it was trained to.
        """
        chosen, predictor, _ = self._job(
            jobs.Answers, "answer", {"too_long": too_long, "task": task}
        )
        questions = inputs.listed(questions, "questions")
        contexts = [contexts] * len(questions) if isinstance(contexts, str) else contexts
        pairs = inputs.paired(questions, contexts, "contexts", first="questions")
        return chosen.answer(predictor, pairs, no_answer=no_answer)

    def embed(
        self,
        texts: Iterable[str],
        *,
        pooling: Literal["model", "mean", "first"] = "model",
        prompt: str | None = None,
        too_long: TooLong = None,
        task: str | None = None,
    ) -> Float[np.ndarray, "texts width"]:
        """One vector a text, as sentence-transformers gives it.

        Args:
            pooling: The "model"'s own recipe, which is the mean if it has none. In place of that,
                the "mean" of the encoder's output, or its "first" token's.
            prompt: The name of one of the recipe's prompts, such as "query".
        """
        if pooling not in ("mean", "first", "model"):
            raise UserError(
                f"pooling is mean or first, or model for its own recipe, not {pooling!r}."
            )
        if isinstance(self.model, Decoder):
            raise UserError(
                "A causal model has no encoder to embed with. It can generate and score."
            )
        texts, options = inputs.listed(texts, pairs=True), {"too_long": too_long, "task": task}
        if pooling == "model" and (why := self.config.embed.unsupported):
            raise UserError(
                f"This model's recipe for embedding cannot be followed. {why} "
                'pooling="mean" or "first" pools its encoder, which gives other vectors than its own.'
            )
        if pooling == "model" and self._able(Contrastive):
            chosen, predictor, _ = self._job(Contrastive, "embed", options)
            return chosen.embed(predictor, texts, prompt=prompt)
        if prompt is not None:
            raise UserError(
                'A prompt is part of a recipe: it needs pooling="model", and a model that has one.'
            )
        predictor = self._encoder("embed", options)
        if not texts:
            return np.zeros((0, self.config.model.d_model), np.float32)
        return predictor.per_text(texts, pooled, way="first" if pooling == "first" else "mean")

    def numbered(self, lines: Sequence[int], *, rehearses: bool = False) -> "Pipeline":
        """For part of a file: a copy that knows its texts by these lines, in messages and sampling."""
        predictor = dataclasses.replace(
            self.predictor, numbers=lines, rehearses=rehearses or self.predictor.rehearses
        )
        return Pipeline(self._mixture, predictor, self._name)

    def with_shortlist(self, texts: Iterable[str]) -> "Pipeline":
        """A copy that writes only the tokens of these target-language texts, and so writes faster."""
        if isinstance(self.model, Decoder) or not self.config.model.decoder_layers:
            raise UserError("A shortlist is for an encoder-decoder, and this model is none.")
        tokens = set[int]()
        for chunk in in_chunks(inputs.streamed(texts, "texts"), 4096):
            tokens.update(*self.tokenizer.encode(chunk, target=True))
        if not tokens.difference(self.tokenizer.blank):
            raise UserError("The shortlist has no text. Give sentences in the target language.")
        predictor = dataclasses.replace(self.predictor, shortlist=frozenset(tokens))
        return Pipeline(self._mixture, predictor, self._name)
