"""The examples' parts, and wrong ones, each with a mistake that people make."""

import jax
import jax.numpy as jnp
from flax import nnx

import attn_jax as aj
from attn_jax.models import Mixer, MultiHeadAttention, Part, register_attention
from examples import (  # noqa: F401  (they register themselves)
    convolved_keys,
    dynamic_tanh,
    fading,
    gated_output,
    sparse_feed_forward,
    value_residual,
)

EXAMPLES = (
    "model.attention=fading",
    "model.attention=convolved_keys",
    "model.attention=value_residual",
    "model.attention=gated_output",
    "model.feed_forward=sparse",
    "model.norm=tanh",
)
ALL_AT_ONCE = {
    "attention": "value_residual,fading,convolved_keys,value_residual,gated_output",
    "feed_forward": "sparse,dense",
    "norm": "tanh",
}


@register_attention("same_padding")
class SamePadding(MultiHeadAttention):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.convolution = nnx.Conv(config.d_model, config.d_model, 3, rngs=options["rngs"])

    def qkv(self, x, context):
        return super().qkv(self.convolution(x), context)


@register_attention("unmasked")
def unmasked(q, k, v, mask, *, bias, scale):
    return aj.attention(q, k, v, bias=bias, scale=scale)


@register_attention("behind_a_gate")
class BehindAGate(MultiHeadAttention):
    def __init__(self, config, *, start=0.0, **options):
        super().__init__(config, **options)
        self.gate = nnx.Param(jnp.float32(start))

    def mix(self, x, context):
        same_text = (jnp.roll(context.segments, -1, 1) == context.segments).at[:, -1].set(False)
        return super().mix(x, context) + self.gate * jnp.roll(x, -1, 1) * same_text[..., None]


@register_attention("never_reset")
class NeverReset(fading.Fading):
    def mix(self, x, context):
        return super().mix(x, context.replace(positions=jnp.ones_like(context.positions)))


class Forgetting(MultiHeadAttention):
    """Scores fall by a gate of each key, which is an array of the row."""

    def mix(self, x, context):
        gates = jax.nn.log_sigmoid(x[..., 0])

        def score(scores, at):
            return scores + gates[at.batch, self.index(at)]

        heads = aj.attention(*self.qkv(x, context), context.mask, score=score)
        return self.output(aj.ops.join_heads(heads))


register_attention("by_position")(
    type("ByPosition", (Forgetting,), {"index": lambda _, at: at.key})
)
register_attention("by_key_index")(
    type("ByKeyIndex", (Forgetting,), {"index": lambda _, at: at.key_index})
)


@register_attention("shifted_keys")
class ShiftedKeys(MultiHeadAttention):
    cacheable = True  # which it is not

    def qkv(self, x, context):
        q, k, v = super().qkv(x, context)
        return q, jnp.where(context.positions[..., None, None] > 0, jnp.roll(k, 1, 1), 0), v


@register_attention("sigmoid")
def sigmoid(q, k, v, mask, *, bias, scale):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale - jnp.log(k.shape[1])
    weights = jnp.where(mask.dense(*scores.shape[-2:]), jax.nn.sigmoid(scores), 0)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


@register_attention("own_softmax")
def own_softmax(q, k, v, mask, *, bias, scale):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale
    weights = jax.nn.softmax(jnp.where(mask.dense(*scores.shape[-2:]), scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


@register_attention("late_step")
class LateStep(fading.Fading):
    def step(self, x, state, context):
        return state, super().step(x, state, context)[1]


@register_attention("stepless")
class Stepless(Mixer):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.inner = fading.Fading(config, **options)
        self.unused = nnx.Param(jnp.ones(2))
        self.fixed = nnx.Variable(jnp.float32(1.5))

    def mix(self, x, context):
        return self.inner.mix(x, context) * self.fixed


@aj.models.register_norm("of_the_batch")
class BatchNorm(Part):
    def __call__(self, x):
        return x - x.mean(axis=0)
