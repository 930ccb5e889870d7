"""The one block that every encoder and decoder is a stack of (section 3.1)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float

from attn_jax.config import ModelConfig
from attn_jax.errors import UserError
from attn_jax.models.attention import KeysAndValues, MultiHeadAttention
from attn_jax.models.context import Context
from attn_jax.models.convolution import Convolution
from attn_jax.models.layers import AddAndNorm
from attn_jax.models.parts import Role, make_part, part_class
from attn_jax.ops.dropout import split_key

SELF, CROSS, FEED_FORWARD = SUBLAYERS = ("self_attention", "cross_attention", "feed_forward")
CONVOLUTION = "convolution"


class Sublayer(NamedTuple):
    """One of a block's parts, as a function of its input and its context."""

    name: str
    part: Any
    window: int | None = None
    memory: KeysAndValues | None = None

    def __call__(self, x: Array, context: Context) -> Array:
        if self.name in (SELF, CONVOLUTION):
            y = type(self.part).mix(self.part, x, context)  # a weight may be called `mix` too
        elif self.name == CROSS:
            y = self.part.across(x, self.memory, context)
        else:
            y = self.part(x, context)
        if (shape := getattr(y, "shape", None)) != x.shape:
            raise UserError(
                f"{type(self.part).__name__} must return an array of its input's shape, {x.shape}, "
                f"and not {f'one of {shape}' if shape is not None else f'a {type(y).__name__}'}."
            )
        return y


Run = Callable[[Sublayer, Array, Context], Array]
"""Calls a sub-layer with the mask and the memory of a whole pass, of a prompt or of a step."""


class Block(nnx.Module):
    """A mixer such as self-attention, in a decoder attention over the source, and feed-forward.

    A decoder with no encoder to attend to has `cross=False`.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        decoder: bool = False,
        cross: bool = True,
        layer: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        role: Role = "decoder" if decoder else "encoder"
        place: dict[str, Any] = {"role": role, "layer": layer, "rngs": rngs}
        mixer, normed = part_class("attention", config, layer), config.first_norm or layer > 0
        self.window = config.window_in(layer)
        self.self_attention = make_part(mixer, config, **place)
        if config.convolution:
            self.convolution = Convolution(config, **place)
        self.self_residual = AddAndNorm(config, normed=normed or not config.pre_norm, **place)
        if decoder and cross:
            attention = mixer if issubclass(mixer, MultiHeadAttention) else MultiHeadAttention
            self.cross_attention = make_part(attention, config, "cross", layer, rngs)
            self.cross_residual = AddAndNorm(config, **place)
        self.feed_forward = make_part(part_class("feed_forward", config, layer), config, **place)
        self.feed_forward_residual = AddAndNorm(config, **place)

    def mixers(self) -> list[Sublayer]:
        """Those that read earlier tokens of their own text."""
        before = [Sublayer(CONVOLUTION, self.convolution)] if hasattr(self, CONVOLUTION) else []
        return [*before, Sublayer(SELF, self.self_attention, self.window)]

    def __call__(
        self,
        x: Float[Array, "*batch length d_model"],
        context: Context,
        *,
        memory: KeysAndValues | None = None,
        run: Run = Sublayer.__call__,
    ) -> Float[Array, "*batch length d_model"]:
        *before, mixer = self.mixers()
        sublayers = [(mixer, self.self_residual)]
        if memory is not None:
            sublayers += [
                (Sublayer(CROSS, self.cross_attention, None, memory), self.cross_residual)
            ]
        sublayers += [(Sublayer(FEED_FORWARD, self.feed_forward), self.feed_forward_residual)]

        keys, x = iter(split_key(context.key, 6)), context.tap("input", x)
        for sublayer, residual in sublayers:
            own = context.replace(part=sublayer.name, key=next(keys))
            y = residual.prepare(x)
            with jax.named_scope(sublayer.name):
                if before and sublayer is mixer:
                    y = run(before[0], y, own)
                y = run(sublayer, own.tap("input", y), own)
            x = residual.add(x, own.tap("output", y), key=next(keys))
        return context.tap("output", x)
