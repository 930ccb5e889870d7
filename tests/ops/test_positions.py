import math

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax import ops
from tests.helpers import torch, transformers


@pytest.mark.parametrize("width", [1, 7, 16])
def test_sinusoids_follow_the_formula_at_any_width(width):
    def entry(position, i):
        return (math.cos if i % 2 else math.sin)(position / 10000 ** (i // 2 * 2 / width))

    expected = [[entry(position, i) for i in range(width)] for position in range(40)]
    assert_allclose(aj.sinusoidal_positions(np.arange(40), width), expected, atol=1e-5)


def test_angles_stay_precise_in_half_precision():
    table = aj.sinusoidal_positions(np.array([5001]), 8, dtype=jnp.bfloat16)
    assert table.dtype == jnp.bfloat16
    assert float(table[0, 0]) == pytest.approx(math.sin(5001), abs=0.01)


def test_learned_positions_name_their_limit():
    with pytest.raises(ValueError, match="limit of 4"):
        ops.learned_positions(np.arange(5), jnp.zeros((4, 2)))


def test_rotary_scores_depend_on_distance_alone():
    x = np.float32(np.random.default_rng(0).normal(size=(6, 1, 8)))
    near, far = (ops.rotary_positions(x, np.arange(6) + shift) for shift in (0, 37))
    assert_allclose(aj.attention_weights(near, near), aj.attention_weights(far, far), atol=1e-5)
    assert not np.allclose(aj.attention_weights(near, near), aj.attention_weights(x, x), atol=1e-3)


@pytest.mark.parametrize("bidirectional", [True, False])
def test_relative_buckets_are_those_of_transformers(bidirectional):
    T5Attention = transformers.models.t5.modeling_t5.T5Attention
    places = np.arange(200)
    expected = T5Attention._relative_position_bucket(
        torch.tensor(places - places[:, None]), bidirectional
    )
    ours = ops.relative_bias(places, places, jnp.arange(32.0)[:, None], bidirectional=bidirectional)
    assert (np.asarray(ours[0]) == expected.numpy()).all()
