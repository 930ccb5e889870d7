"""Inputs that would give a wrong number without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import attn_jax as aj
from attn_jax.models import Tokens
from attn_jax.ops.chunked_loss import projected_cross_entropy
from tests.helpers import small_model, torch

VALID = np.arange(128) < 100


def test_and_between_masks_warns_and_a_mask_is_still_true():
    with pytest.warns(UserWarning, match="`&`"):
        assert (aj.causal_mask() and aj.padding_mask(VALID)).valid is not None


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_negative_label_is_ignored_as_in_pytorch(smoothing):
    logits, labels = np.float32([[-9, -8, -7], [1, 2, 4]]), np.array([-100, 1])
    theirs = torch.tensor(logits, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        theirs, torch.tensor(labels), reduction="sum", label_smoothing=smoothing
    )
    expected.backward()
    logits[0, 0] = np.nan
    for loss in (
        lambda x: aj.ops.cross_entropy(x, labels, smoothing=smoothing).sum(),
        lambda x: projected_cross_entropy(
            x, jnp.eye(3), None, labels, jnp.ones(2), smoothing=smoothing
        ),
    ):
        value, gradient = jax.value_and_grad(loss)(logits)
        assert_allclose(value, expected.item(), rtol=1e-5)
        assert_allclose(gradient, theirs.grad, atol=1e-6)


def test_a_label_that_is_no_class_gives_nan():
    assert np.isnan(aj.ops.cross_entropy([-9, -8, -7], 3))
    assert np.isnan(aj.ops.cross_entropy([-9, -8, -7], 0.5))
    x, labels = jnp.ones((1, 3)), jnp.array([3])
    assert np.isnan(projected_cross_entropy(x, jnp.eye(3), None, labels, jnp.ones(1)))
    assert projected_cross_entropy(x, jnp.eye(3), None, labels, jnp.zeros(1)) == 0


@pytest.mark.parametrize(
    ("backend", "mask"),
    [
        *((backend, aj.padding_mask(VALID)) for backend in ("reference", "blockwise", "splash")),
        ("reference", aj.segment_mask(VALID.astype(int))),
        ("reference", VALID[None]),
        ("blockwise", aj.causal_mask(offset=-28)),  # as the empty slots of a cache
    ],
)
def test_nan_in_padding_has_no_effect(backend, mask):
    q, k, v = np.float32(np.random.default_rng(0).normal(size=(3, 128, 2, 8)))

    @jax.jit
    def run(*inputs):
        out, back = jax.vjp(lambda *x: aj.attention(*x, mask, backend=backend), *inputs)
        return out, *back(jnp.ones_like(out))

    poisoned = [np.where(VALID[:, None, None], x, np.nan) for x in (q, k, v)]
    padded_queries = bool(getattr(mask, "segments", ()))
    for found, clean in zip(
        run(poisoned[0] if padded_queries else q, *poisoned[1:]), run(q, k, v), strict=True
    ):
        assert np.isfinite(found).all()
        assert_array_equal(found, clean)


def test_nan_in_a_bias_or_an_id_at_padding_has_no_effect():
    x, bias = jnp.ones((128, 1, 4)), np.where(VALID, 0, np.nan)[None]
    assert_allclose(aj.attention(x, x, x, aj.padding_mask(VALID), bias=bias), x, rtol=1e-5)
    clean, wild = (Tokens.padded([[5, 6, pad]], [[True, True, False]]) for pad in (0, 9999))
    logits = jax.jit(lambda tokens: small_model()(tokens, tokens)[:, :2])
    assert_array_equal(logits(wild), logits(clean))
