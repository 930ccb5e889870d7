"""The methods of a `Pipeline` that look inside its model."""

# Protocols are passed to `isinstance`, and never instantiated.
# mypy: disable-error-code="type-abstract"

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from attn_jax import inspection, notices
from attn_jax.errors import UserError
from attn_jax.inference.predictor import Predictor
from attn_jax.inspection import ablation, attribution, patching, weights
from attn_jax.inspection.running import Measure, attentions, encoder_of, is_by_token
from attn_jax.inspection.subject import Subject
from attn_jax.models import Decoder, Tokens, Transformer
from attn_jax.models.context import Patch
from attn_jax.pipelines import inputs, pictures, rows
from attn_jax.pipelines.loaded import LoadedModel
from attn_jax.pipelines.options import Options, refuse_unread
from attn_jax.tasks import jobs
from attn_jax.viz import Attention, NamedArray

_PROBE_ROWS = 8


class Ran(NamedTuple):
    """What a loaded model's `run` returns. Arrays have rows first, with padding after the shorter."""

    logits: Array | None
    """Of the vocabulary or the tags at each position, or of a text's classes. None without a head."""
    outputs: Array
    """Of the last stack."""
    activations: Mapping[str, Array]
    tokens: list[list[str]]
    """Of each text, as the vocabulary spells them."""
    target_tokens: list[list[str]] | None
    """What an encoder-decoder's decoder read: its start, and then each target."""


