import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.models.low_precision import NarrowMatrix, narrowed
from tests.helpers import generated, small_model

SOURCES, REFERENCES = map(list, zip(*generated("test", 12), strict=True))


def test_an_int8_product_is_that_of_factors_rounded_row_by_row():
    rng = np.random.default_rng(0)
    rows, x = (rng.normal(size=(n, 32)) * 10.0 ** np.arange(-2, n - 2)[:, None] for n in (5, 3))
    rows[1] = x[1] = 0

    def rounded(array):
        unit = abs(array).max(axis=1, keepdims=True) / 127 + 1e-300
        return np.round(array / unit) * unit

    found = NarrowMatrix(np.float32(rows), ("mlp", "embed"), "int8").times(jnp.float32(x))
    np.testing.assert_allclose(found, rounded(x) @ rounded(rows).T, rtol=1e-5)


def test_the_best_tokens_in_int8_are_scored_with_the_whole_vector():
    embedding, rng = narrowed(small_model(), "int8").embedding, np.random.default_rng(0)
    table = np.asarray(embedding.table)
    x, bias = (np.float32(rng.normal(size=size)) for size in [(2, 3, table.shape[1]), len(table)])
    x[..., 0] = 50  # an outlier, beside which the others round coarsely
    exact, rough = x @ table.T + bias, np.asarray(embedding.matrix.times(x)) + bias
    best = rough >= np.sort(rough)[..., -8:-7]
    assert abs(rough - exact)[best].max() > 0.01
    found = embedding.logits(jnp.asarray(x), bias=jnp.asarray(bias))
    np.testing.assert_allclose(found, np.where(best, exact, rough), atol=1e-4)


def test_an_outlier_does_not_drown_the_logits_or_change_those_of_its_neighbour():
    embedding, rng = narrowed(small_model(), "int8").embedding, np.random.default_rng(0)
    table = np.asarray(embedding.table)
    x = np.float32(rng.normal(size=(3, table.shape[1])))
    x[0, 0], x[2] = 1000, 0
    found = embedding.logits(jnp.asarray(x))
    assert abs(embedding.matrix.times(x) - x @ table.T)[0].max() > 0.5
    np.testing.assert_allclose(found[0], x[0] @ table.T, atol=0.06)
    np.testing.assert_allclose(found[1:], embedding.logits(jnp.asarray(x[1:])), atol=1e-6)


@pytest.mark.parametrize(
    ("format", "share", "error"), [("bfloat16", 0.56, 0.1), ("int8", 0.4, 0.2)]
)
def test_a_narrow_model_is_smaller_and_computes_nearly_the_same(format, share, error):
    model = small_model(tie="none", gated=True, output_bias=True)
    narrow, tokens = narrowed(model, format), aj.models.Tokens.padded(np.arange(20).reshape(2, 10))
    size, whole = (sum(array.nbytes for array in jax.tree.leaves(m)) for m in (narrow, model))
    assert size < share * whole
    logits = jax.jit(lambda model: model(tokens, tokens))
    assert 0 < abs(logits(narrow) - logits(model)).max() < error


@pytest.mark.long
def test_a_model_in_int8_does_its_jobs_and_is_not_saved_as_if_whole(
    trained_run, translator, tmp_path
):
    narrow = aj.load(trained_run, weights="int8")
    plain = translator.translate(SOURCES, beam=1)
    assert (
        sum(map(str.__eq__, narrow.with_shortlist(plain).translate(SOURCES, beam=1), plain)) >= 10
    )
    for rounded, whole in [
        (narrow, translator),
        [m.without_heads([("cross", 0, 1)]) for m in (narrow, translator)],
    ]:
        assert rounded.score(SOURCES, REFERENCES) == pytest.approx(
            whole.score(SOURCES, REFERENCES), rel=0.1, abs=0.2
        )
    with pytest.raises(aj.UserError, match="rounded to int8"):
        narrow.save(tmp_path / "model")
    with pytest.raises(aj.UserError, match="Did you mean int8"):
        aj.load(trained_run, weights="int4")


def test_an_encoder_with_heads_in_bfloat16(multi_task_run):
    narrow, whole = (
        aj.load(multi_task_run, weights=w).classify(SOURCES) for w in ("bfloat16", None)
    )
    for one, other in zip(narrow, whole, strict=True):
        assert one.probabilities == pytest.approx(other.probabilities, abs=0.03)
    assert narrow != whole
