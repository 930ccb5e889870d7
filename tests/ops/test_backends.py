import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj

LENGTH = 256
rng = np.random.default_rng(0)
PACKED = np.stack([np.repeat([1, 2, 3, 0], [100, 30, 90, 36]), np.zeros(LENGTH, int)])
MASKS = {
    "none": None,
    "packed and causal, with an empty row": aj.segment_mask(PACKED) & aj.causal_mask(),
    "window, with padding shared by the batch": aj.window_mask(20) & aj.padding_mask(PACKED[0] > 0),
    "array shared by the heads": rng.random((2, 1, LENGTH, LENGTH)) < 0.01,
}


def value_and_gradients(backend, mask, length=LENGTH, bias=None):
    q, k, v, cotangent = np.float32(np.random.default_rng(1).normal(size=(4, 2, length, 2, 16)))

    def run(*inputs):
        out, back = jax.vjp(
            lambda q, k, v, b: aj.attention(q, k, v, mask, bias=b, backend=backend), *inputs
        )
        return jax.tree.leaves((out, back(cotangent)))

    return jax.jit(run)(q, k, v, bias)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (b, name)
        for b in ("blockwise", "splash")
        for name in MASKS
        if (b, name[:5]) != ("splash", "array")
    ],
)
def test_values_and_gradients_match_the_reference(backend, name):
    ours, expected = (value_and_gradients(b, MASKS[name]) for b in (backend, "reference"))
    for a, b in zip(ours, expected, strict=True):
        assert np.isfinite(a).all()
        assert_allclose(a, b, atol=3e-5)
    if "empty" in name:
        assert (ours[0][1] == 0).all()


@pytest.mark.parametrize("window", [aj.window_mask(9), None])
def test_blockwise_takes_a_bias_and_a_ragged_length(window):
    mask, bias = aj.causal_mask() & window, np.float32(rng.normal(size=(2, 301, 301)))
    ours, expected = (value_and_gradients(b, mask, 301, bias) for b in ("blockwise", "reference"))
    for a, b in zip(ours, expected, strict=True):
        assert_allclose(a, b, atol=3e-5)


@pytest.mark.parametrize(
    ("backend", "why"), [("splash", "multiples of 128"), ("cudnn", "GPU"), ("flash", "Unknown")]
)
def test_a_back_end_asked_for_by_name_never_falls_back(backend, why):
    x = np.ones((5, 1, 8))
    with pytest.raises(aj.UserError, match=why):
        aj.attention(x, x, x, backend=backend)


@pytest.mark.parametrize("mask", [None, aj.window_mask(64)])
def test_the_compiled_program_for_long_inputs_has_no_square_buffer(mask):
    def buffer_bytes(length):
        x = jax.ShapeDtypeStruct((length, 1, 16), np.float32)
        gradient = jax.jit(jax.grad(lambda x: aj.attention(x, x, x, mask).sum()))
        return gradient.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert buffer_bytes(16384) < 5 * buffer_bytes(4096)
