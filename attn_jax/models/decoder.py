"""A causal language model: the paper's decoder with no encoder to attend to, as in GPT."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax.config import ModelConfig
from attn_jax.models.cache import Cache, nan_if_overrun, prompt_history
from attn_jax.models.embeddings import Embedding, Tokens
from attn_jax.models.stack import Stack
from attn_jax.models.weights import summary, weight


class Decoder(nnx.Module):
    """Embeddings, `decoder_layers` blocks without cross-attention, and the output projection.

    >>> model = Decoder(ModelConfig(vocab_size=11, decoder_layers=1, d_model=8), rngs=nnx.Rngs(0))
    >>> model(Tokens.padded([[2, 6, 7]])).shape
    (1, 3, 11)
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = Embedding(config, rngs=rngs)
        self.decoder = Stack(config, decoder=True, cross=False, rngs=rngs)
        own_output = config.tie in ("input", "none")
        self.output_embedding = Embedding(config, rngs=rngs) if own_output else None
        self.output_bias = (
            weight(jnp.zeros(config.vocab_size), None) if config.output_bias else None
        )
        self.heads: Any = nnx.Dict()

    def __repr__(self) -> str:
        return summary(self)

    def __call__(
        self, tokens: Tokens, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch length vocab"]:
        """The logits of the token that follows each of `tokens`."""
        return self.logits(self.decode(tokens, key=key))

    def decode(
        self, tokens: Tokens, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch length d_model"]:
        """One vector for each token, from it and those before it in its sequence."""
        return self.decoder(self.embedding(tokens.ids), tokens, key=key)

    def logits(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        """The output projection, in float32."""
        projection, scale, bias = self._output()
        return projection.logits(x * scale, bias=bias)

    def loss(
        self,
        tokens: Tokens,
        labels: Int[Array, "*batch length"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, ""]:
        """The cross-entropy of `self(tokens)`, summed over all but the padding and negative labels."""
        projection, scale, bias = self._output()
        x = self.decode(tokens, key=key) * scale
        counted = (tokens.segments != 0) & (labels >= 0)
        return projection.loss(x, jnp.maximum(labels, 0), counted, bias=bias)

    def start_from(
        self,
        ids: Int[Array, "batch prompt"],
        valid: Bool[Array, "batch prompt"],
        length: int,
        *,
        beams: int = 1,
    ) -> Cache:
        """Reads one prompt a row, and makes room for `length` calls of `step`.

        Args:
            ids: Each prompt but its last token, which is the first `step`'s.
            valid: True at its real tokens.
        """
        order = jnp.argsort(~jnp.asarray(valid), axis=1, stable=True)  # puts the padding last
        ids, valid = (jnp.take_along_axis(each, order, axis=1) for each in (ids, valid))
        lengths, room = valid.sum(axis=1, dtype=jnp.int32), ids.shape[1] + length
        trail = self.decoder.read(self.embedding(ids), Tokens.padded(ids, valid))
        past = self.decoder.past_after(trail, lengths, beams, room)
        past = self.decoder.with_room(past, beams, room)
        return Cache((), valid[:, :0], past, prompt_history(lengths, room, beams), lengths)

    def step(
        self, cache: Cache, ids: Int[Array, "batch beams"]
    ) -> tuple[Float[Array, "batch beams vocab"], Cache]:
        """The logits of the token that follows `ids`, and the cache with `ids` in it.

        Past the cache's end, or that of learned positions, the logits are NaN.
        """
        x, cache = self.decoder.step(self.embedding(ids), cache)
        return self.logits(nan_if_overrun(x, cache)), cache

    def _output(self) -> tuple[Embedding, float, Array | None]:
        return (
            self.output_embedding or self.embedding,
            self.config.d_model**-0.5 if self.config.scale_output else 1.0,
            None if self.output_bias is None else self.output_bias[...],
        )
