"""What each head attends to in a forward pass; for a part without weights, what it depends on."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attn_jax import notices
from attn_jax.errors import UserError, suggestion
from attn_jax.inference.batches import without_nan
from attn_jax.inference.predictor import on_every_device
from attn_jax.inspection.running import attentions, through
from attn_jax.models import Tokens

SCORES = ("induction", "previous", "duplicate")
_PROBES = 8  # random directions of each output
_TOKENS_TOGETHER = 2**14  # in the backward passes of one call
_LONGEST = 512  # tokens of a part without weights, whose cost grows with their square


class Seen(NamedTuple):
    weights: Float[np.ndarray, "rows layer head query key"]
    dependence: list[int]
    """The layers that have no weights."""


def seen(model: Any, tokens: Sequence[Tokens], kinds: Iterable[str | None]) -> list[Seen]:
    """For each kind of attention."""
    outputs, found = jax.device_get(_weights(model, tuple(tokens)))
    without_nan(np.float32(outputs))
    return [_seen(model, tuple(tokens), attentions(model, kind), found) for kind in kinds]


def score(name: str, ids: Int[np.ndarray, "rows length"], weights: np.ndarray) -> np.ndarray:
    """`[layer, head]`: the mean weight on the keys that such a head would choose, where there are any.

    `ids` is negative at padding.
    """
    if name not in SCORES:
        raise UserError(f"There is no score {name!r}. {suggestion(name, SCORES)}")
    length = ids.shape[1]
    same = np.tril(ids[:, :, None] == ids[:, None], -1)
    wanted = {
        "previous": np.eye(length, k=-1, dtype=bool)[None],
        "duplicate": same,
        "induction": np.roll(same, 1, axis=2),
    }[name] & (ids >= 0)[:, :, None]
    if not wanted.any():
        raise UserError(f"No token of these texts repeats, which the {name} score needs.")
    return np.einsum("rlhqk,rqk->lh", weights, np.float32(wanted)) / wanted.any(axis=2).sum()


@jax.jit
def _weights(model: Any, tokens: tuple[Tokens, ...]) -> tuple[Array, dict[str, Array]]:
    outputs, found = through(model, tokens, "*_attention.*", {})
    found = {name: each for name, each in found.items() if name.endswith(".weights")}
    return on_every_device((outputs, found))


def _seen(model: Any, tokens: tuple[Tokens, ...], names: list[str], found: Any) -> Seen:
    layers = {name: np.asarray(found.get(f"{name}.weights", np.nan), np.float32) for name in names}
    lacking = tuple(name for name in names if np.isnan(layers[name]).any())
    if lacking:
        layers |= _dependence(model, tokens, lacking)
    heads = max(each.shape[1] for each in layers.values())
    # A layer with fewer heads than the others shows them again.
    every = [np.take(each, range(heads), axis=1, mode="wrap") for each in layers.values()]
    return Seen(np.stack(every, axis=1), [names.index(name) for name in lacking])


def _dependence(model: Any, tokens: tuple[Tokens, ...], names: tuple[str, ...]) -> dict[str, Any]:
    """The size of ∂ output / ∂ input for each two tokens, as shares of each output's sum."""
    queries = tokens[-1 if names[0].startswith("decoder") else 0].ids
    if (length := queries.shape[1]) > _LONGEST:
        raise UserError(
            f"{names[0]} has no weights, and is drawn from its gradients, for up to {_LONGEST} tokens. "
            "Shorten the text."
        )
    heads = model.config.heads
    together = min(length, max(1, _TOKENS_TOGETHER // (queries.size * heads * _PROBES)))
    parts = [
        jax.device_get(_gradients(model, tokens, np.arange(start, start + together), names))
        for start in notices.progress_bar("Gradients", iterable=range(0, length, together))
    ]
    sizes = {name: np.concatenate([part[name] for part in parts])[:length] for name in names}
    return {
        name: (each / np.maximum(each.sum(axis=-1, keepdims=True), 1e-30)).transpose(2, 1, 0, 3)
        for name, each in sizes.items()
    }


@functools.partial(jax.jit, static_argnums=3)
def _gradients(
    model: Any, tokens: tuple[Tokens, ...], queries: Int[Array, " n"], names: tuple[str, ...]
) -> dict[str, Float[Array, "n head rows key"]]:
    """Every layer at once: with all their inputs held fixed, none is reached through another."""
    found = through(model, tokens, [f"{name}.*" for name in names], {})[1]
    inputs = {n: f"{n}.values" if n.endswith("cross_attention") else f"{n}.input" for n in names}
    outputs = {n: f"{n}.heads" if f"{n}.heads" in found else f"{n}.output" for n in names}

    def by_head(given: dict[str, Array]) -> dict[str, Array]:
        held = {f"{name}.input": found[f"{name}.input"] for name in names}
        read = through(
            model, tokens, outputs.values(), held | {inputs[n]: given[n] for n in names}
        )[1]
        return {
            n: jnp.expand_dims(a, range(2, 6 - a.ndim)) for n in names for a in [read[outputs[n]]]
        }

    results, back = jax.vjp(by_head, {name: found[inputs[name]] for name in names})

    def squares(query: Array, head: Array, key: Array) -> dict[str, Array]:
        def probe(like: Array) -> Array:
            direction = jax.random.rademacher(key, like.shape[-1:], like.dtype)
            return jnp.zeros_like(like).at[:, query, head % like.shape[2]].set(direction)

        (slopes,) = back(jax.tree.map(probe, results))
        return {
            n: jnp.square(jnp.float32(a)).reshape(*a.shape[:2], -1).sum(-1)
            for n, a in slopes.items()
        }

    every = jax.vmap(jax.vmap(jax.vmap(squares, (None, None, 0)), (None, 0, None)), (0, None, None))
    keys = jax.random.split(jax.random.key(0), _PROBES)
    found = every(queries, jnp.arange(model.config.heads), keys)
    return on_every_device({name: jnp.sqrt(each.mean(axis=2)) for name, each in found.items()})
