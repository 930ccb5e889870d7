"""Multi-head attention with its four projections, and the places where a variant may change it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.errors import UserError
from attn_jax.models.layers import OUTPUT_GAIN, Linear
from attn_jax.models.registry import (
    REGISTERED,
    NamedFunction,
    dropout_arguments,
    registered,
    weights_of,
)
from attn_jax.ops.layout import constrain
from attn_jax.ops.masks import as_mask
from attn_jax.ops.positions import alibi_slopes
from attn_jax.ops.views import At

Variant = TypeVar("Variant", bound=Callable[..., Any])
Role = Literal["encoder", "decoder", "cross"]
PROJECTION = "projection"
"""The name under which a remat policy finds the four projections' results."""


class KeysAndValues(NamedTuple):
    """What is attended to. Heads come first, so that a decoding step transposes nothing."""

    keys: Float[Array, "*batch heads length d_k"]
    values: Float[Array, "*batch heads length d_v"]

    def write(self, new: "KeysAndValues", start: Int[Array, "*batch"]) -> "KeysAndValues":
        """A copy with `new` in the slots from `start` on, which is one number or one for each row."""
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=-2)
        write = jax.vmap(put) if jnp.ndim(start) else put
        return KeysAndValues(
            write(self.keys, new.keys, start), write(self.values, new.values, start)
        )


