"""A search over part of the vocabulary, which spares most of the output projection."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Int

from attn_jax.decoding import Rules
from attn_jax.inference.predictor import Predictor
from attn_jax.models.ensemble import Ensemble


def shortlisted(
    predictor: Predictor, rules: Rules, also: Iterable[int] = ()
) -> tuple[Predictor, Rules, Int[np.ndarray, " shortlist"]]:
    """A model and rules that number tokens by their place in the shortlist, and that list."""
    size = predictor.config.model.vocab_size or 0
    if predictor.shortlist is None:
        return predictor, rules, np.arange(size)
    single = {name: getattr(rules, name) for name in ("start", "first", "last")}
    needed = {token for token in single.values() if token is not None}.union(also, rules.ends)
    tokens = sorted(token for token in predictor.shortlist | needed if token < size)
    place = {token: index for index, token in enumerate(tokens)}

    def places(tokens: Iterable[int]) -> tuple[int, ...]:
        return tuple(place[token] for token in tokens if token in place)

    renumbered: dict[str, Any] = {name: place.get(token) for name, token in single.items()}
    renumbered["end"] = places(rules.ends)
    renumbered["stops"] = tuple(places(stop) for stop in rules.stops if place.keys() >= set(stop))
    blank = None if rules.blank is None else places(rules.blank)
    rules = dataclasses.replace(rules, banned=places(rules.banned), blank=blank, **renumbered)
    vocabulary = np.array(tokens, np.int32)
    # Not compiled as a whole, which would copy all other weights.
    with jax.set_mesh(predictor.mesh):
        model = with_shortlist(predictor.model, vocabulary)
    return dataclasses.replace(predictor, model=model), rules, vocabulary


def with_shortlist(model: Any, tokens: Int[np.ndarray, " shortlist"]) -> Any:
    """A copy whose decoder knows only these tokens, each by its place in `tokens`."""
    if isinstance(model, Ensemble):
        return Ensemble([with_shortlist(member, tokens) for member in model.members])

    def rows(layer: Any) -> Any:
        return nnx.data(jax.tree.map(lambda array: array[tokens], layer))

    short = jax.tree.map(lambda array: array, model)
    short.target_embedding = rows(model.target_embedding or model.embedding)
    short.output_embedding, short.output_bias = (
        rows(model.output_embedding),
        rows(model.output_bias),
    )
    return short
