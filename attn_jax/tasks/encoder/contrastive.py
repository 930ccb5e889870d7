"""Embeddings, learned from pairs: a text must pick its own partner among all those of the batch."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import notices
from attn_jax.config import TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.cache import tokenised
from attn_jax.data.examples import TEXT_PAIRS
from attn_jax.data.files.splits import Split
from attn_jax.errors import UserError, suggestion
from attn_jax.inference.batches import places_in
from attn_jax.inference.encoding import Framed, encode_texts
from attn_jax.inference.predictor import Predictor
from attn_jax.models import Encoder, Tokens
from attn_jax.models.embeddings import AnyArray
from attn_jax.models.heads import EmbeddingHead, unit_length
from attn_jax.tasks.base import Headless, Heads, Metrics, register_task
from attn_jax.tasks.encoder import ranking
from attn_jax.tasks.encoder.base import EncoderTask
from attn_jax.tasks.lengths import check_within, rows_grow
from attn_jax.tasks.metrics import measures
from attn_jax.training.gradients import Loss

_GROUP = 8192  # texts that are tokenised at once, which bounds the memory beside the result
_SIDES = (("query",), ("document", "passage"))


class Batch(NamedTuple):
    tokens: Tokens
    """`[batch, sides, length]`: the first and the second texts of each row's pairs, and any negatives."""
    hashes: Int[AnyArray, "batch sides places 2"]
    """64 bits for each text, which are equal where the texts are, and 0 where there is none."""
    scores: Float[AnyArray, "batch places"] | None = None


