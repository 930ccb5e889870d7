"""A model for running only, with its matrices in bfloat16 or int8. Sums and results stay wide."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from attn_jax.models.embeddings import Embedding
from attn_jax.models.layers import Linear
from attn_jax.models.weights import Axes, weight
from attn_jax.ops.fast.folded import top_k
from attn_jax.ops.fast.products import narrow_product
from attn_jax.ops.layout import constrain

Format = Literal["bfloat16", "int8"]
_RESCORED = 8
# Logits with noise of deviation σ raise a perplexity by about σ² / 2 of the probability that is not
# rescored. Given a source, little is not.
_TOLERATED_NOISE, _TOLERATED_WITH_A_SOURCE = 0.3, 1.0


class NarrowMatrix(nnx.Module):
    """One row for each output. In int8, a row's largest number is 127 times its scale."""

    def __init__(
        self, rows: Float[np.ndarray, "outputs inputs"], axes: Axes, format: Format
    ) -> None:
        if format == "int8":
            scales = np.maximum(abs(rows).max(axis=1) / 127, np.finfo(np.float32).tiny)
            rows = np.rint(rows / scales[:, None])
        self.rows = weight(np.ascontiguousarray(rows, jnp.dtype(format)), *axes)
        self.scales = weight(scales, axes[0]) if format == "int8" else None

    def times(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return narrow_product(x, self.rows[...], None if self.scales is None else self.scales[...])

    def widened(self, rows: Int[Array, "*batch"] | None = None) -> Float[Array, "... inputs"]:
        def chosen(array: Array) -> Array:
            return array if rows is None else jnp.take(array, rows, axis=0)

        if self.scales is None:
            # As bits, or XLA would widen the whole table on a CPU to gather from it.
            return chosen(self.rows[...].view(jnp.uint16)).view(jnp.bfloat16).astype(jnp.float32)
        return chosen(self.rows[...]).astype(jnp.float32) * chosen(self.scales[...])[..., None]


class NarrowLinear(Linear):
    def __init__(self, layer: Any, format: Format) -> None:
        self.matrix = NarrowMatrix(
            np.asarray(layer.kernel[...]).T, layer.kernel.logical_axes[::-1], format
        )
        self.bias = layer.bias

    @property
    def kernel(self) -> Array:  # type: ignore[override]
        """For a variant of attention that reads it."""
        return self.matrix.widened().T

    @jax.named_scope("linear")
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = self.matrix.times(x)
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class NarrowEmbedding(Embedding):
    def __init__(self, layer: Any, format: Format) -> None:
        self.config = layer.config
        table = np.asarray(layer.table[...])
        self.matrix = NarrowMatrix(table, layer.table.logical_axes, format)
        # Of a logit, if x is rounded to whole numbers.
        noise = float(np.linalg.norm(table, axis=1).mean() / 12**0.5) or 1.0
        has_source = self.config.encoder_layers and self.config.decoder_layers
        self.coarsest = (_TOLERATED_WITH_A_SOURCE if has_source else _TOLERATED_NOISE) / noise

    @property
    def table(self) -> Array:  # type: ignore[override]
        return self.matrix.widened()

    def _rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch d_model"]:
        return self.matrix.widened(ids)

    @jax.named_scope("vocabulary")
    def logits(
        self, x: Float[Array, "*batch d_model"], *, bias: Float[Array, " vocab"] | None = None
    ) -> Float[Array, "*batch vocab"]:
        found = self.matrix.times(x) if self.matrix.scales is None else self._int8_logits(x)
        found = constrain(found if bias is None else found + bias, tensor_axis=-1)
        if self.matrix.scales is None:
            return found
        # Rounding x to int8 is what changes most outputs, so the likeliest tokens get it whole.
        _, best = top_k(found, min(_RESCORED, found.shape[-1]))
        again = (self.matrix.widened(best) * x[..., None, :]).sum(axis=-1)
        again = again if bias is None else again + bias[best]
        return constrain(jnp.put_along_axis(found, best, again, -1, inplace=False), tensor_axis=-1)

    def _int8_logits(self, x: Float[Array, "*batch d_model"]) -> Float[Array, "*batch vocab"]:
        """Outliers, as GPT-2 has, make a vector round coarsely. What it loses then gets a product too."""
        x = x.astype(jnp.float32)
        unit = abs(x).max(axis=-1, keepdims=True) / 127
        coarse = unit > self.coarsest
        lost = jnp.where(coarse, x - jnp.rint(x / unit) * unit, 0)
        return jax.lax.cond(
            coarse.any(),
            lambda: self.matrix.times(jnp.stack([x, lost], axis=-2)).sum(axis=-2),
            lambda: self.matrix.times(x),
        )


def narrowed(model: Any, format: Format) -> Any:
    """A copy with NumPy matrices. Norms, biases, positions and the tasks' heads stay as they are."""
    kinds: dict[Any, Any] = {Linear: NarrowLinear, Embedding: NarrowEmbedding}

    def narrow(path: tuple, part: Any) -> Any:
        in_head = jax.tree_util.keystr(path[:1], simple=True) == "heads"
        return part if in_head or type(part) not in kinds else kinds[type(part)](part, format)

    return jax.tree.map_with_path(narrow, model, is_leaf=lambda part: type(part) in kinds)


def format_of(model: Any) -> str:
    """Of its matrices."""
    matrices = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, NarrowMatrix))
    return next((str(m.rows.dtype) for m in matrices if isinstance(m, NarrowMatrix)), "float32")
