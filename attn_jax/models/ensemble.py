"""Several encoder-decoders with one vocabulary, behind the methods of one."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from attn_jax.models.cache import Cache
from attn_jax.models.embeddings import Tokens
from attn_jax.models.parts import activation_dtype
from attn_jax.models.transformer import Transformer
from attn_jax.models.weights import count_parameters


class Ensemble(nnx.Module):
    """Its logits are the log of the members' mean probabilities. Their shapes may differ."""

    def __init__(self, members: Sequence[Transformer]) -> None:
        self.members = nnx.List(members)

    def __repr__(self) -> str:
        return f"Ensemble of {len(self.members)} with {count_parameters(self):,} parameters"

    def __call__(self, source: Tokens, target: Tokens) -> Float[Array, "*batch target vocab"]:
        return _log_mean([member(source, target) for member in self.members])

    def encode(self, source: Tokens) -> Float[Array, "*batch source widths"]:
        """The members' vectors, side by side."""
        return jnp.concatenate([member.encode(source) for member in self.members], axis=-1)

    def start_from(
        self,
        memory: Float[Array, "batch source widths"],
        valid: Bool[Array, "batch source"],
        length: int,
        *,
        beams: int = 1,
    ) -> Cache:
        """One cache with the layers of all members, since they follow the same beams."""
        caches = []
        for member in self.members:
            own, memory = jnp.split(memory, [member.config.d_model], axis=-1)
            own = own.astype(activation_dtype(member.config))
            caches.append(member.start_from(own, valid, length, beams=beams))
        return caches[0]._replace(
            memory=tuple(layer for cache in caches for layer in cache.memory),
            past=tuple(layer for cache in caches for layer in cache.past),
        )

    def step(
        self, cache: Cache, ids: Int[Array, "batch beams"]
    ) -> tuple[Float[Array, "batch beams vocab"], Cache]:
        logits, past = [], list[Any]()
        for member in self.members:
            own = slice(len(past), len(past) + member.config.decoder_layers)
            part = cache._replace(memory=cache.memory[own], past=cache.past[own])
            found, part = member.step(part, ids)
            logits.append(found)
            past += part.past
        return _log_mean(logits), part._replace(memory=cache.memory, past=tuple(past))


def _log_mean(logits: Sequence[Float[Array, "... vocab"]]) -> Float[Array, "... vocab"]:
    vocab = min(each.shape[-1] for each in logits)  # a table may have spare rows
    log_probs = jnp.stack([jax.nn.log_softmax(each)[..., :vocab] for each in logits])
    return jax.nn.logsumexp(log_probs, axis=0) - math.log(len(logits))
