"""Inputs that would give a wrong number without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import attn_jax as aj
from attn_jax.models import Tokens
from attn_jax.ops.fast.chunked_loss import projected_cross_entropy
from tests.helpers import small_model, torch

VALID = np.arange(128) < 100


@pytest.mark.parametrize("combine", [lambda a, b: a and b, lambda a, b: a or b, lambda a, b: not a])
def test_python_s_words_do_not_combine_masks(combine):
    with pytest.raises(TypeError, match="`&`"):
        combine(aj.causal_mask(), aj.window_mask(1))


# Each is NaN or infinite where the key is later than the query. `d` is the distance.
UNDEFINED_IF_MASKED = {
    "a factor": lambda s, d, w: s * jnp.log(d + 1.0),
    "a learned factor": lambda s, d, w: s * w * jnp.log(d + 1.0),
    "a learned term": lambda s, d, w: s - w * jnp.sqrt(d + 0.5) + w / (d + 1.0),
    "a weight inside": lambda s, d, w: s - jax.nn.softplus(w + jnp.log(d + 1.0)),
    "a weight in a logarithm": lambda s, d, w: jnp.tanh(s * w) * jnp.log1p(w * d),
}


@pytest.mark.parametrize("name", UNDEFINED_IF_MASKED)
@pytest.mark.parametrize(
    "backend", ["reference", "blockwise", pytest.param("pallas", marks=pytest.mark.long)]
)
def test_a_masked_pair_adds_nothing_to_any_gradient(backend, name):
    change, length = UNDEFINED_IF_MASKED[name], 24
    inputs = (
        *np.float32(np.random.default_rng(0).normal(size=(3, length, 2, 8))),
        np.float32([1, 2]),
    )

    def ours(q, k, v, w):
        def score(s, at):
            return change(s, at.query - at.key, w[at.head])

        return aj.attention(q, k, v, aj.causal_mask(), score=score, backend=backend)

    def by_brute_force(q, k, v, w):  # which never computes a masked pair's score
        distance = np.subtract.outer(*[np.arange(length)] * 2)
        s = jnp.einsum("qhd,khd->hqk", q, k, precision="highest") / 8**0.5
        s = jnp.where(distance >= 0, change(s, distance.clip(0), w[:, None, None]), -jnp.inf)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(s), v, precision="highest")

    found, expected = (
        jax.jit(jax.grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1, 2, 3)))(*inputs)
        for f in (ours, by_brute_force)
    )
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, atol=2e-4, equal_nan=False)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_compiled_jacobian_by_a_score_table_is_that_of_finite_differences(jacobian):
    random = np.random.default_rng(0)
    inputs, table = np.float32(random.normal(size=(3, 128, 2, 8))), np.float32([0.3, -1, 2])

    def attended(table, q, k, v):
        def score(s, at):
            return s + table[jnp.clip(at.query - at.key, -1, 1) + 1]

        out = aj.attention(q, k, v, score=score, backend="reference")
        return out.reshape(4, -1).mean(axis=1) * 16

    found, call = jax.jit(jacobian(attended))(table, *inputs), jax.jit(attended)
    steps = np.eye(3, dtype=np.float32) / 50
    expected = [25 * (call(table + step, *inputs) - call(table - step, *inputs)) for step in steps]
    assert_allclose(found, np.transpose(expected), atol=1e-3)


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
