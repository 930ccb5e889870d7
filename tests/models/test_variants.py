"""Attentions of a user's own, and the built-in ones that take the same way in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.models import MultiHeadAttention, Tokens, named_weights, register_attention
from attn_jax.ops.positions import alibi_slopes
from tests.helpers import small_model, tiny, torch, transformers


@register_attention("learned_table")
class LearnedTable(MultiHeadAttention):
    """Depends on both positions, and not only on their distance."""

    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.table = nnx.Param(jnp.zeros((config.heads, 8)))

    def score(self, scores, at):
        return scores + 4 * self.table[at.head, (3 * at.query + at.key + self.layer) % 8]

    def sees(self, at):
        return (at.key != 1) | (self.role == "encoder")


@register_attention("smoothed")
class Smoothed(MultiHeadAttention):
    """Mixes each query with the one before, which no cache of keys could do."""

    def attend(self, q, k, v, mask, **options):
        before = jnp.pad(q, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :-1]
        return super().attend(q + before, k, v, mask, **options)


@register_attention("by_index")
def by_index(q, k, v, mask, *, bias, scale):
    distance = abs(jnp.arange(q.shape[-3])[:, None] - jnp.arange(k.shape[-3]))
    return aj.attention(q, k, v, mask, bias=-0.5 * distance, scale=scale)


@register_attention("wide_window")
def wide_window(q, k, v, mask, *, bias, scale):
    return aj.attention(q, k, v, mask & aj.window_mask(200), bias=bias, scale=scale)


@register_attention("as_the_paper")
def as_the_paper(q, k, v, mask, *, bias, scale):
    return aj.attention(q, k, v, mask, bias=bias, scale=scale)


BUILT_IN = {"positions": "alibi", "score_cap": 2.0, "heads": 4, "kv_heads": 2}
SOURCES, TARGETS = [[5, 6, 7], [8, 9, 10, 11]], [[1, 12, 13, 14], [1, 15, 16, 17]]


def row(*texts):
    ids = np.concatenate(texts)[None]
    segments = np.concatenate([[n] * len(text) for n, text in enumerate(texts, 1)])[None]
    return Tokens(ids, segments, np.concatenate([np.arange(len(text)) for text in texts])[None])


@jax.jit
def logits(model, source, target, key=None):
    return model.logits(model.decode(source, target, key=key))[0]


@pytest.mark.parametrize("settings", [{"attention": "learned_table"}, BUILT_IN], ids=str)
def test_packed_texts_score_as_they_do_alone(settings):
    model = small_model(**settings)
    alone = [logits(model, row(s), row(t)) for s, t in zip(SOURCES, TARGETS, strict=True)]
    assert_allclose(logits(model, row(*SOURCES), row(*TARGETS)), np.concatenate(alone), atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [BUILT_IN, *({"attention": name} for name in ("learned_table", "smoothed", "by_index"))],
    ids=str,
)
def test_beams_that_change_places_score_as_a_whole_pass_does(settings):
    model, source = small_model(**settings, max_length=32), row(SOURCES[1])
    whole = np.stack([logits(model, source, row(target)) for target in TARGETS])
    cache = jax.jit(lambda model: model.start(source, 4, beams=2))(model)
    step, order = jax.jit(type(model).step), np.array([0, 1])
    for place in range(4):
        got, cache = step(model, cache, np.array(TARGETS)[None, order, place])
        assert_allclose(got[0], whole[order, place], atol=1e-5)
        cache, order = cache.reorder(np.array([[1, 0]])), order[::-1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "cached"), [("as_the_paper", True), ("learned_table", True), ("wide_window", False)]
)
def test_the_cache_is_kept_wherever_it_changes_nothing(name, cached):
    assert is_cached(small_model(attention=name, max_length=256, decoder_layers=1)) == cached


def is_cached(model):
    cache = jax.eval_shape(lambda: model.start(row(SOURCES[0]), 4))
    return isinstance(cache.past[0]["self_attention"], aj.models.KeysAndValues)


@pytest.mark.long
def test_a_plain_function_gets_the_dropout_of_the_papers_attention():
    def dropped(**settings):
        model = small_model(dropout=0.0, **settings)
        return logits(model, row(*SOURCES), row(*TARGETS), jax.random.key(0))

    own = dropped(attention="as_the_paper", attention_dropout=0.5)
    assert_allclose(own, dropped(attention_dropout=0.5), atol=1e-5)
    assert abs(own - dropped()).max() > 0.01


def test_dropout_is_refused_for_a_function_that_hides_its_weights():
    @register_attention("hiding")
    def hiding(q, k, v, mask, *, bias, scale):
        return aj.attention(q, k, v, mask, scale=scale) + q

    model = small_model(attention="hiding", attention_dropout=0.1)
    with pytest.raises(aj.UserError, match="dropout_rate and key"):
        jax.eval_shape(logits, model, row(*SOURCES), row(*TARGETS), jax.random.key(0))


def test_a_subclass_may_replace_the_whole_call_or_its_projection():
    @register_attention("doubled")
    class Doubled(MultiHeadAttention):
        def project(self, x, *, positions=None):
            keys, values = super().project(x, positions=positions)
            return aj.models.KeysAndValues(keys, 2 * values)

        def __call__(self, x, memory=None, mask=None, *, bias=None, positions=None, key=None):
            return super().__call__(x, memory, mask, bias=bias, positions=positions, key=key) / 2

    inputs, plain = (row(*SOURCES), row(*TARGETS)), {"bias": False, "positions": "rotary"}
    found = logits(small_model(attention="doubled", **plain), *inputs)
    assert_allclose(found, logits(small_model(**plain), *inputs), atol=1e-5)


def test_a_function_that_is_registered_again_replaces_the_compiled_one():
    register_attention("edited")(as_the_paper)
    model, inputs = small_model(attention="edited"), (row(*SOURCES), row(*TARGETS))
    before = logits(model, *inputs)
    register_attention("edited")(by_index)
    assert abs(logits(small_model(attention="edited"), *inputs) - before).max() > 0.01


@pytest.mark.long
def test_an_object_without_a_hash_serves_as_a_function():
    @dataclasses.dataclass
    class Sharper:
        factor: float

        def __call__(self, q, k, v, mask, *, bias, scale):
            return aj.attention(q, k, v, mask, bias=bias, scale=self.factor * scale)

    register_attention("object")(Sharper(1.0))
    model, inputs = small_model(attention="object", max_length=32), (row(*SOURCES), row(*TARGETS))
    assert is_cached(model)
    assert_allclose(logits(model, *inputs), logits(small_model(), *inputs), atol=1e-5)


def test_alibi_a_cap_and_grouped_heads_equal_pytorchs_arithmetic():
    layer = small_model(**BUILT_IN, bias=False).encoder.layers[0].self_attention
    x = np.random.default_rng(0).standard_normal((1, 5, 16), np.float32)
    kernels = {n: torch.tensor(np.array(w)) for n, w in named_weights(layer).items()}
    q, k, v = (
        (torch.tensor(x) @ kernels[f"{name}.kernel"]).view(1, 5, -1, 4).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    distance = (torch.arange(5)[:, None] - torch.arange(5)).abs()
    scores = q @ k.mT / 2 - torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])[:, None, None] * distance
    out = ((2 * torch.tanh(scores / 2)).softmax(-1) @ v).transpose(1, 2).reshape(1, 5, 16)
    assert_allclose(layer(x), out @ kernels["output.kernel"], atol=1e-5)


@pytest.mark.parametrize("heads", [1, 6, 8, 12])
def test_alibis_slopes_equal_blooms(heads):
    build = transformers.models.bloom.modeling_bloom.build_alibi_tensor
    assert_allclose(
        alibi_slopes(heads), build(torch.ones(1, 2), heads, torch.float32)[:, 0, 1], 1e-5
    )


@pytest.mark.long
def test_a_subclass_learns_is_saved_decodes_and_is_shown(tmp_path):
    run = aj.train(tiny("model.attention=learned_table", "model.kv_heads=1"), tmp_path / "run")
    model = aj.load(run)
    assert named_weights(model.model)["decoder.layers.0.cross_attention.table"].any()
    weights = model.attention("A dog sleeps.", max_length=4).cross.weights
    assert not weights[..., 1].any()
    assert weights[..., 2].all()
    with pytest.raises(aj.UserError, match=r"model\.attention=softmax.*model\.kv_heads"):
        model.save(tmp_path / "exported", format="huggingface")


class WithoutOptions(MultiHeadAttention):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (nnx.Linear, "subclass of MultiHeadAttention"),
        (nnx.Dropout(0.1), "subclass of MultiHeadAttention"),
        (lambda q, k, v: q, "mask"),
        (WithoutOptions, r"\*\*options"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_registered(variant, message):
    with pytest.raises(aj.UserError, match=message):
        register_attention("broken")(variant)


def test_a_variant_that_reads_its_layer_is_not_scanned():
    tokens = Tokens.padded(np.ones((1, 4), int))
    model = small_model(attention="learned_table", scan=True)
    with pytest.raises(aj.UserError, match=r"model\.scan=false"):
        jax.eval_shape(lambda: model.encode(tokens))
