"""Multi-head attention with its four projections, and the places where a variant may change it."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from attn_jax import ops
from attn_jax.config import ModelConfig
from attn_jax.models.context import Context
from attn_jax.models.layers import OUTPUT_GAIN, Linear
from attn_jax.models.parts import Mixer, defines, registering
from attn_jax.models.weights import weight
from attn_jax.ops.backends.reference import weighted_sum
from attn_jax.ops.layout import constrain
from attn_jax.ops.masks import as_mask
from attn_jax.ops.positions import alibi_slopes
from attn_jax.ops.views import At

PROJECTION = "projection"
"""The name under which a remat policy finds the four projections' results."""
_caller = contextvars.ContextVar[tuple[Any, Context] | None]("caller", default=None)
"""A subclass's own `__call__` takes no context, and this carries the taps past it."""


class KeysAndValues(NamedTuple):
    """What is attended to. Heads come first, so that a decoding step transposes nothing."""

    keys: Float[Array, "*batch heads length d_k"]
    values: Float[Array, "*batch heads length d_v"]


@registering("attention", "softmax", Mixer)
class MultiHeadAttention(Mixer):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O.

    By itself, `layer(x)` is self-attention and `layer(x, layer.project(memory))` is cross-attention.

    For a variant, subclass it, define any of `qkv`, `score`, `sees`, `attend` and `finish`, and name
    it with `register_attention`. It may have weights, and may read `self.role` and `self.layer`.
    """

    def __init__(self, config: ModelConfig, **options: Any) -> None:
        super().__init__(config, **options)
        linear = functools.partial(
            Linear, bias=config.bias, axes=("embed", "heads"), rngs=options["rngs"]
        )
        query_gain = 1.0 if config.scale_attention else config.key_width**-0.5
        projection = functools.partial(linear, config.d_model, bias=config.bias or config.qkv_bias)
        self.query = projection(config.heads * config.key_width, gain=query_gain)
        self.key = projection(config.key_heads * config.key_width)
        self.value = projection(config.key_heads * config.value_width)
        joined = config.heads * config.value_width
        self.output = linear(joined, config.d_model, gain=OUTPUT_GAIN, axes=("heads", "embed"))
        # Only where they are asked for, since a subclass may have its own use for these names.
        if config.qk_norm:
            self.query_scale = weight(jnp.full(config.key_width, query_gain, jnp.float32), None)
            self.key_scale = weight(jnp.ones(config.key_width), None)
        if config.attention_gate:
            self.output_gate = linear(config.d_model, joined)
        if config.sinks:
            self.sink_scores = weight(jnp.zeros(config.heads), None)

    def qkv(
        self, x: Float[Array, "rows length d_model"], context: Context
    ) -> tuple[Array, Array, Array]:
        """The queries, keys and values of `x`, each `[rows, length, heads, width]`, not yet rotated.

        Cross-attention takes its queries from one call, and its keys and values from one on the source.
        """
        return _heads(self.query(x), self.config.heads), *self._keys_and_values(x)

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
        if not self.config.sinks:
            return ops.attention(q, k, v, mask, **options)
        # One more term in the softmax's sum leaves the keys this share of the weight.
        heads, log_sum = ops.attention(q, k, v, mask, **options, return_lse=True)
        share = jax.nn.sigmoid(log_sum.swapaxes(-1, -2) - self.sink_scores[...])
        return heads * share[..., None].astype(heads.dtype)

    def finish(
        self,
        heads: Float[Array, "rows length heads d_v"],
        x: Float[Array, "rows length d_model"],
        context: Context,
    ) -> Float[Array, "rows length heads d_v"]:
        """The heads' results for the input `x`, as they are to enter the output projection."""
        return heads

    def mix(
        self, x: Float[Array, "rows length d_model"], context: Context
    ) -> Float[Array, "rows length d_model"]:
        """Self-attention."""
        if self._defines("project", "__call__"):
            return self.across(
                x, context.remember(self.project(x, positions=context.rotary)), context
            )
        q, k, v = type(self).qkv(self, x, context)
        k, v = context.tap("keys", k), context.tap("values", v)
        return self._attended(
            q, context.remember(self._laid_out(k, v, x, context.rotary)), x, context
        )

    def across(
        self, x: Float[Array, "rows length d_model"], memory: KeysAndValues, context: Context
    ) -> Float[Array, "rows length d_model"]:
        """Attention to keys and values that are made already: cross-attention."""
        for field in (field for field in memory._fields if context.is_tapped(field)):
            tapped = context.tap(field, getattr(memory, field).swapaxes(-3, -2))
            memory = memory._replace(**{field: tapped.swapaxes(-3, -2)})
        if not self._defines("__call__"):
            return self._attended(self._queries(x, context), memory, x, context)
        options = {"bias": context.bias, "positions": context.rotary, "key": context.key}
        before = _caller.set((self, context))
        try:
            return self(x, memory, context.mask, **options)  # type: ignore[arg-type]
        finally:
            _caller.reset(before)

    def memory_of(
        self, source: Float[Array, "rows source d_model"], context: Context
    ) -> KeysAndValues:
        """What `across` attends to. It is a step of its own, so that a decoder can keep it."""
        if self._defines("qkv"):
            return self._laid_out(*self.qkv(source, context)[1:], source, None)
        return self.project(source)

    def project(
        self,
        x: Float[Array, "*batch length d_model"],
        *,
        positions: Int[Array, "*batch length"] | None = None,
    ) -> KeysAndValues:
        """The keys and values of `x`. Given `positions`, the keys are rotary."""
        return self._laid_out(*self._keys_and_values(x), x, positions)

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
        context = _one_text(x, positions).replace(mask=mask, bias=bias, key=key)
        if (caller := _caller.get()) and caller[0] is self:
            taps = ("watcher", "found", "block", "part")
            context = context.replace(**{name: getattr(caller[1], name) for name in taps})
        return self._attended(*self._inputs(x, memory, context), x, context)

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
        context = _one_text(x, positions).replace(mask=mask, bias=bias)
        q, memory = self._inputs(x, memory, context)
        q = self._placed(q, positions, is_query=True)
        return self._weights(q, memory.keys.swapaxes(-3, -2), context)

    def _inputs(
        self, x: Array, memory: KeysAndValues | None, context: Context
    ) -> tuple[Array, KeysAndValues]:
        if memory is None and self._defines("qkv"):
            memory = self._laid_out(*self.qkv(x, context)[1:], x, context.rotary)
        return self._queries(x, context), memory or self.project(x, positions=context.rotary)

    def _attended(self, q: Array, memory: KeysAndValues, x: Array, context: Context) -> Array:
        q = self._placed(context.tap("queries", q).astype(x.dtype), context.rotary, is_query=True)
        k, v = (each.swapaxes(-3, -2) for each in memory)
        if context.is_tapped("weights"):
            heads = self._through_weights(q, k, v, context)
        else:
            heads = self.attend(q, k, v, self._mask(context), **self._options(context))
        joined = ops.join_heads(type(self).finish(self, heads, x, context).astype(x.dtype))
        if self.config.attention_gate:
            joined *= jax.nn.sigmoid(self.output_gate(x))
        if context.is_tapped("heads"):
            joined = ops.join_heads(context.tap("heads", ops.split_heads(joined, heads.shape[-2])))
        return checkpoint_name(self.output(joined), PROJECTION)

    def _through_weights(self, q: Array, k: Array, v: Array, context: Context) -> Array:
        """The heads, from weights that a caller sees. Those of an `attend` that has none are NaN."""
        if not (self._defines("attend") or self.config.sinks):
            weights = context.tap("weights", self._weights(q, k, context))
            return weighted_sum(ops.dropout(weights, self.config.attention_dropout, context.key), v)
        heads = self.attend(q, k, v, self._mask(context), **self._options(context))
        try:
            weights = self._weights(q, k, context)
            # What one-hot values bring out are its weights only if they explain its real result.
            gap = jnp.linalg.norm(jnp.float32(weighted_sum(weights, v) - heads).ravel())
        except (TypeError, ValueError):  # it takes only values of its own width
            weights, gap = (
                jnp.zeros((*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])),
                jnp.inf,
            )
        tolerance = max(1e-3, 8 * float(jnp.finfo(v.dtype).eps))
        are_real = gap <= tolerance * jnp.linalg.norm(jnp.float32(heads).ravel())
        tapped = context.tap("weights", jnp.where(are_real, weights, jnp.nan))
        change = jnp.where(jnp.isnan(tapped), 0, tapped - jnp.where(are_real, weights, jnp.nan))
        return heads + weighted_sum(change, v).astype(heads.dtype)

    def _weights(self, q: Array, k: Array, context: Context) -> Array:
        mask, options = self._mask(context), self._options(context.replace(key=None))
        if self._defines("attend") or self.config.sinks:
            return weights_of(lambda v: self.attend(q, k, v, mask, **options), k)
        scoring = {name: options[name] for name in ("bias", "scale", "score")}
        return ops.attention_weights(q, k, mask, **scoring)

    def _queries(self, x: Array, context: Context) -> Array:
        if self._defines("qkv"):  # whose keys and values are not used, and so must leave no trace
            return self.qkv(x, context.replace(shared=dict(context.shared)))[0]
        return _heads(self.query(x), self.config.heads)

    def _keys_and_values(self, x: Array) -> tuple[Array, Array]:
        heads = self.config.key_heads
        return _heads(self.key(x), heads), _heads(self.value(x), heads)

    def _laid_out(self, k: Array, v: Array, x: Array, positions: Array | None) -> KeysAndValues:
        k = self._placed(k.astype(x.dtype), positions, is_query=False)
        return KeysAndValues(k.swapaxes(-3, -2), v.astype(x.dtype).swapaxes(-3, -2))

    def _placed(self, x: Array, positions: Array | None, *, is_query: bool) -> Array:
        """Queries or keys, with their norm and their rotary positions."""
        if self.config.qk_norm:
            scale = self.query_scale if is_query else self.key_scale
            x = ops.rms_norm(x, scale[...], epsilon=self.config.norm_epsilon)
        return Mixer.rotate(self, x, positions)  # a subclass may have its own use for the name

    def _defines(self, *methods: str) -> bool:
        return defines(type(self), MultiHeadAttention, *methods)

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

    def _mask(self, context: Context) -> ops.Mask | ArrayLike | None:
        if self._defines("sees"):
            return as_mask(context.mask) & ops.mask_from(self.sees)
        return context.mask

    def _options(self, context: Context) -> dict[str, Any]:
        config, steps = self.config, [*filter(None, [context.score]), *self._score_steps()]

        def score(scores: Array, at: At) -> Array:
            return functools.reduce(lambda so_far, step: step(so_far, at), steps, scores)

        return {
            "bias": context.bias,
            "scale": config.key_width**-0.5 if config.scale_attention else 1.0,
            "score": score if steps else None,
            "backend": "auto" if context.key is None else config.backend,
            "dropout_rate": config.attention_dropout,
            "key": context.key,
        }


def weights_of(attend: Callable[[Array], Array], k: Array) -> Array:
    """With one-hot values, an attention's output is its weights."""
    keys = k.shape[-3]
    one_hot = jnp.broadcast_to(jnp.eye(keys, dtype=k.dtype)[:, None], (*k.shape[:-1], keys))
    return attend(one_hot).swapaxes(-3, -2)


def _heads(x: Array, heads: int) -> Array:
    return constrain(ops.split_heads(checkpoint_name(x, PROJECTION), heads), tensor_axis=-2)


def _one_text(x: Array, rotary: Array | None) -> Context:
    """For a layer outside a model."""
    ones = jnp.ones(x.shape[:-1], jnp.int32)
    positions = jnp.cumsum(ones, axis=-1) - 1 if rotary is None else rotary
    return Context(positions=positions, segments=ones, rotary=rotary)