class Inspected(LoadedModel):
    """Here `texts` may be one text, a pair in a tuple, a list of those, or an array of ids.

    A `measure` gets the logits of each text's last token, of its `[MASK]`, or of its classes: `[vocab]`
    for one text and `[texts, vocab]` for a list. `position` chooses another token. Where a measure
    returns several numbers, their mean counts.
    `kind` is "encoder", "decoder" or "cross"; by default, the last stack's self-attention.
    """

    def run(
        self,
        texts: Any,
        targets: Any = None,
        *,
        read: str | Iterable[str] = (),
        patch: Mapping[str, Patch] | None = None,
        **options: Unpack[Options],
    ) -> Ran:
        """One pass, op by op, so that a patch may be any function. `aj.inspection.run` is its pure form.

        Args:
            targets: What a causal model's texts go on with, or what an encoder-decoder has written.
            read: Names of activations, or patterns such as `"*.layers.5.*"`. Nothing else is kept.
            patch: By name or pattern: an array to put in an activation's place, or a function of it.
        """
        predictor, subject, head = self._subject(texts, targets, options)
        with predictor.on_its_mesh():
            found = inspection.run(
                subject.model, *subject.tokens, read=read, patch=patch, head=head
            )
        # An `attend` that is no weighted sum has no weights, as a recurrence has none.
        unreal = [
            n for n, a in found.activations.items() if n.endswith(".weights") and jnp.isnan(a).all()
        ]
        for name in set(unreal).intersection([read] if isinstance(read, str) else read):
            raise UserError(
                f"There is no {name}: that part's result is no weighted sum of its values."
            )
        activations = {name: each for name, each in found.activations.items() if name not in unreal}
        tokens, *others = map(self._pieces, subject.tokens)
        return Ran(found.logits, found.outputs, activations, tokens, others[0] if others else None)

    def logit_difference(
        self, token: str | Sequence[str], other: str | Sequence[str] | None = None
    ) -> Measure:
        """A measure: the logit of a token, such as " Mary", or of a label, less that of another.

        Lists have one for each text.
        """
        names = [inputs.listed(each, "tokens") for each in (token, other) if each is not None]
        by_width = {
            len(labels): [[labels.index(name) for name in each] for each in names]
            for labels in (task.settings.labels for task in self.tasks.values())
            if {name for each in names for name in each} <= set(labels)
        }
        as_tokens = functools.cache(lambda: list(map(self._token_ids, names)))
        if not by_width:
            as_tokens()  # what is neither a label nor a token is refused at once

        def measure(logits: Any) -> Any:
            logits = logits.reshape(-1, logits.shape[-1])
            if (width := logits.shape[-1]) in by_width:
                ids = by_width[width]
            elif width == self.config.model.vocab_size:
                ids = as_tokens()
            else:
                raise UserError(
                    f"These {width} logits are not of tokens. Name labels, or give a "
                    "measure such as lambda logits: logits[..., 1] - logits[..., 0]."
                )
            if any(len(each) not in (1, len(logits)) for each in ids):
                raise UserError(f"Name one token, or one for each of the {len(logits)} texts.")
            first, *second = (logits[np.arange(len(logits)), each] for each in ids)
            return first - sum(second)

        return measure

    def patch_heads(
        self,
        clean: Any,
        corrupted: Any,
        measure: Measure,
        *,
        targets: Any = None,
        position: int | None = None,
        kind: str | None = None,
        estimate: bool = False,
        **options: Unpack[Options],
    ) -> NamedArray:
        """`[layer, head]`: the measure of `corrupted`, with that head's result from `clean`.

        Args:
            estimate: To first order, from one gradient in place of a pass for each head.
        """
        names = [f"{name}.heads" for name in self._attentions(kind, options)]
        sides = [self._measured(each, targets, position, options) for each in (clean, corrupted)]
        return self._patched(sides, _for(clean, measure), names, "head", estimate)

    def patch_positions(
        self,
        clean: Any,
        corrupted: Any,
        measure: Measure,
        *,
        activation: str = "input",
        targets: Any = None,
        position: int | None = None,
        kind: str | None = None,
        estimate: bool = False,
        **options: Unpack[Options],
    ) -> NamedArray:
        """`[layer, position]`: as `patch_heads`, for one token's `activation`, such as `output`."""
        if activation.endswith(("weights", "cross_attention.keys", "cross_attention.values")):
            raise UserError(
                f"{activation} is not laid out by this stack's positions. Patch it with `run`."
            )
        layers = self._attentions(kind, options)
        names = [f"{name.rpartition('.')[0]}.{activation}" for name in layers]
        sides = [self._measured(each, targets, position, options) for each in (clean, corrupted)]
        return self._patched(sides, _for(clean, measure), names, "position", estimate)

    def head_shares(
        self,
        texts: Any,
        measure: Measure,
        *,
        targets: Any = None,
        position: int | None = None,
        kind: str | None = None,
        **options: Unpack[Options],
    ) -> NamedArray:
        """`[layer, head]`: what each head adds to a logit, or a difference of them, by the direct path.

        With the values of its `rest`, they add up to the measure.
        """
        predictor, subject, head = self._measured(texts, targets, position, options)
        with predictor.on_its_mesh():
            shares, rest = attribution.head_shares(subject, _for(texts, measure), kind, head)
        return NamedArray(shares, "layer", "head", title="direct share", rest=rest)

    def logit_lens(self, text: Any, target: Any = None, **options: Unpack[Options]) -> NamedArray:
        """`[layer, position, token]`: the logits, were that layer the last. A classifier's has classes."""
        predictor, subject, head = self._subject(text, target, options)
        if len(subject.at) > 1:
            raise UserError("The logit lens takes one text.")
        with predictor.on_its_mesh():
            logits = np.asarray(attribution.logit_lens(subject, head))[:, 0]
        own = (task.settings.labels for name, task in self.tasks.items() if head in (None, name))
        names = next((labels for labels in own if len(labels) == logits.shape[-1]), ())
        if logits.ndim == 2:
            return NamedArray(logits, "layer", "class", title="logit", labels={"class": names})
        if logits.shape[-1] == self.config.model.vocab_size:
            spare = [""] * (logits.shape[-1] - self.tokenizer.size)
            names = (*self.tokenizer.pieces(range(self.tokenizer.size)), *spare)
        names = names or tuple(map(str, range(logits.shape[-1])))
        labels = {"position": self._pieces(subject.tokens[-1])[0], "token": names}
        return NamedArray(logits, "layer", "position", "token", title="logit", labels=labels)

    def head_scores(self, score: str, texts: Any = None, *, kind: str | None = None) -> NamedArray:
        """`[layer, head]`: the mean weight on the keys that one sort of head would choose.

        Args:
            score: "previous" for the token before, "duplicate" for the same token earlier, or
                "induction" for the token that followed it there.
            texts: By default, rows of up to 50 random tokens, each twice over.
        """
        if kind == "cross":
            raise UserError("These scores are for self-attention, whose queries are its keys too.")
        predictor = self._single("score its heads")
        texts = rows.repeated_tokens(predictor, _PROBE_ROWS) if texts is None else texts
        has_both = isinstance(predictor.model, Transformer)
        tokens = self._subject(texts, texts if has_both else None, {})[1].tokens
        own = tokens[0 if kind == "encoder" else -1]
        with predictor.on_its_mesh():
            (seen,) = weights.seen(predictor.model, tokens, [kind])
        found = weights.score(score, np.where(own.segments, own.ids, -1), seen.weights)
        note = ", by dependence where there are no weights" * bool(seen.dependence)
        return NamedArray(found, "layer", "head", title=f"{score} score{note}")

    def attention(
        self, text: str | tuple[str, str], target: str | None = None, **options: Unpack[Options]
    ) -> Attention:
        """Every head's weights, on the model's own translation or on the given `target`.

        An encoder alone takes a text, which may have a `[MASK]`, or a pair of texts. A causal model
        takes a text, which a `target` continues.
        """
        text = inputs.one_text(text, "text", pairs=True)
        target = target if target is None else inputs.one_text(target, "target")
        if not (isinstance(self.model, Decoder) or self._able(jobs.Writes)):
            if target is not None:
                raise UserError("This model is an encoder alone, and takes no target.")
            refuse_unread(options, (), "This model is an encoder alone")
            predictor = self._encoder("show its attention", options)
            found = pictures.encoder_attention(predictor, text, self._name)
            asks = self._able(jobs.Answers)
            return dataclasses.replace(found, segments=("question", "context")) if asks else found
        if not isinstance(text, str):
            raise UserError("Give this model one text, and the other as its target.")
        if isinstance(self.model, Decoder):
            predictor, request = self._reader(options)
            prefix = request.prefix if request else ""
            return pictures.causal_attention(predictor, prefix + text, target or "", self._name)
        predictor, request = self._reader(options, writes=target is None)
        return pictures.translation_attention(predictor, text, target, request, self._name)

    def without_heads(self, heads: Iterable[tuple[str, int, int]]) -> Self:
        """A copy with these heads switched off, each as ("encoder", "decoder" or "cross", layer, head)."""
        predictor = self._single("lose heads")
        predictor = dataclasses.replace(
            predictor, model=ablation.without_heads(predictor.model, heads)
        )
        name = self._name and self._name.removesuffix(", some heads off") + ", some heads off"
        return type(self)(self._mixture, predictor, name)

    def head_effects(self, measure: Callable[[Self], float], kind: str) -> NamedArray:
        """`[layer, head]`: how much `measure(model)`, such as a loss or BLEU, changes with that head off."""
        shape = len(attentions(self._single("lose heads").model, kind)), self.config.model.heads
        places = notices.progress_bar("Heads", iterable=list(np.ndindex(shape)))
        before, after = (
            measure(self),
            [measure(self.without_heads([(kind, n, h)])) for n, h in places],
        )
        return NamedArray(
            np.reshape(after, shape) - before, "layer", "head", title="change when off"
        )

    def _reader(self, options: Mapping[str, Any], *, writes: bool = False) -> tuple[Predictor, Any]:
        """With how the model frames its texts, if it has a task that writes."""
        self._single("be looked into")
        if not self._able(jobs.Writes) or (
            options.get("task") and options["task"] not in self._able(jobs.Writes)
        ):
            refuse_unread(options, (), "This model writes nothing")
            return self._encoder("be looked into", options), None
        task, predictor, given = self._job(jobs.Writes, "translate", options)
        if not writes:
            refuse_unread(options, ("prefix", "to", "source"), "Here the model writes nothing")
        return predictor, task.request(self.tokenizer, **given)

    def _attentions(self, kind: str | None, options: Mapping[str, Any]) -> list[str]:
        predictor, request = self._reader(options)
        of_encoder = request is None and isinstance(predictor.model, Transformer)
        return attentions(predictor.model, kind or ("encoder" if of_encoder else None))

    def _subject(
        self, texts: Any, targets: Any, options: Mapping[str, Any]
    ) -> tuple[Predictor, Subject, str | None]:
        """With the name of the head that gives the logits, if that was chosen."""
        predictor, request = self._reader(options)
        if request is None and isinstance(predictor.model, Transformer):
            predictor = dataclasses.replace(predictor, model=encoder_of(predictor.model))
        tokens = rows.tokens_of(predictor, texts, targets, request)
        head = options.get("task") if options.get("task") in set(predictor.model.heads) else None
        return (
            predictor,
            Subject(predictor.model, tokens, tokens[-1].segments.sum(axis=1) - 1),
            head,
        )

    def _measured(
        self, texts: Any, targets: Any, position: int | None, options: Mapping[str, Any]
    ) -> tuple[Predictor, Subject, str | None]:
        """As `_subject`, at the token whose logits a measure gets."""
        predictor, subject, head = self._subject(texts, targets, options)
        ids, segments = subject.tokens[-1][:2]
        if position is not None:
            if not -(shortest := subject.at.min() + 1) <= position < shortest:
                raise UserError(f"There is no position {position} in a text of {shortest} tokens.")
            subject = subject._replace(at=position % (subject.at + 1))
        elif is_by_token(subject.model, head):
            if not (masks := (ids == self.tokenizer.mask) & (segments != 0)).any(axis=1).all():
                raise UserError(
                    "This model has logits for each token. Choose one with position=, as "
                    "`run(texts).tokens` counts them, or for a masked LM put a [MASK] in each text."
                )
            subject = subject._replace(at=masks.argmax(axis=1))
        return predictor, subject, head

    def _patched(
        self,
        sides: Sequence[tuple[Predictor, Subject, str | None]],
        measure: Measure,
        names: Sequence[str],
        axis: str,
        estimate: bool,
    ) -> NamedArray:
        (_, source, _), (predictor, subject, head) = sides
        sizes = [
            [each.segments.sum(axis=1).tolist() for each in s.tokens] for s in (source, subject)
        ]
        if sizes[0] != sizes[1]:
            raise UserError(
                f"The clean texts have {sizes[0][0]} tokens and the corrupted {sizes[1][0]}. Each two must "
                "have as many, so that their positions match; `run(texts).tokens` shows them."
            )
        place = patching.HEADS if axis == "head" else patching.POSITIONS
        with predictor.on_its_mesh():
            found, unpatched = patching.patch_each(
                source, subject, measure, names, place, head=head, estimate=estimate
            )
        pieces = self._pieces(source.tokens[-1 if names[0].startswith("decoder") else 0])
        title = "estimated measure" if estimate else "measure"
        labels = {"position": max(pieces, key=len)}
        return NamedArray(
            found, "layer", axis, title=title, labels=labels, rest={"unpatched": unpatched}
        )

    def _pieces(self, tokens: Tokens) -> list[list[str]]:
        return [
            self.tokenizer.pieces(ids[real != 0].tolist())
            for ids, real in zip(*tokens[:2], strict=True)
        ]

    def _token_ids(self, tokens: Sequence[str]) -> list[int]:
        found = []
        for text in tokens:
            # After a word, as it would be split in a text.
            word, both = self.tokenizer.encode(["a", f"a{text}"], target=True)
            ids = (
                both[len(word) :]
                if text[:1] == " "
                else self.tokenizer.encode([text], target=True)[0]
            )
            if len(ids) != 1:
                raise UserError(f"{text!r} is not one token, but {self.tokenizer.pieces(ids)}.")
            found += ids
        return found


def _for(texts: Any, measure: Measure) -> Measure:
    return (lambda logits: measure(logits[0])) if rows.is_single(texts) else measure
