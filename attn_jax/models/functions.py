"""Names an attention. A plain function becomes a subclass of `MultiHeadAttention` on the way."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from attn_jax.config import ModelConfig
from attn_jax.errors import UserError
from attn_jax.models.attention import MultiHeadAttention, weights_of
from attn_jax.models.parts import Mixer, check_call, defines, registering
from attn_jax.ops.dropout import dropout

Variant = TypeVar("Variant", bound=Callable[..., Any])
_MIXER = (
    "mix(self, x, context)",
    "empty_state(self, rows, length)",
    "step(self, x, state, context)",
)
_HOOKS = (
    "qkv(self, x, context)",
    "score(self, scores, at)",
    "sees(self, at)",
    "finish(self, heads, x, context)",
)
_OPTIONS = ("bias", "scale", "score", "backend", "dropout_rate", "key")


class FunctionAttention(MultiHeadAttention):
    function: ClassVar[Any]

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        if config.positions == "alibi" or config.score_cap or config.sinks:
            raise UserError(
                f"The attention {type(self).__name__} is a plain function, which ALiBi, model.sinks "
                "and model.score_cap cannot reach. Make it a subclass of MultiHeadAttention."
            )
        super().__init__(config, **options)

    def attend(self, q: Array, k: Array, v: Array, mask: Any, **options: Any) -> Array:
        function, rate, key = self.function, options["dropout_rate"], options["key"]
        k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))
        given = {name: options[name] for name in _arguments(function)}
        out = function(q, k, v, mask, **given)
        if "key" in given or key is None or not rate:
            return out
        try:
            weights = weights_of(lambda values: function(q, k, values, mask, **given), k)
        except (TypeError, ValueError):
            raise UserError(
                f"The attention {type(self).__name__} does not show its weights, so they cannot be "
                "dropped for it. Give it the arguments dropout_rate and key, or set "
                "model.attention_dropout=0."
            ) from None
        change = dropout(weights, rate, key) - weights
        return out + jnp.einsum("...hqk,...khd->...qhd", change, v).astype(out.dtype)


def register_attention(name: str) -> Callable[[Variant], Variant]:
    """A decorator. `model.attention` can then name what it decorates.

    That is a subclass of `Mixer` or of `MultiHeadAttention`, or
    `function(q, k, v, mask, *, bias, scale)` with the shapes of `attention`. A function gets
    `dropout_rate` and `key` if it names both. Otherwise its weights are dropped for it, which takes
    an array of queries by keys.
    """
    as_mixer = registering("attention", name, Mixer, *_MIXER)
    as_attention = registering("attention", name, Mixer, *_MIXER, *_HOOKS)
    what = f"The attention {name}"

    def register(variant: Any) -> Any:
        if not (isinstance(variant, type) and issubclass(variant, Mixer)):
            as_attention(_subclass_for(variant, name))
            return variant
        if defines(variant, Mixer, "step") != defines(variant, Mixer, "empty_state"):
            raise UserError(f"{what} must have both step and empty_state, or neither.")
        if issubclass(variant, MultiHeadAttention):
            check_call(what, "attend(self, q, k, v, mask, **options)", variant.attend, 5, *_OPTIONS)
            return as_attention(variant)
        if not defines(variant, Mixer, "mix"):
            raise UserError(f"{what} must have {_MIXER[0]}.")
        return as_mixer(variant)

    return register


def _subclass_for(function: Any, name: str) -> type:
    if isinstance(function, type | nnx.Module) or not callable(function):
        raise UserError(
            f"The attention {name} must be a function, or a subclass of MultiHeadAttention or of "
            "Mixer. Only there would weights be trained and saved."
        )
    wanted = "the arguments (q, k, v, mask, *, bias, scale)"
    check_call(f"The attention {name}", wanted, function, 4, *_arguments(function))
    # In the function's own module, since that tells a user's part from a built-in one.
    module = str(getattr(getattr(function, "func", function), "__module__", None)).replace(
        "attn_jax", "__main__"
    )
    return type(
        name, (FunctionAttention,), {"function": staticmethod(function), "__module__": module}
    )


def _arguments(function: Callable[..., Any]) -> tuple[str, ...]:
    """It must name those of dropout to get them, since `**options` might swallow them."""
    drops = {"dropout_rate", "key"} <= inspect.signature(function).parameters.keys()
    return ("bias", "scale", "dropout_rate", "key") if drops else ("bias", "scale")
