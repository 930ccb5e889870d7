"""The whole models: an encoder, and the paper's encoder-decoder (figure 1)."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax.config import ModelConfig
from attn_jax.models.cache import Cache, nan_if_overrun
from attn_jax.models.embeddings import Embedding, Tokens
from attn_jax.models.stack import Stack
from attn_jax.models.weights import summary, weight
from attn_jax.ops.dropout import split_key


class Encoder(nnx.Module):
    """Embeddings and the encoder stack: BERT without its heads, which tasks put in `heads`.

    Models are pytrees that plain `jax.jit`, `vmap` and `grad` take. Dropout is on when a call is
    given a random `key`.
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = Embedding(config, rngs=rngs)
        self.encoder = Stack(config, rngs=rngs)
        self.heads: Any = nnx.Dict()

    def __repr__(self) -> str:
        return summary(self)

    def encode(
        self, source: Tokens, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch source d_model"]:
        """One vector for each token."""
        return self.encoder(self.embedding(source.ids), source, key=key)


class Transformer(Encoder):
    """The encoder-decoder.

    >>> config = ModelConfig(vocab_size=11, encoder_layers=1, decoder_layers=1, d_model=8, d_ff=8)
    >>> model = Transformer(config, rngs=nnx.Rngs(0))
    >>> model(Tokens.padded([[5, 6, 7]]), Tokens.padded([[2, 9]])).shape
    (1, 2, 11)
    """

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.decoder = Stack(config, decoder=True, rngs=rngs)
        # A tied matrix is stored once: held in two places, it would become two under `jit`.
        own_target, own_output = config.tie in ("output", "none"), config.tie in ("input", "none")
        self.target_embedding = Embedding(config, rngs=rngs) if own_target else None
        self.output_embedding = Embedding(config, rngs=rngs) if own_output else None
        self.output_bias = (
            weight(jnp.zeros(config.vocab_size), None) if config.output_bias else None
        )

    def __call__(
        self, source: Tokens, target: Tokens, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch target vocab"]:
        """The logits of the token that follows each of `target`'s."""
        return self.logits(self.decode(source, target, key=key))

    def decode(
        self, source: Tokens, target: Tokens, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch target d_model"]:
        """The decoder's output. Each target sequence reads the source with its segment id."""
        encoder_key, decoder_key = split_key(key, 2)
        memory = self.encode(source, key=encoder_key)
        x = (self.target_embedding or self.embedding)(target.ids)
        return self.decoder(
            x, target, memory=memory, memory_segments=source.segments, key=decoder_key
        )

    def logits(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        """The output projection, in float32."""
        projection, scale, bias = self._output()
        return projection.logits(x * scale, bias=bias)

    def loss(
        self,
        source: Tokens,
        target: Tokens,
        labels: Int[Array, "*batch target"],
        *,
        smoothing: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, ""]:
        """The cross-entropy of `self(source, target)`, summed over all but the padding."""
        projection, scale, bias = self._output()
        x = self.decode(source, target, key=key) * scale
        return projection.loss(x, labels, target.segments != 0, bias=bias, smoothing=smoothing)

    def start(self, source: Tokens, length: int, *, beams: int = 1) -> Cache:
        """Encodes one sentence a row, and makes room for `length` calls of `step`."""
        return self.start_from(self.encode(source), source.segments != 0, length, beams=beams)

    def start_from(
        self,
        memory: Float[Array, "batch source d_model"],
        valid: Bool[Array, "batch source"] | Int[Array, "batch source"],
        length: int,
        *,
        beams: int = 1,
    ) -> Cache:
        """As `start`, from the encoder's output `memory`, which is `valid` at real tokens.

        Of packed sources, `valid` may be their segments.
        """
        config = self.config
        if config.positions == "learned" and length > config.max_length:
            raise ValueError(f"Learned positions have a limit of {config.max_length}: {length}.")
        return Cache(
            memory=self.decoder.memories(memory, valid.astype(jnp.int32)),
            memory_valid=valid != 0,
            past=self.decoder.empty_past(len(memory), beams, length),
            history=jnp.zeros((len(memory), beams, length * beams), bool),
            steps=jnp.int32(0),
        )

    def step(
        self, cache: Cache, ids: Int[Array, "batch beams"]
    ) -> tuple[Float[Array, "batch beams vocab"], Cache]:
        """The logits of the token that follows `ids`, and the cache with `ids` in it.

        A step past the cache's end raises. Under `jit`, where nothing can, its logits are NaN.
        """
        x, cache = self.decoder.step((self.target_embedding or self.embedding)(ids), cache)
        return self.logits(nan_if_overrun(x, cache)), cache

    def _output(self) -> tuple[Embedding, float, Array | None]:
        return (
            self.output_embedding or self.target_embedding or self.embedding,
            self.config.d_model**-0.5 if self.config.scale_output else 1.0,
            None if self.output_bias is None else self.output_bias[...],
        )
