"""A few numbers that say what code computes, forward and backward, and that rounding leaves alike.

Stored runs hold such numbers, so the probe's inputs and weights belong to the stored format.
"""

import collections
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from attn_jax.auditing.leaks import layout
from attn_jax.auditing.numbers import values_and_gradients
from attn_jax.config import ModelConfig
from attn_jax.models import Tokens, probing

Behaviour = dict[str, list[float]]
"""For each array, its norm, and its products with a few fixed random directions."""
_DIRECTIONS = 4
_TOLERANCE = 3e-4
_NEGLIGIBLE = 1e-2  # of the largest gradient: one that is 0 but for rounding says nothing


def of_stack(small: ModelConfig, decoder: bool, cross: bool, length: int) -> Behaviour:
    stack = probing.moved_stack(small, decoder, cross)
    rows = probing.random_rows(stack, layout(length))
    values, gradients = jax.device_get(probing.compiled(values_and_gradients)(stack, rows))
    without_dropout = probing.compiled(lambda *given: probing.through(*given)[0])(stack, *rows)
    values |= {f"{name} outside training": np.asarray(v) for name, v in without_dropout.items()}
    real = rows.tokens.segments != 0
    values = {name: value[real] if value.ndim else value for name, value in values.items()}
    return summarised(values, {f"{stack.role}.{name}": each for name, each in gradients.items()})


def summarised(values: Mapping[str, Any], gradients: Mapping[str, Any]) -> Behaviour:
    def summary(name: str, array: Any, least: float) -> list[float]:
        flat = np.nan_to_num(np.asarray(array, np.float64).ravel(), posinf=0, neginf=0)
        directions = np.random.RandomState(zlib.crc32(name.encode())).randn(_DIRECTIONS, flat.size)
        return [float(f"{n:.7g}") for n in (max(np.linalg.norm(flat), least), *directions @ flat)]

    largest = max(
        (float(np.linalg.norm(np.nan_to_num(each))) for each in gradients.values()), default=0
    )
    found = {name: summary(name, value, 1e-6) for name, value in values.items()}
    return found | {
        f"the gradient of {name}": summary(name, gradient, _NEGLIGIBLE * largest)
        for name, gradient in gradients.items()
    }


def first_difference(before: Behaviour, now: Behaviour) -> str | None:
    """The name of an array that only one has, or that differs."""
    for name in sorted(before | now, key=lambda name: ("gradient" in name, "self_" not in name)):
        old, new = before.get(name), now.get(name)
        if not (old and new and np.abs(np.subtract(old, new)).max() <= _TOLERANCE * old[0]):
            return name
    return None


def outline(batch: Any) -> Any:
    """A batch's form, without its content, as JSON. Raises `TypeError` for a pytree of another kind."""
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return {"named": dict(zip(batch._fields, map(outline, batch), strict=True))}
    if isinstance(batch, tuple | list):
        return {"items": list(map(outline, batch))}
    if isinstance(batch, Mapping):
        return {"keys": {name: outline(batch[name]) for name in batch}}
    if not isinstance(batch, np.ndarray | jax.Array | None):
        raise TypeError(type(batch))
    return None if batch is None else {"shape": batch.shape[1:], "dtype": str(batch.dtype)}


def made_up(form: Any, random: np.random.RandomState) -> Any:
    """Two rows of that `outline`. Whole numbers are 0 and 1, which serve as labels and as indices."""
    if form is None:
        return None
    if "items" in form:
        return tuple(made_up(each, random) for each in form["items"])
    if "shape" in form:
        return (random.uniform(0, 2, (2, *form["shape"]))).astype(form["dtype"])
    parts = {
        name: made_up(each, random) for name, each in (form.get("named") or form["keys"]).items()
    }
    if "keys" in form:
        return parts
    if tuple(parts) != Tokens._fields:
        return _named_tuple(tuple(parts))(**parts)
    ids = random.randint(5, 50, parts["ids"].shape).astype(np.int32)
    return Tokens.padded(ids, types=parts["types"])


def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Batch", fields)
