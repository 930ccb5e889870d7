"""What an accelerator does differently gives the CPU's results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from attn_jax import ops
from attn_jax.config import MeshConfig, ModelConfig
from attn_jax.decoding import Beam, Greedy, Rules, search
from attn_jax.inference import queues
from attn_jax.models.cache import written
from attn_jax.ops import device
from attn_jax.parallel import compiling
from attn_jax.planning.cards import Cards
from tests.helpers import needs_cuda, on_cpu_only

pytestmark = on_cpu_only
random = np.random.default_rng(0)


@pytest.fixture
def both_ways(monkeypatch):
    def run(function, **fields):
        plain = jax.jit(lambda: function())()
        monkeypatch.setitem(
            device._PLATFORMS, "cpu", dataclasses.replace(device._PLATFORMS["cpu"], **fields)
        )
        return plain, jax.jit(lambda: function())(), str(jax.make_jaxpr(lambda: function())())

    return run


def test_a_cache_is_written_by_a_select(both_ways):
    old, new = (np.float32(random.normal(size=(3, 2, slots, 4))) for slots in (10, 2))
    plain, found, text = both_ways(
        lambda: written(old, new, jnp.array([0, 8, 4])), updates_by_select=True
    )
    assert_array_equal(found, plain)
    assert "scatter" not in text


def test_a_relative_bias_is_a_product_with_one_hot_rows(both_ways):
    table, places = np.float32(random.normal(size=(8, 2))), np.arange(40)

    def bias():
        found, back = jax.vjp(lambda table: ops.relative_bias(places, places, table), table)
        return found, *back(jnp.sin(found))

    plain, found, text = both_ways(bias, looks_up_by_product=True)
    assert_array_equal(found[0], plain[0])
    assert_allclose(found[1], plain[1], rtol=1e-4)
    assert "gather" not in text


@pytest.mark.parametrize("strategy", [Greedy(), Beam(2)])
def test_a_search_that_looks_at_its_condition_every_few_tokens_finds_the_same(both_ways, strategy):
    follows = jnp.asarray(random.normal(size=(6, 6)), jnp.float32)

    def found():
        state, rules = jnp.zeros((3, strategy.width)), Rules(start=0, end=1, no_repeat_ngram=2)
        step = lambda state, tokens: (follows[tokens], state)  # noqa: E731
        return search(step, state, strategy, rules, length=7, limits=jnp.array([7, 2, 5]))

    jax.tree.map(assert_array_equal, *both_ways(found, tokens_between_looks=4)[:2])


def test_causal_attention_in_strips_has_the_values_gradients_and_dropout_of_the_whole(both_ways):
    q, k, v = (np.float32(random.normal(size=(2, 38, heads, 8))) for heads in (4, 2, 2))
    mask = ops.causal_mask() & ops.segment_mask(np.stack([np.arange(38) // 15, np.ones(38, int)]))
    options = {"dropout_rate": 0.2, "key": jax.random.key(1), "return_lse": True}

    def attend(q, k, v, bias):
        score = lambda scores, at: scores - abs(at.query - at.key) / (9 + at.head)  # noqa: E731
        return ops.attention(q, k, v, mask, bias=bias, score=score, **options)

    def with_gradients():
        (out, lse), back = jax.vjp(
            attend, q, k, v, np.float32(np.sin(np.arange(38 * 38))).reshape(38, 38)
        )
        return out, lse, *back((jnp.cos(out), jnp.ones_like(lse)))

    plain, found, text = both_ways(with_gradients, causal_strips_from=32)
    for ours, expected in zip(found, plain, strict=True):
        assert_allclose(ours, expected, atol=1e-5)
    assert "f32[2,4,38,38]" not in text


def test_blockwise_by_name_keeps_no_weights_where_auto_would_take_strips():
    def attend(q):
        return ops.attention(q, q, q, ops.causal_mask(), backend="blockwise")

    kept = jax.eval_shape(lambda: jax.vjp(attend, jnp.zeros((1024, 1, 8)))[1])
    assert sum(each.size for each in jax.tree.leaves(kept)) < 1024 * 1024 / 8


def test_a_pool_takes_half_of_the_free_memory_at_most(translator, monkeypatch):
    predictor, sentences = translator.predictor, [queues.Sentence([5] * 20, 1, 70, (0, 0))] * 500
    job = queues.Search(Beam(4), Rules(start=1, end=2), lambda source: source + 50)
    roomy = queues.shape_for(predictor, sentences, job, roomy=True)
    each = queues._slot_bytes(predictor, roomy.source, roomy.output, 4)
    monkeypatch.setattr(queues, "free_bytes", lambda mesh: 11 * each)
    assert queues.shape_for(predictor, sentences, job, roomy=True).slots == 4 < roomy.slots


def test_xla_knows_each_option_that_we_give_a_cpu():
    assert not compiling._are_known({"xla_cpu_no_such_option": 1}, None)
    assert [
        n for n, v in compiling._CPU_OPTIONS.items() if not compiling._are_known({n: v}, None)
    ] == []


@needs_cuda
@pytest.mark.long
def test_xla_knows_each_option_that_we_give_a_gpu():
    mesh = Cards.named("h100-2").mesh(MeshConfig(), ModelConfig())
    assert list(compiling.overlap_options(mesh)) == compiling._OVERLAP["gpu"]
