"""A model with its input, as the standard methods take them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from attn_jax.errors import UserError
from attn_jax.inspection.running import Measure, logits_of, through
from attn_jax.models import Tokens
from attn_jax.models.context import Patch


class Subject(NamedTuple):
    """A pytree, so a compiled method serves every input of the same shape."""

    model: Any
    tokens: tuple[Tokens, ...]
    at: Int[Array, " rows"]
    """The position of each row whose logits are measured."""

    def last_logits(
        self, head: str | None, read: Iterable[str] = (), patch: Mapping[str, Patch] | None = None
    ) -> tuple[Array, Mapping[str, Array]]:
        outputs, activations = through(self.model, self.tokens, read, patch or {})
        return self.logits_from(outputs, head), activations

    def logits_from(self, outputs: Array, head: str | None) -> Array:
        if (logits := logits_of(self.model, outputs, self.tokens[-1], head, self.at)) is None:
            raise UserError(
                "This model has no head that gives logits. `run` reads its activations."
            )
        return logits


def measured(measure: Measure, logits: Any) -> float:
    """On the host, so that a measure may be any function, and a new one compiles nothing."""
    return float(np.mean(measure(np.asarray(logits))))


def slope_of(measure: Measure, logits: Array) -> Array:
    try:
        return jax.grad(lambda logits: jnp.mean(measure(logits)))(logits)
    except jax.errors.JAXTypeError:
        raise UserError(
            "This takes the gradient of the measure, so write it with jax.numpy, and without float()."
        ) from None
