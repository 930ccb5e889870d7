"""A model's weights as a flat dictionary: the form in which they are trained and stored."""

import collections
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
from flax import nnx

from attn_jax.errors import UserError

Weights = dict[str, Any]
Model = TypeVar("Model")
Axes = tuple[str | None, ...]
_AXES = ("embed", "heads", "mlp", "vocab")


def weight(array: Any, *axes: str | None) -> nnx.Param:
    """A parameter that says what each of its axes is, which decides how it is split over a mesh.

    Args:
        axes: One for each axis of the array: "embed" (d_model), "heads", "mlp" (d_ff), "vocab", or
            None for one that stays whole.

    >>> weight(jnp.ones((8, 2)), "embed", None).shape
    (8, 2)
    """
    if len(axes) != array.ndim or not set(axes) <= {*_AXES, None}:
        raise ValueError(
            f"An array of shape {array.shape} needs one of {_AXES} or None an axis: {axes}."
        )
    return nnx.Param(array, logical_axes=axes)


def weight_axes(model: Any) -> dict[str, Axes]:
    """The logical axes of the weights that have them, under the names of `named_weights`."""
    found = jax.tree.leaves_with_path(model, is_leaf=lambda part: isinstance(part, nnx.Variable))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): axes
        for path, leaf in found
        if (axes := getattr(leaf, "logical_axes", None)) is not None
    }


def named_weights(model: Any) -> Weights:
    """Each array under its path, such as `encoder.layers.0.self_attention.query.kernel`."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(model):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        named[f".{name}".removesuffix(".value")[1:]] = leaf
    return named


def trained_names(model: Any) -> list[str]:
    """Of its `nnx.Param`s. Any other array is saved with them, and stays as it starts."""
    found = jax.tree.leaves_with_path(model, is_leaf=lambda part: isinstance(part, nnx.Variable))
    params = (path for path, leaf in found if isinstance(leaf, nnx.Param))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in params]


def with_weights(model: Model, weights: Mapping[str, Any]) -> Model:
    """A copy of `model`, which may be abstract, that holds `weights`. All must be there and fit."""
    wanted = named_weights(model)
    problems = [f"{name} is missing" for name in wanted if name not in weights]
    problems += [f"{name} is left over" for name in weights if name not in wanted]
    problems += [
        f"{name} has shape {weights[name].shape}, not {leaf.shape}"
        for name, leaf in wanted.items()
        if name in weights and weights[name].shape != leaf.shape
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise UserError(f"The weights do not fit the model: {'; '.join(problems[:5])}{more}.")
    return jax.tree.unflatten(jax.tree.structure(model), [weights[name] for name in wanted])


def count_parameters(model: Any) -> int:
    """The number of weights in a model or a layer."""
    return sum(leaf.size for leaf in jax.tree.leaves(model))


def summary(model: Any) -> str:
    """A model's parameter counts, part by part."""
    counts = collections.Counter[str]()
    for name, weight in named_weights(model).items():
        parts = re.sub(r"layers\.\d+\.|\.(table|kernel|bias|scale)$", "", name).split(".")
        counts[re.sub(r"\.\w+(_residual|_norm)$", ".norms", ".".join(parts[:2]))] += weight.size
    rows = [f"  {name:<32}{count:>14,}" for name, count in counts.items()]
    return "\n".join([f"{type(model).__name__} with {counts.total():,} parameters", *rows])
