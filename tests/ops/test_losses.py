import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attn_jax import ops
from attn_jax.ops.fast.chunked_loss import projected_cross_entropy
from attn_jax.ops.fast.low_precision_loss import narrow_cross_entropy
from attn_jax.ops.losses import symmetric_divergence
from tests.helpers import torch

rng = np.random.default_rng(0)


def test_smoothed_cross_entropy_matches_pytorch_and_is_float32():
    logits, labels = (
        jnp.asarray(20 * rng.normal(size=(6, 9)), jnp.bfloat16),
        rng.integers(9, size=6),
    )
    tensors = torch.tensor(np.float32(logits)), torch.tensor(labels)
    expected = torch.nn.functional.cross_entropy(*tensors, reduction="none", label_smoothing=0.1)
    assert_allclose(ops.cross_entropy(logits, labels, smoothing=0.1), expected, rtol=1e-5)


@pytest.mark.parametrize("bias", [None, np.float32(rng.normal(size=50))])
def test_the_chunked_loss_equals_the_plain_one_with_its_gradients(bias):
    x, table = np.float32(rng.normal(size=(3, 111, 8))), np.float32(rng.normal(size=(50, 8)))
    labels, weights = rng.integers(50, size=(3, 111)), np.float32(rng.random((3, 111)) < 0.8)

    def plain(x, table, bias):
        logits = x @ table.T + (0 if bias is None else bias)
        return (weights * ops.cross_entropy(logits, labels, smoothing=0.1)).sum() / 7

    def chunked(x, table, bias):
        return projected_cross_entropy(x, table, bias, labels, weights, smoothing=0.1) / 7

    results = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(x, table, bias) for f in (chunked, plain))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-5), *results)


def test_the_symmetric_divergence_matches_pytorch():
    logits = np.float32(3 * rng.normal(size=(2, 6, 9)))
    p, q = (torch.distributions.Categorical(logits=torch.tensor(each)) for each in logits)
    expected = (
        torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
    ) / 2
    assert_allclose(symmetric_divergence(*logits), expected, rtol=1e-5)


@pytest.mark.parametrize("vocab", [37, 128])
def test_the_narrow_loss_and_its_gradients_are_pytorchs_to_within_bfloat16(vocab):
    rng = np.random.default_rng(0)
    x, table = (jnp.bfloat16(rng.normal(size=(n, 16))) for n in (24, vocab))
    bias, labels = np.float32(rng.normal(size=vocab) - 30), rng.integers(vocab, size=24)
    labels[0] = -100

    def loss(x, table, bias):
        return narrow_cross_entropy(x, table, bias, labels, smoothing=0.1).sum()

    ours, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(x, jnp.float32(table), bias)
    tensors = [torch.tensor(np.array(a, np.float32), requires_grad=True) for a in (x, table, bias)]
    logits = torch.nn.functional.linear(*tensors)
    theirs = torch.nn.functional.cross_entropy(
        logits, torch.tensor(labels), label_smoothing=0.1, reduction="sum"
    )
    theirs.backward()
    assert float(ours) == pytest.approx(theirs.item(), rel=2e-3)
    for found, tensor in zip(gradients, tensors, strict=True):
        assert np.linalg.norm(np.float32(found) - tensor.grad.numpy()) < 0.02 * tensor.grad.norm()
    assert np.isnan(narrow_cross_entropy(x[:1], table, None, np.array([vocab]))).all()