@register_task("contrastive")
class Contrastive(EncoderTask):
    roles = TEXT_PAIRS
    separable = False
    reads = ("task.temperature", "data.label", "embed.*")
    huggingface_heads: ClassVar[Heads] = Headless.huggingface_heads
    _skipped: tuple[int, ...] = (0, 0)  # until `prepare`, which a plan does without
    _scores: np.ndarray | None = None

    @classmethod
    def from_huggingface(cls, config: Mapping[str, Any], head: Any) -> TaskConfig | None:
        return None  # `config.json` does not tell; `modules.json` does

    def texts(self) -> Iterable[str]:
        return (text for record in self.open(self.data.train) for text in _texts(record))

    def prepare(self, tokenizer: Tokenizer) -> str:
        if self.config.train.microbatches > 1:
            raise UserError(
                "Contrastive training compares the pairs of a whole batch, so train.microbatches "
                "must be 1. To save memory, set model.remat=true or mesh.fsdp."
            )
        split = self.open_training()
        is_scored = bool(split.found[1])
        negatives = (
            0 if is_scored else self.once(split, "negatives", lambda: _most_negatives(split))
        )
        first, second = [self._prompt([])] * 2 if is_scored else self._prompts_of_sides()
        prompts = [first, *[second] * (1 + negatives)]
        length, edition = self.config.embed.limit(self.longest), self.data.edition

        def encode(records: list[Any]) -> list[list[list[int]]]:
            records = [r for r in records if not (is_scored and math.isnan(r[2]))]
            texts, fields = [[*_texts(r), *[""] * negatives] for r in records], list[Any]()
            for side, prompt in enumerate(prompts):
                own = [each[side] for each in texts]
                framed = self._framed(tokenizer, own, prompt, length, edition)
                whole = (all(each[:2]) and each[side] for each in texts)
                fields.append([t.ids if ok else [] for t, ok in zip(framed, whole, strict=True)])
                fields.append(
                    [[t.full_length, *_hash(raw)] for t, raw in zip(framed, own, strict=True)]
                )
            scores = [np.array(r[2:], "<f4").view("<i4").tolist() for r in records if is_scored]
            return fields + [scores] * is_scored

        key = tokenizer.digest, length, prompts, self.config.embed.lower_case, edition
        fields, fingerprint = tokenised(split, encode, key, self)
        self._scores = fields.pop().ids.view("<f4") if is_scored else None
        self._sides, facts = (
            fields[::2],
            np.stack([each.ids.reshape(-1, 3) for each in fields[1::2]]),
        )
        self._hashes = (
            facts[..., 1:] * np.stack([side.lengths > 0 for side in self._sides])[..., None]
        )
        self._skipped, longer = (
            tuple(self._unpooled(tokenizer, p) for p in prompts),
            facts[..., 0].max(axis=0),
        )
        by_recipe = rows_grow(self.data) and self._recipe_cuts
        self.pack(split.name, self._sides, longer.clip(max=length if by_recipe else None), "pairs")
        if cut := int(((length < longer) & (by_recipe | (longer <= self.data.row_length))).sum()):
            notices.say(f"{cut:,} of the pairs are cut to embed.max_length={length} tokens.")
        rows = max(1, self.config.train.batch_tokens // self.data.row_length)
        if edition > 1 and not negatives and rows * self.packing.examples < 2 * len(self.packing):
            raise UserError(
                "A batch would hold under two pairs, and a pair learns only from the others in "
                f"its batch. Raise train.batch_tokens to {8 * self.data.row_length} or more."
            )
        return fingerprint

    def check_lengths(self, tokenizer: Tokenizer, split: str) -> None:
        pairs, limit, prompts = (
            self.open(split),
            self.config.model.max_length,
            self._prompts_of_sides(),
        )

        def check() -> None:
            longest = [(r[0], max(_texts(r)[1:], key=len)) for r in pairs]
            for side, prompt in enumerate(prompts):
                framed = self._framed(tokenizer, [pair[side] for pair in longest], prompt, limit)
                check_within(np.array([t.full_length for t in framed]), limit, pairs.name, "pairs")

        if not self._recipe_cuts:
            self.once(pairs, ("lengths", tokenizer.digest, limit, self.config.embed), check)

    def head(self, rngs: nnx.Rngs) -> EmbeddingHead:
        return EmbeddingHead(self.config.model, self.config.embed, rngs=rngs)

    def batch(self, rows: np.ndarray) -> Batch:
        placed, places = self.packing.rows(rows), places_in(self.data.row_length)
        hashes = np.zeros((placed.height, len(self._sides), places, 2), np.int32)
        hashes[placed.rows, :, placed.places] = self._hashes[:, placed.examples].swapaxes(0, 1)
        tokens = Tokens(*np.stack([placed.fill(side) for side in self._sides], axis=2))
        if self._scores is None:
            return Batch(tokens, hashes)
        return Batch(
            tokens,
            hashes,
            placed.table(self._scores[placed.examples].view("<i4"), places).view("<f4"),
        )

    def blank(self) -> Batch:
        shape, places = (1, len(self._skipped)), places_in(self.data.row_length)
        zeros: Any = np.zeros((*shape, self.data.row_length), np.int32)
        scores = None if self._scores is None else np.zeros((1, places), np.float32)
        return Batch(Tokens(zeros, zeros, zeros), np.zeros((*shape, places, 2), np.int32), scores)

    def losses(self, model: Encoder, batch: Batch, key: PRNGKeyArray | None) -> dict[str, Loss]:
        rows, sides, length = batch.tokens.ids.shape
        tokens = jax.tree.map(lambda array: array.reshape(sides * rows, length), batch.tokens)
        skipped = jnp.tile(jnp.array(self._skipped), rows)[:, None]
        vectors = model.heads[self.name](
            model.encode(tokens, key=key), tokens, places_in(length), skipped=skipped
        )

        def by_side(array: Array) -> Array:
            parted = array.reshape(rows, sides, *array.shape[-2:]).swapaxes(0, 1)
            return parted.reshape(sides, -1, array.shape[-1])

        given, temperature = (
            (by_side(unit_length(vectors)), by_side(batch.hashes)),
            self.settings.temperature,
        )
        if batch.scores is None:
            return {"contrastive": ranking.among_the_batch(*given, temperature)}
        return {"contrastive": ranking.in_order(*given, batch.scores.ravel(), temperature)}

    def evaluate_split(self, predictor: Predictor, split: Split) -> Metrics:
        """Retrieval among all second texts and negatives; or the cosines' correlation with scores."""
        records = self.examples_of(split)
        if _is_scored(records[0]):
            return self._similarity(predictor, records)
        partners = dict[str, list[int]]()
        every = dict.fromkeys(text for record in records for text in _texts(record)[1:])
        documents = {text: place for place, text in enumerate(every)}
        for first, second, *_ in records:
            partners.setdefault(first, []).append(documents[second])
        queries, keys = (
            self._unit_vectors(predictor, texts, prompt)
            for texts, prompt in zip(
                ([*partners], [*documents]), self._prompts_of_sides(), strict=True
            )
        )
        ranks, losses = [], []
        for (text, right), query in zip(partners.items(), queries, strict=True):
            scores = keys @ query / self.settings.temperature
            others = np.delete(scores, [*right, documents.get(text, right[0])])
            ranks.append(1 + (others >= scores[right].max()).sum())
            losses += np.logaddexp(0, np.logaddexp.reduce(others) - scores[right]).tolist()
        return {
            "accuracy": float(np.mean(np.equal(ranks, 1))),
            "mrr": float(np.mean(np.divide(1, ranks))),
            "loss": float(np.mean(losses)),
            "pairs": len(records),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["mrr" if "mrr" in metrics else "spearman"]

    def predict(self, predictor: Predictor, texts: Sequence[Any]) -> list[np.ndarray]:
        return list(self.embed(predictor, texts))

    def embed(
        self,
        predictor: Predictor,
        texts: Sequence[Any],
        *,
        prompt: str | None = None,
    ) -> Float[np.ndarray, "texts width"]:
        """By the recipe in `config.embed`. `prompt` is the name of one of its prompts."""
        prompts = self.config.embed.prompts
        if prompt not in (None, *prompts):
            known = (
                suggestion(str(prompt), prompts)
                if prompts
                else "It has none: put yours before each text."
            )
            raise UserError(f"This model has no prompt named {prompt!r}. {known}")
        return self._vectors(predictor, texts, self._prompt([prompt]))

    def outputs(self, model: Encoder, tokens: Tokens) -> Array:
        return _embedded(model, tokens, name=self.name, skipped=0)[:, 0]

    def examples_of(self, split: Split) -> list[Any]:
        """Its records, which must differ in what they are ranked by."""
        records = [
            r for r in super().examples_of(split) if not (_is_scored(r) and math.isnan(r[2]))
        ]
        if len({each for r in records for each in (r[2:] if _is_scored(r) else _texts(r)[1:])}) < 2:
            raise UserError(
                f"{split.name} has nothing to rank. It needs pairs with different second texts, "
                "or with different scores."
            )
        return records

    @property
    def _recipe_cuts(self) -> bool:
        return self.config.embed.max_length is not None

    def _vectors(self, predictor: Predictor, texts: Sequence[Any], prompt: str) -> np.ndarray:
        recipe, model = self.config.embed, self.config.model
        limit, skipped = recipe.limit(model.max_length), self._unpooled(predictor.tokenizer, prompt)
        vectors = np.zeros((len(texts), recipe.widths(model.d_model)[-1]), np.float32)
        for start in range(0, len(texts), _GROUP):
            framed = self._framed(predictor.tokenizer, texts[start : start + _GROUP], prompt, limit)
            if not self._recipe_cuts:
                group = dataclasses.replace(predictor, numbers=predictor.numbers[start:])
                group.check_lengths(text.full_length for text in framed)
            vectors[start : start + _GROUP] = predictor.per_framed(
                framed, _embedded, name=self.name, skipped=skipped
            )
        return vectors

    def _unit_vectors(self, predictor: Predictor, texts: Sequence[str], prompt: str) -> np.ndarray:
        vectors = self._vectors(predictor, texts, prompt)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def _similarity(self, predictor: Predictor, records: list[Any]) -> Metrics:
        *sides, scores = zip(*records, strict=True)
        first, second = (self._unit_vectors(predictor, side, self._prompt([])) for side in sides)
        found = measures.correlations((first * second).sum(axis=1), np.array(scores))
        return found | {"loss": 1 - found["pearson"], "pairs": len(records)}

    def _framed(
        self, tokenizer: Tokenizer, texts: Sequence[Any], prompt: str, limit: int, edition: int = 2
    ) -> list[Framed]:
        spell = str.lower if self.config.embed.lower_case else str
        records = ((text,) if isinstance(text, str) else text for text in texts)
        return encode_texts(
            tokenizer,
            [[*map(spell, (prompt + a, *b))] for a, *b in records],
            limit,
            edition=edition,
        )

    def _prompt(self, names: Sequence[str | None]) -> str:
        """The first of these that the model has, or else its default."""
        recipe = self.config.embed
        return next(
            (
                recipe.prompts[n]
                for n in (*names, recipe.default_prompt)
                if n and n in recipe.prompts
            ),
            "",
        )

    def _prompts_of_sides(self) -> list[str]:
        return [self._prompt(names) for names in _SIDES]

    def _unpooled(self, tokenizer: Tokenizer, prompt: str) -> int:
        """How many tokens at a text's start are left out of its vector."""
        if self.config.embed.pool_prompt or not prompt:
            return 0
        (framed,) = self._framed(tokenizer, [""], prompt, self.config.model.max_length)
        return len(framed.ids) - len(tokenizer.encoder_frame.after)


def _hash(text: str) -> list[int]:
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<i4").tolist()


def _is_scored(record: Sequence[Any]) -> bool:
    return isinstance(record[-1], float)


def _texts(record: Sequence[Any]) -> list[str]:
    return [*record[:2], *(record[-1] if isinstance(record[-1], list) else ())]


def _most_negatives(split: Split) -> int:
    return max((len(_texts(record)) - 2 for record in split), default=0)


def _embedded(
    model: Encoder, tokens: Tokens, *, name: str, skipped: int
) -> Float[Array, "batch places width"]:
    x = model.encode(tokens)
    return model.heads[name](x, tokens, places_in(x.shape[1]), skipped=skipped)
