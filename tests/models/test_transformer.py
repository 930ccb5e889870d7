import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.inference.left_kernels import with_left_kernels
from attn_jax.inference.shortlist import with_shortlist
from attn_jax.models import Tokens, Transformer, count_parameters
from attn_jax.ops.device import Device
from tests.helpers import small_model

VARIANTS = {
    "paper": {},
    "learned, untied": {"positions": "learned", "tie": "none", "d_k": 4, "d_v": 6},
    "relative, RMS": {"positions": "relative", "norm": "rms", "pre_norm": True, "gated": True},
    "rotary, window": {
        "positions": "rotary",
        "window": 2,
        "full_every": 2,
        "window_rotary_base": 9,
    },
}
forward = jax.jit(lambda model, source, target: model(source, target))
SOURCE, TARGET = np.random.default_rng(0).integers(23, size=(2, 2, 8))


@pytest.fixture(params=VARIANTS)
def model(request):
    return small_model(**VARIANTS[request.param])


def test_packed_rows_give_the_logits_and_loss_of_separate_ones(model):
    valid = np.arange(8) < np.array([[[3], [4]], [[5], [2]]])
    separate = Tokens.padded(SOURCE, valid[0]), Tokens.padded(TARGET, valid[1])

    def packed(tokens):
        rows = (tokens.ids, tokens.segments * np.array([[1], [2]]), tokens.positions)
        return Tokens(*(np.append(row[tokens.segments > 0], 0)[None] for row in rows))

    together = packed(separate[0]), packed(separate[1])
    assert_allclose(
        forward(model, *together)[0, :7], forward(model, *separate)[valid[1]], atol=2e-5
    )
    loss = jax.jit(lambda source, target: model.loss(source, target, (target.ids + 1) % 23))
    assert_allclose(loss(*together), loss(*separate), rtol=1e-5)


def test_no_output_depends_on_padding_or_on_a_later_token(model):
    valid = np.broadcast_to(np.arange(8) < 5, (2, 8))
    before, after = (
        forward(
            model,
            Tokens.padded(np.where(valid, SOURCE, filler), valid),
            Tokens.padded(np.where(valid, TARGET, filler)),
        )
        for filler in (0, 9)
    )
    assert (before[:, :5] == after[:, :5]).all()
    assert not np.allclose(before[:, 5], after[:, 5])


def test_the_cache_gives_the_same_logits_through_reordered_beams(model):
    source, targets = Tokens.padded(SOURCE), np.stack([TARGET, TARGET[:, ::-1]], axis=1)
    expected = np.stack([forward(model, source, Tokens.padded(targets[:, b])) for b in (0, 1)], 1)
    cache, step = jax.jit(lambda: model.start(source, 8, beams=2))(), jax.jit(model.step)
    for position in range(8):
        logits, cache = step(cache, targets[..., position])
        assert_allclose(logits, expected[:, :, position], atol=2e-5)
        cache, targets, expected = (
            cache.reorder(np.array([[1, 0]] * 2)),
            targets[:, ::-1],
            expected[:, ::-1],
        )
    with pytest.raises(IndexError, match="full"):
        model.step(cache, targets[..., 0])
    assert np.isnan(step(cache, targets[..., 0])[0]).all()


@pytest.mark.parametrize("positions", ["none", "sinusoidal", "learned", "relative", "rotary"])
def test_only_positions_make_the_encoder_see_order(positions):
    model, order = small_model(positions=positions), np.array([3, 1, 7, 0, 2, 6, 5, 4])
    encode = jax.jit(lambda ids: model.encode(Tokens.padded(ids)))
    assert np.allclose(encode(SOURCE)[:, order], encode(SOURCE[:, order]), atol=1e-5) == (
        positions == "none"
    )


def test_only_learned_positions_limit_the_length():
    tokens = Tokens.padded(SOURCE)
    assert np.isfinite(forward(small_model(max_length=4), tokens, tokens)).all()
    with pytest.raises(ValueError, match="limit of 4"):
        small_model(max_length=4, positions="learned").encode(tokens)


