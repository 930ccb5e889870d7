"""N blocks, with what comes before the first and after the last."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models.attention import KeysAndValues
from attn_jax.models.block import Block, BlockOutput, Context
from attn_jax.models.cache import Cache, claim_slots, slot_positions
from attn_jax.models.embeddings import InputLayer, Tokens, with_finite_padding
from attn_jax.models.layers import Norm, random_weights
from attn_jax.ops.dropout import split_key

AttentionWeights = dict[str, Float[Array, "layer *batch head query key"]]
# A stack keeps its own padding finite. Clearing its cache would cost a copy a step.
_FINITE = ops.Mask(finite=True)


class Stack(nnx.Module):
    """The paper's encoder or, with `decoder=True`, its decoder: from embeddings to outputs."""

    def __init__(self, config: ModelConfig, *, decoder: bool = False, rngs: nnx.Rngs) -> None:
        depth = config.decoder_layers if decoder else config.encoder_layers
        self.config, self.causal = config, decoder
        self.input = InputLayer(config, token_types=0 if decoder else config.token_types, rngs=rngs)
        self.layers = nnx.List([Block(config, decoder=decoder, rngs=rngs) for _ in range(depth)])
        self.final_norm = Norm(config) if config.pre_norm else None
        if config.positions == "relative":
            self.relative_table = random_weights(
                (config.relative_buckets, config.heads), 1.0, (None, None), rngs
            )

    def __call__(
        self,
        x: Float[Array, "*batch length d_model"],
        tokens: Tokens,
        *,
        memory: Float[Array, "*batch source d_model"] | None = None,
        memory_segments: Int[Array, "*batch source"] | None = None,
        key: PRNGKeyArray | None = None,
        return_weights: bool = False,
    ) -> tuple[Float[Array, "*batch length d_model"], AttentionWeights]:
        """The output and, if asked for, the weights of "self" and of "cross" attention."""
        mask = ops.segment_mask(tokens.segments)
        if self.causal:
            mask &= ops.causal_mask()
        if self.config.window is not None:
            mask &= ops.window_mask(self.config.window)
        # A sequence lies in one piece, so distances in the row are distances in the sequence.
        places = jnp.arange(x.shape[-2])
        context = Context(
            mask=_FINITE & mask,
            memory_mask=_FINITE & ops.segment_mask(tokens.segments, memory_segments),
            bias=self._bias(places, places),
            rotary_positions=self._rotary(tokens),
        )

        if memory is not None and memory_segments is not None:
            memory = with_finite_padding(memory, memory_segments)

        def apply(block: Block, x: Array, key: PRNGKeyArray | None) -> BlockOutput:
            projected = None if memory is None else block.cross_attention.project(memory)
            return block(x, context, memory=projected, key=key, return_weights=return_weights)

        input_key, *layer_keys = split_key(key, 1 + len(self.layers))
        x, layers = self.input(x, tokens, key=input_key), []
        for block, layer_key in zip(self.layers, layer_keys, strict=True):
            x, _, weights = (jax.checkpoint(apply) if self.config.remat else apply)(
                block, x, layer_key
            )
            layers.append(weights)
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *layers) if layers else {}
        return x if self.final_norm is None else self.final_norm(x), stacked

    def step(
        self, x: Float[Array, "batch beams d_model"], tokens: Tokens, cache: Cache
    ) -> tuple[Float[Array, "batch beams d_model"], Cache]:
        """One more token for each beam. The beams take the place of the length axis."""
        cache = claim_slots(cache)
        mask = cache.history
        if self.config.window is not None:
            mask &= cache.steps - slot_positions(cache) <= self.config.window
        context = Context(
            mask=_FINITE & mask[:, None],
            memory_mask=_FINITE & ops.padding_mask(cache.memory_valid),
            bias=self._bias(cache.steps[None], slot_positions(cache)),
            rotary_positions=self._rotary(tokens),
            cache_slot=cache.steps * cache.beams,
        )
        x = self.input(x, tokens)
        written: list[KeysAndValues] = []
        for block, memory, past in zip(self.layers, cache.memory, cache.past, strict=True):
            x, past, _ = block(x, context, memory=memory, cache=past)
            written.append(past)
        x = x if self.final_norm is None else self.final_norm(x)
        return x, cache._replace(past=tuple(written), steps=cache.steps + 1)

    def _bias(self, queries: Array, keys: Array) -> Array | None:
        if self.config.positions != "relative":
            return None
        return ops.relative_bias(
            queries,
            keys,
            self.relative_table[...],
            bidirectional=not self.causal,
            max_distance=self.config.relative_distance,
        )

    def _rotary(self, tokens: Tokens) -> Array | None:
        return tokens.positions if self.config.positions == "rotary" else None
