"""The one block that every encoder and decoder is a stack of (section 3.1)."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models.attention import KeysAndValues, MultiHeadAttention, make_attention
from attn_jax.models.layers import AddAndNorm, FeedForward
from attn_jax.ops.dropout import split_key


class Context(NamedTuple):
    """What all the blocks of a stack are told about their input."""

    mask: ops.Mask | None = None
    memory_mask: ops.Mask | None = None
    bias: Float[Array, "... heads query key"] | None = None
    rotary_positions: Int[Array, "*batch length"] | None = None
    cache_slot: Int[Array, "*batch"] | None = None
    """Where in the cache the new keys and values go."""


class BlockOutput(NamedTuple):
    x: Float[Array, "*batch length d_model"]
    seen: KeysAndValues
    """Its self-attention's keys and values: the updated cache."""
    weights: dict[str, Float[Array, "*batch heads query key"]]
    """If asked for: those of "self" and of "cross" attention."""


class Block(nnx.Module):
    """Self-attention, in a decoder attention over the encoder's output, and feed-forward.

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
        self.self_attention = make_attention(
            config, "decoder" if decoder else "encoder", layer, rngs
        )
        self.self_residual = AddAndNorm(
            config, normed=config.first_norm or layer > 0 or not config.pre_norm
        )
        self.window = config.window_in(layer)
        if decoder and cross:
            self.cross_attention = make_attention(config, "cross", layer, rngs)
            self.cross_residual = AddAndNorm(config)
        self.feed_forward = FeedForward(config, rngs=rngs)
        self.feed_forward_residual = AddAndNorm(config)

    def __call__(
        self,
        x: Float[Array, "*batch length d_model"],
        context: Context,
        *,
        memory: KeysAndValues | None = None,
        cache: KeysAndValues | None = None,
        key: PRNGKeyArray | None = None,
        return_weights: bool = False,
    ) -> BlockOutput:
        keys = iter(split_key(key, 6))
        positions, weights = context.rotary_positions, {}

        y = self.self_residual.prepare(x)
        seen = self.self_attention.project(y, positions=positions)
        if cache is not None and context.cache_slot is not None:
            seen = cache.write(seen, context.cache_slot)
        if return_weights:
            weights["self"] = self.self_attention.weights(
                y, seen, context.mask, bias=context.bias, positions=positions
            )
        y = self.self_attention(
            y, seen, context.mask, bias=context.bias, positions=positions, key=next(keys)
        )
        x = self.self_residual.add(x, y, key=next(keys))

        if memory is not None:
            y = self.cross_residual.prepare(x)
            if return_weights:
                weights["cross"] = self.cross_attention.weights(y, memory, context.memory_mask)
            y = self.cross_attention(y, memory, context.memory_mask, key=next(keys))
            x = self.cross_residual.add(x, y, key=next(keys))

        y = self.feed_forward(self.feed_forward_residual.prepare(x), key=next(keys))
        return BlockOutput(self.feed_forward_residual.add(x, y, key=next(keys)), seen, weights)


def attention_layers(block: Block) -> list[MultiHeadAttention]:
    return [part for part in vars(block).values() if isinstance(part, MultiHeadAttention)]