def test_positions_beyond_the_row_get_their_own_sinusoids():
    layer, positions = small_model().encoder.input, np.arange(8) + 100
    x = layer(jnp.zeros((8, 16)), Tokens(SOURCE[0], np.ones(8, int), positions))
    assert_allclose(x, aj.sinusoidal_positions(positions, 16), atol=1e-5)


def gradient_of(**settings):
    tokens, key = Tokens.padded(SOURCE), jax.random.key(0)
    gradient = jax.value_and_grad(lambda model: model.loss(tokens, tokens, TARGET, key=key))
    return jax.jit(gradient).trace(model := small_model(**settings)), model


def values_of(**settings):
    traced, model = gradient_of(**settings)
    return jax.tree.leaves(traced.lower().compile()(model))


@pytest.mark.long
def test_remat_changes_no_gradient_and_bfloat16_changes_little():
    plain, remat, half = (
        values_of(encoder_layers=1, decoder_layers=1, **s)
        for s in ({}, {"remat": True, "remat_keeps": "projections"}, {"dtype": "bfloat16"})
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), plain, remat)
    assert half[0] != plain[0]
    assert_allclose(half[0], plain[0], rtol=0.02)
    assert {leaf.dtype for leaf in half} == {np.dtype("float32")}


def products_in(**settings):
    return str(gradient_of(**settings)[0].lower().as_text()).count("stablehlo.dot_general")


@pytest.mark.long
def test_the_more_remat_keeps_the_less_it_recomputes():
    kept = ("nothing", "projections", "products")
    counts = [products_in(remat=True, remat_keeps=each) for each in kept] + [products_in()]
    assert counts[0] > counts[1] > counts[2] > counts[3]


MODERN = {
    "positions": "rotary",
    "window": 2,
    "full_every": 2,
    "pre_norm": True,
    "first_norm": False,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder_layers": 0},
        pytest.param({"positions": "relative", "remat": True}, marks=pytest.mark.long),
        pytest.param(
            MODERN | {"encoder_layers": 6, "decoder_layers": 1, "window_rotary_base": 9},
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_loop_over_layers_gives_the_same_loss_and_gradients_with_dropout(settings):
    unrolled, scanned = (values_of(scan=scan, **settings) for scan in (False, True))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), unrolled, scanned)


@pytest.mark.parametrize("settings", [{}, pytest.param(MODERN, marks=pytest.mark.long)])
def test_on_an_accelerator_a_deep_stack_trains_as_a_loop_whatever_its_depth(settings, monkeypatch):
    monkeypatch.setattr("attn_jax.models.scanning.current_device", lambda: Device(platform="gpu"))
    deep, deeper = (products_in(encoder_layers=n, decoder_layers=1, **settings) for n in (13, 17))
    assert deep == deeper


@pytest.mark.parametrize(("preset", "d", "d_ff"), [("base", 512, 2048), ("big", 1024, 4096)])
def test_the_presets_have_the_papers_layers_and_one_embedding(preset, d, d_ff):
    config = dataclasses.replace(aj.load_config(preset).model, vocab_size=37000)
    attention, feed_forward = 4 * (d * d + d) + 2 * d, 2 * d * d_ff + d_ff + 3 * d
    model = jax.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0)))
    assert count_parameters(model) == 37000 * d + 6 * (3 * attention + 2 * feed_forward)


@pytest.mark.long
@pytest.mark.parametrize("tie", ["all", "input", "output", "none"])
def test_left_kernels_and_a_shortlist_give_the_plain_logits(tie):
    model, tokens = small_model(tie=tie, vocab_size=900, output_bias=True), np.array([2, 5, 7, 800])

    @jax.jit
    def logits(model, ids):
        return model.step(model.start(Tokens.padded([[3, 4]]), 2, beams=2), ids)[0]

    plain = jax.jit(Transformer.__call__)(
        model, Tokens.padded([[3, 4]] * 2), Tokens.padded([[5] * 20, [800] * 20])
    )[None, :, 0]
    fast = with_left_kernels(model, jax.device_put)
    assert_allclose(logits(fast, np.array([[5, 800]])), plain, atol=1e-5)
    short = logits(with_shortlist(fast, tokens), np.array([[1, 3]]))
    assert_allclose(short, plain[..., tokens], atol=1e-5)
