"""From token ids to the vectors that a stack takes (sections 3.4 and 3.5), and back to logits."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models.layers import make_norm, random_weights
from attn_jax.models.parts import Role, activation_dtype
from attn_jax.ops import layout
from attn_jax.ops.fast import products
from attn_jax.ops.positions import fairseq_positions

if TYPE_CHECKING:  # a batch holds NumPy arrays on the host, and JAX arrays on the device
    AnyArray = Any
else:
    AnyArray = ArrayLike


class Tokens(NamedTuple):
    """Rows of tokens. A row holds one sequence or several, each in one piece, and then padding."""

    ids: Int[AnyArray, "*batch length"]
    segments: Int[AnyArray, "*batch length"]
    """Which of the row's sequences a token belongs to, from 1; 0 is padding."""
    positions: Int[AnyArray, "*batch length"]
    """A token's place in its own sequence, from 0."""
    types: Int[AnyArray, "*batch length"] | None = None
    """BERT's first or second sentence."""

    @classmethod
    def padded(
        cls,
        ids: Int[ArrayLike, "*batch length"],
        valid: Bool[ArrayLike, "*batch length"] | None = None,
        *,
        types: Int[ArrayLike, "*batch length"] | None = None,
    ) -> "Tokens":
        """One sequence a row. `valid` is True at real tokens; without it, all are real.

        >>> Tokens.padded([7, 8, 0], [True, True, False]).segments.tolist()
        [1, 1, 0]
        """
        ids = jnp.asarray(ids)
        real = jnp.ones(ids.shape, bool) if valid is None else jnp.asarray(valid, bool)
        segments = real.astype(jnp.int32)
        positions = (jnp.cumsum(segments, axis=-1) - 1) * segments
        return cls(ids, segments, positions, None if types is None else jnp.asarray(types))


class Embedding(nnx.Module):
    """One vector for each token of the vocabulary. Transposed, it is the output projection."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        if config.vocab_size is None:
            raise ValueError("A model needs its vocabulary's size: set model.vocab_size.")
        self.config = config
        self.table = random_weights(
            (config.vocab_size, config.d_model), _deviation(config), ("vocab", "embed"), rngs
        )

    @jax.named_scope("embedding")
    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch d_model"]:
        vectors = self._rows(ids)
        return vectors * self.config.d_model**0.5 if self.config.scale_embeddings else vectors

    def _rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch d_model"]:
        return jnp.take(self.table[...], ids, axis=0)

    @jax.named_scope("vocabulary")
    def logits(
        self, x: Float[Array, "*batch d_model"], *, bias: Float[Array, " vocab"] | None = None
    ) -> Float[Array, "*batch vocab"]:
        """Each token's score for each vector of `x`, in float32."""
        return products.logits(x, self.table[...], bias)

    @jax.named_scope("vocabulary")
    def loss(
        self,
        x: Float[Array, "*batch d_model"],
        labels: Int[Array, "*batch"],
        counted: Bool[Array, "*batch"],
        *,
        bias: Float[Array, " vocab"] | None = None,
        smoothing: float = 0.0,
    ) -> Float[Array, ""]:
        """The cross-entropy of `logits(x)`, summed over the positions that are `counted`."""
        return products.summed_loss(x, self.table[...], bias, labels, counted, smoothing)


class InputLayer(nnx.Module):
    """Adds positions and token types to the embeddings, then applies dropout."""

    def __init__(self, config: ModelConfig, role: Role, *, rngs: nnx.Rngs) -> None:
        def table(rows: int) -> nnx.Param:
            return random_weights((rows, config.d_model), _deviation(config), (None, "embed"), rngs)

        self.config = config
        self.position_table = table(config.max_length) if config.positions == "learned" else None
        self.type_table = (
            table(config.token_types) if config.token_types and role == "encoder" else None
        )
        self.norm = make_norm(config, rngs, role) if config.embedding_norm else None

    @jax.named_scope("input")
    def __call__(
        self, x: Float[Array, "*batch d_model"], tokens: Tokens, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch d_model"]:
        config = self.config
        if self.position_table is not None:
            x += ops.learned_positions(tokens.positions, self.position_table[...])
        elif config.positions.startswith("sinusoidal"):
            x += self._sinusoids(tokens.positions)
        if self.type_table is not None:
            types = 0 if tokens.types is None else tokens.types
            x += jnp.take(self.type_table[...], types, axis=0, mode="clip")
        x = with_finite_padding(x, tokens.segments)
        if self.norm is not None:
            x = self.norm(x)
        x = ops.dropout(x, config.dropout, key)
        return layout.constrain(x.astype(activation_dtype(config)))

    def _sinusoids(
        self, positions: Int[Array, "*batch length"]
    ) -> Float[Array, "*batch length d_model"]:
        def compute(positions: Array) -> Array:
            if self.config.positions == "sinusoidal_fairseq":
                return fairseq_positions(positions, self.config.d_model)
            waves = ops.sinusoidal_positions(positions, self.config.d_model)
            halves = jnp.concatenate([waves[..., 0::2], waves[..., 1::2]], axis=-1)
            return halves if self.config.positions == "sinusoidal_halves" else waves

        # Sines are slow and rows repeat the same few positions, so where they can, they share a table.
        length = positions.shape[-1]
        in_table = jnp.all((positions >= 0) & (positions < length))
        return jax.lax.cond(in_table, lambda p: compute(jnp.arange(length))[p], compute, positions)


def with_finite_padding(
    x: Float[Array, "*batch length d_model"], segments: Int[Array, "*batch length"]
) -> Float[Array, "*batch length d_model"]:
    """An id or a position outside its table gives NaN, which in padding must harm nothing."""
    return jnp.where((segments != 0)[..., None] | jnp.isfinite(x), x, 0)


def _deviation(config: ModelConfig) -> float:
    """Scaled embeddings come out with variance 1, as T5's do; others start as BERT's do."""
    if config.scale_embeddings:
        return config.d_model**-0.5
    return 1.0 if config.scale_output else 0.02