class MultiHeadAttention(nnx.Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O.

    `layer(x)` is self-attention and `layer(x, layer.project(memory))` is cross-attention. Keys and
    values are a step of their own so that a decoder can keep them.

    For a variant, subclass it, define any of `score`, `sees` and `attend`, and name it with
    `register_attention`. It may have weights, and may read `self.role` and `self.layer`.
    """

    cacheable: ClassVar[bool] = False
    """For a subclass that replaces `attend`, `project` or `__call__`: it takes positions only from
    the mask, and treats each query alone. Unless it says so, it is decoded without the cache."""

    def __init__(
        self, config: ModelConfig, *, role: Role = "encoder", layer: int = 0, rngs: nnx.Rngs
    ) -> None:
        self.config, self.role = config, role
        self._layer: int | None = layer
        self._rotary_base = config.rotary_base_in(layer)
        is_function = not isinstance(registered(config.attention), type | None)
        if is_function and (config.positions == "alibi" or config.score_cap):
            raise UserError(
                f"model.attention={config.attention} is a plain function, which ALiBi and "
                "model.score_cap cannot reach. Make it a subclass of MultiHeadAttention."
            )
        self._function = nnx.data(NamedFunction(config.attention)) if is_function else None
        linear = functools.partial(Linear, bias=config.bias, axes=("embed", "heads"), rngs=rngs)
        query_gain = 1.0 if config.scale_attention else config.key_width**-0.5
        self.query = linear(config.d_model, config.heads * config.key_width, gain=query_gain)
        self.key = linear(config.d_model, config.key_heads * config.key_width)
        self.value = linear(config.d_model, config.key_heads * config.value_width)
        joined = config.heads * config.value_width
        self.output = linear(joined, config.d_model, gain=OUTPUT_GAIN, axes=("heads", "embed"))

    @property
    def layer(self) -> int:
        """Its block's place in the stack, from 0."""
        if self._layer is None:
            raise UserError(
                f"The attention {self.config.attention} reads self.layer, which one turn of a loop "
                "over layers cannot know. Set model.scan=false."
            )
        return self._layer

    @layer.setter
    def layer(self, value: Any) -> None:
        self._layer = value

    def score(self, scores: Float[Array, "..."], at: At) -> Float[Array, "..."]:
        """New scores, element by element. `at.query` and `at.key` count from each text's start.

        They come with the config's bias or ALiBi in them, and the config's cap follows.
        """
        return scores

    def sees(self, at: At) -> Bool[Array, "..."]:
        """Whether a query may see a key, of those that the model's own mask leaves it."""
        return jnp.bool_(True)

    def attend(
        self,
        q: Float[Array, "*batch query heads d_k"],
        k: Float[Array, "*batch key key_heads d_k"],
        v: Float[Array, "*batch key key_heads d_v"],
        mask: ops.Mask | ArrayLike | None,
        **options: Any,
    ) -> Float[Array, "*batch query heads d_v"]:
        """The whole of attention, between the projections. `options` are those of `attention`."""
        if self._function is None:
            return ops.attention(q, k, v, mask, **options)
        del options["score"], options["backend"]
        return self._function(q, k, v, mask, **options)

    def project(
        self,
        x: Float[Array, "*batch length d_model"],
        *,
        positions: Int[Array, "*batch length"] | None = None,
    ) -> KeysAndValues:
        """The keys and values of `x`. Given `positions`, the keys are rotary."""
        heads = self.config.key_heads
        with jax.named_scope(f"{self.role}_attention"):
            k, v = (
                self._split(self.key(x), heads, positions),
                self._split(self.value(x), heads, None),
            )
            return KeysAndValues(k.swapaxes(-3, -2), v.swapaxes(-3, -2))

    def __call__(
        self,
        x: Float[Array, "*batch query d_model"],
        memory: KeysAndValues | None = None,
        mask: ops.Mask | ArrayLike | None = None,
        *,
        bias: Float[Array, "... query key"] | None = None,
        positions: Int[Array, "*batch query"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*batch query d_model"]:
        with jax.named_scope(f"{self.role}_attention"):
            q, k, v = self._inputs(x, memory, positions)
            heads = self.attend(q, k, v, self._mask(mask), **self._options(bias, key))
            return checkpoint_name(self.output(ops.join_heads(heads)), PROJECTION)

    def weights(
        self,
        x: Float[Array, "*batch query d_model"],
        memory: KeysAndValues | None = None,
        mask: ops.Mask | ArrayLike | None = None,
        *,
        bias: Float[Array, "... query key"] | None = None,
        positions: Int[Array, "*batch query"] | None = None,
    ) -> Float[Array, "*batch heads query key"]:
        """Those of the same call, before dropout."""
        q, k, _ = self._inputs(x, memory, positions)
        mask, options = self._mask(mask), self._options(bias, None)
        if self._function is not None or self._defines("attend"):
            return weights_of(lambda v: self.attend(q, k, v, mask, **options), k)
        scoring = {name: options[name] for name in ("bias", "scale", "score")}
        return ops.attention_weights(q, k, mask, **scoring)

    def _inputs(
        self, x: Array, memory: KeysAndValues | None, positions: Array | None
    ) -> tuple[Array, Array, Array]:
        keys, values = self.project(x, positions=positions) if memory is None else memory
        q = self._split(self.query(x), self.config.heads, positions)
        return q, keys.swapaxes(-3, -2), values.swapaxes(-3, -2)

    def _split(self, x: Array, heads: int, positions: Array | None) -> Array:
        x = constrain(ops.split_heads(checkpoint_name(x, PROJECTION), heads), tensor_axis=-2)
        if positions is None:
            return x
        return ops.rotary_positions(x, positions, base=self._rotary_base)

    def _defines(self, *methods: str) -> bool:
        return any(getattr(type(self), m) is not getattr(MultiHeadAttention, m) for m in methods)

    def _score_steps(self) -> list[Callable[[Array, At], Array]]:
        config, steps = self.config, list[Callable[[Array, At], Array]]()
        if config.positions == "alibi" and self.role != "cross":
            slopes = alibi_slopes(config.heads)
            steps.append(lambda scores, at: scores - slopes[at.head] * abs(at.query - at.key))
        if self._defines("score"):
            steps.append(self.score)
        if cap := config.score_cap:
            steps.append(lambda scores, at: cap * jnp.tanh(scores / cap))
        return steps

    def _mask(self, mask: ops.Mask | ArrayLike | None) -> ops.Mask | ArrayLike | None:
        if self._defines("sees"):
            return as_mask(mask) & ops.mask_from(self.sees)
        return mask

    def _options(self, bias: Array | None, key: PRNGKeyArray | None) -> dict[str, Any]:
        config, steps = self.config, self._score_steps()

        def score(scores: Array, at: At) -> Array:
            return functools.reduce(lambda so_far, step: step(so_far, at), steps, scores)

        return {
            "bias": bias,
            "scale": config.key_width**-0.5 if config.scale_attention else 1.0,
            "score": score if steps else None,
            "backend": "auto" if key is None else config.backend,
            "dropout_rate": config.attention_dropout,
            "key": key,
        }

    def takes_cache(self) -> bool:
        """Whether a step on cached keys gives what a pass over the whole text would."""
        if self._function is not None:
            return self._function.ignores_order(self.config)
        return self.cacheable or not self._defines("attend", "project", "__call__")


def make_attention(
    config: ModelConfig, role: Role, layer: int, rngs: nnx.Rngs
) -> MultiHeadAttention:
    variant = registered(config.attention)
    kind = variant if isinstance(variant, type) else MultiHeadAttention
    return kind(config, role=role, layer=layer, rngs=rngs)


def register_attention(name: str) -> Callable[[Variant], Variant]:
    """A decorator. With `model.attention = "<name>"`, every layer then uses what it decorates.

    That is a subclass of `MultiHeadAttention`, or `function(q, k, v, mask, *, bias, scale)` with the
    shapes of `attention`. A function gets `dropout_rate` and `key` if it names both. Otherwise its
    weights are dropped for it, which takes an array of queries by keys.
    """
    if not isinstance(name, str):
        raise UserError('register_attention takes a name: @register_attention("mine").')

    def register(variant: Variant) -> Variant:
        if isinstance(variant, type) and issubclass(variant, MultiHeadAttention):
            wanted = "__init__(self, config, **options), and pass the options on"
            _check_call(name, wanted, variant.__init__, 2, "role", "layer", "rngs")
            _check_call(name, "score(self, scores, at)", variant.score, 3)
            _check_call(name, "sees(self, at)", variant.sees, 2)
            options = ("bias", "scale", "score", "backend", "dropout_rate", "key")
            _check_call(name, "attend(self, q, k, v, mask, **options)", variant.attend, 5, *options)
        elif isinstance(variant, type | nnx.Module) or not callable(variant):
            raise UserError(
                f"The attention {name} must be a function or a subclass of MultiHeadAttention. "
                "Only there would weights be trained and saved."
            )
        else:
            wanted = "the arguments (q, k, v, mask, *, bias, scale)"
            _check_call(name, wanted, variant, 4, "bias", "scale", *dropout_arguments(variant))
        # `jit` hashes a function, and a callable object may have no hash of its own.
        REGISTERED[name] = variant if isinstance(variant, type) else functools.partial(variant)
        return variant

    return register


def _check_call(name: str, wanted: str, function: Any, positional: int, *keywords: str) -> None:
    try:
        inspect.signature(function).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        raise UserError(f"The attention {name} must have {wanted}: {error}.") from None
