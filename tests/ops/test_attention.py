import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax import ops
from tests.helpers import torch

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_matches_pytorch_with_any_batch_axes_and_free_value_width(batch):
    q, k, v = normal(*batch, 5, 2, 8), normal(*batch, 7, 2, 8), normal(*batch, 7, 2, 3)
    mask, bias = np.tri(5, 7, dtype=bool), normal(2, 5, 7)
    heads_first = (torch.tensor(x).transpose(-3, -2) for x in (q, k, v))
    additive = torch.tensor(np.where(mask, bias, -np.inf)).expand(*batch, 2, 5, 7)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, additive)
    assert_allclose(aj.attention(q, k, v, mask, bias=bias), expected.transpose(-3, -2), atol=1e-5)


def test_multi_head_attention_matches_pytorch():
    layer = torch.nn.MultiheadAttention(12, 3, bias=False, batch_first=True).requires_grad_(False)
    x, memory = normal(2, 4, 12), normal(2, 6, 12)
    w_q, w_k, w_v = (w.T.numpy() for w in layer.in_proj_weight.chunk(3))
    w_o = layer.out_proj.weight.T.numpy()
    ours = ops.multi_head_attention(x, memory, w_q=w_q, w_k=w_k, w_v=w_v, w_o=w_o, heads=3)
    assert_allclose(ours, layer(*map(torch.tensor, (x, memory, memory)))[0], atol=1e-5)


def test_vmap_over_examples_and_masks_equals_a_batch():
    x, valid = normal(3, 5, 2, 4), rng.random((3, 5)) < 0.7

    def attend(x, mask):
        return aj.attention(x, x, x, mask & aj.causal_mask())

    mask = aj.padding_mask(valid)
    assert_allclose(jax.jit(jax.vmap(attend))(x, mask), attend(x, mask), atol=1e-6)


def test_masked_keys_weigh_exactly_nothing_even_with_huge_scores():
    q = jnp.asarray(300 * normal(4, 1, 8), jnp.float16)
    weights = aj.attention_weights(q, q, ~np.eye(4, dtype=bool))
    assert weights.dtype == jnp.float32
    assert (np.diagonal(weights[0]) == 0).all()
    assert_allclose(weights.sum(-1), 1, rtol=1e-6)


def test_a_query_with_no_keys_has_zero_weights():
    x = normal(3, 1, 4)
    assert (aj.attention_weights(x, x, aj.padding_mask(np.zeros(3, bool))) == 0).all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones((2, 5, 5), bool), "ambiguous"),
        (np.zeros((5, 5), np.float32), "boolean.*bias"),
        (np.ones((5, 4), bool), "does not fit"),
        (aj.padding_mask(np.ones((3, 5), bool)), "does not fit"),
    ],
)
def test_bad_masks_are_refused(mask, message):
    x = normal(2, 5, 2, 4)
    with pytest.raises((ValueError, TypeError), match=message):
        aj.attention(x, x, x, mask)


def test_pooling_ignores_padding():
    x, query = normal(2, 5, 4), normal(4)
    pooled = ops.attention_pool(x, query, aj.padding_mask(np.arange(5) < np.array([[5], [2]])))
    weights = np.exp(x[1, :2] @ query / 2)
    assert_allclose(pooled[1], weights @ x[1, :2] / weights.sum(), atol=1e-5)


def test_dropout_has_its_rate_and_independent_masks():
    one, other = (
        np.asarray(ops.dropout(jnp.ones((400, 500)), 0.3, jax.random.key(n))) for n in (0, 1)
    )
    assert (one == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert one.mean() == pytest.approx(1, abs=0.01)
    for a, b in ((one, other), (one[1:], one[:-1]), (one[:, 1:], one[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
