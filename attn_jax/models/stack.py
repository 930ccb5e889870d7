"""N blocks, with what comes before the first and after the last."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models import scanning
from attn_jax.models.attention import PROJECTION, KeysAndValues
from attn_jax.models.block import Block, BlockOutput, Context, attention_layers
from attn_jax.models.cache import Cache, claim_slots, first_steps, slot_positions, steps_by_row
from attn_jax.models.embeddings import InputLayer, Tokens, with_finite_padding
from attn_jax.models.layers import Norm, random_weights
from attn_jax.ops.dropout import split_key

AttentionWeights = dict[str, Float[Array, "layer *batch head query key"]]
_REMAT_POLICIES = {
    "nothing": None,
    "projections": jax.checkpoint_policies.save_only_these_names(PROJECTION),
    "products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}


class Stack(nnx.Module):
    """The paper's encoder or, with `decoder=True`, its decoder: from embeddings to outputs."""

    def __init__(
        self, config: ModelConfig, *, decoder: bool = False, cross: bool = True, rngs: nnx.Rngs
    ) -> None:
        depth = config.decoder_layers if decoder else config.encoder_layers
        self.config, self.causal = config, decoder
        self.input = InputLayer(config, token_types=0 if decoder else config.token_types, rngs=rngs)
        self.layers = nnx.List(
            [
                Block(config, decoder=decoder, cross=cross, layer=layer, rngs=rngs)
                for layer in range(depth)
            ]
        )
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
        if memory is not None and memory_segments is not None:
            memory = with_finite_padding(memory, memory_segments)
        config = self.config
        contexts = self._by_window(self._context(tokens, memory_segments), ops.window_mask)

        def apply(block: Block, x: Array, key: PRNGKeyArray | None) -> BlockOutput:
            projected = None if memory is None else block.cross_attention.project(memory)
            return block(
                x, contexts[block.window], memory=projected, key=key, return_weights=return_weights
            )

        if config.remat:
            apply = jax.checkpoint(apply, policy=_REMAT_POLICIES[config.remat_keeps])
        input_key, *keys = split_key(key, 1 + len(self.layers))
        x, layers = self.input(x, tokens, key=input_key), list[AttentionWeights]()
        blocks, name = list(self.layers), "decoder" if self.causal else "encoder"
        if not return_weights and scanning.is_wanted(config, blocks, training=key is not None):
            with jax.named_scope(f"{name}_layers"):
                x = scanning.scan_blocks(
                    lambda *each: apply(*each).x, blocks, x, keys, period=config.full_every or 1
                )
        else:
            for block, layer_key in zip(blocks, keys, strict=True):
                with jax.named_scope(f"{name}_{len(layers)}"):
                    x, _, weights = apply(block, x, layer_key)
                layers.append(weights)
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *layers) if layers else {}
        return x if self.final_norm is None else self.final_norm(x), stacked

    def step(
        self, x: Float[Array, "batch beams d_model"], tokens: Tokens, cache: Cache
    ) -> tuple[Float[Array, "batch beams d_model"], Cache]:
        """One more token for each beam. The beams take the place of the length axis."""
        cache, x = claim_slots(cache), self.input(x, tokens)
        if not self._takes_cache():
            return self._step_from_the_start(x, cache)
        steps = steps_by_row(cache)
        now = jnp.broadcast_to(steps - first_steps(cache), x.shape[:2])
        before = jnp.maximum(slot_positions(cache) - first_steps(cache), 0)
        context = Context(
            mask=_placed(now, before) & cache.history[:, None],
            memory_mask=_placed(now, _positions_in(cache.memory_valid))
            & ops.padding_mask(cache.memory_valid),
            bias=self._bias(steps, slot_positions(cache)),
            rotary_positions=self._rotary(tokens),
            cache_slot=cache.steps * cache.beams,
        )
        ages = (steps - slot_positions(cache))[:, None, None]
        contexts = self._by_window(context, lambda radius: ages <= radius)
        written: list[KeysAndValues] = []
        for block, memory, past in itertools.zip_longest(self.layers, cache.memory, cache.past):
            with jax.named_scope(f"decoder_{len(written)}"):
                x, past, _ = block(x, contexts[block.window], memory=memory, cache=past)
            written.append(past)
        x = x if self.final_norm is None else self.final_norm(x)
        return x, cache._replace(past=tuple(written), steps=cache.steps + 1)

    def past_of(
        self, x: Float[Array, "batch length d_model"], tokens: Tokens
    ) -> tuple[KeysAndValues, ...]:
        """What a `step` for each of these tokens would leave in the cache, from one pass."""
        x = self.input(x, tokens)
        if not self._takes_cache():
            first, *others = self.empty_past(len(x), x.shape[1], x.dtype)
            return (first._replace(keys=x[:, None]), *others)
        contexts, past = self._by_window(self._context(tokens, None), ops.window_mask), []
        for block in self.layers:
            x, seen, _ = block(x, contexts[block.window])
            past.append(seen)
        return tuple(past)

    def empty_past(self, rows: int, slots: int, dtype: Any) -> tuple[KeysAndValues, ...]:
        """For each layer, room for its keys and values; without a cache, for the stack's input."""
        config = self.config
        if self._takes_cache():
            shapes = [(config.key_heads, config.key_width, config.value_width)] * len(self.layers)
        else:
            shapes = [(1, config.d_model, 1)] + [(1, 1, 1)] * (len(self.layers) - 1)
        return tuple(
            KeysAndValues(*(jnp.zeros((rows, heads, slots, width), dtype) for width in widths))
            for heads, *widths in shapes
        )

    def _takes_cache(self) -> bool:
        return all(
            layer.takes_cache() for block in self.layers for layer in attention_layers(block)
        )

    def _step_from_the_start(self, x: Array, cache: Cache) -> tuple[Array, Cache]:
        """Runs each beam's whole text again, as a row of its own, as training would lay it out."""
        (rows, beams), length = x.shape[:2], cache.length
        inputs = cache.past[0].write(
            KeysAndValues(x[:, None], jnp.zeros_like(x[:, None, :, :1])), cache.steps * beams
        )
        writers = cache.history.reshape(rows, beams, length, beams).argmax(axis=-1)
        first = jnp.broadcast_to(first_steps(cache), (rows, beams))
        own_steps = jnp.minimum(first[..., None] + jnp.arange(length), length - 1)
        slots = jnp.take_along_axis(jnp.arange(length) * beams + writers, own_steps, axis=-1)
        slots, last = (
            slots.reshape(rows, beams * length, 1),
            (steps_by_row(cache) - first).reshape(-1, 1),
        )
        x = jnp.take_along_axis(inputs.keys[:, 0], slots, axis=1).reshape(rows * beams, length, -1)
        places = jnp.broadcast_to(jnp.arange(length), x.shape[:2])
        written = (places <= last).astype(jnp.int32)
        tokens = Tokens(written, written, places)
        memories, valid = jax.tree.map(
            lambda array: jnp.repeat(array, beams, axis=0), (cache.memory, cache.memory_valid)
        )
        context = self._context(tokens, valid.astype(jnp.int32) if memories else None)
        contexts = self._by_window(context, ops.window_mask)
        for block, memory in itertools.zip_longest(self.layers, memories):
            x = block(x, contexts[block.window], memory=memory).x
        x = jnp.take_along_axis(x, last[..., None], axis=1).reshape(rows, beams, -1)
        x = x if self.final_norm is None else self.final_norm(x)
        return x, cache._replace(past=(inputs, *cache.past[1:]), steps=cache.steps + 1)

    def _context(self, tokens: Tokens, memory_segments: Array | None) -> Context:
        mask = ops.segment_mask(tokens.segments)
        if self.causal:
            mask &= ops.causal_mask()
        # A sequence lies in one piece, so distances in the row are distances in the sequence.
        places, own = jnp.arange(tokens.segments.shape[-1]), tokens.positions
        others = own if memory_segments is None else _positions_in(memory_segments)
        return Context(
            mask=_placed(own, own) & mask,
            memory_mask=_placed(own, others) & ops.segment_mask(tokens.segments, memory_segments),
            bias=self._bias(places, places),
            rotary_positions=self._rotary(tokens),
        )

    def _by_window(
        self, context: Context, within: Callable[[int], Any]
    ) -> dict[int | None, Context]:
        """`context` for a block of each radius, which sees only the keys `within` that."""
        radii = {block.window for block in self.layers if block.window is not None}
        return {None: context} | {
            radius: context._replace(mask=context.mask & within(radius)) for radius in radii
        }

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


def _placed(queries: Array, keys: Array) -> ops.Mask:
    """A stack keeps its own padding finite. Clearing its cache would cost a copy a step."""
    return ops.Mask(finite=True, positions=(queries, keys))


def _positions_in(segments: Array) -> Int[Array, "*batch length"]:
    """How far each token is from the start of its run of equal ids."""
    places = jnp.arange(segments.shape[-1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=-1), places, 0)
    return places - jax.lax.cummax(starts, axis=starts.ndim - 1)
