"""What is traced for an accelerator. No product is run on one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.sharding import AbstractDevice, AbstractMesh

import attn_jax as aj
from attn_jax.models import Tokens
from attn_jax.ops.fast.low_precision_norm import narrow_norm
from tests.helpers import small_model

DEVICES = {
    "tpu": AbstractDevice("TPU v5 lite", 1, "tpu"),
    "gpu": AbstractDevice("NVIDIA L4", 1, "gpu"),
}
EXACT = (jax.lax.Precision.HIGHEST,) * 2


def precisions(device, function, *inputs):
    """Of every product in the function and its gradient, those inside kernels too."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation.params["precision"]
            for inner in core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=DEVICES[device])):
        return set(walk(jax.make_jaxpr(jax.grad(lambda *x: function(*x).sum()))(*inputs).jaxpr))


@pytest.mark.parametrize("backend", ["reference", "blockwise", "splash"])
def test_attention_in_float32_is_not_rounded(backend):
    x = np.ones((256, 2, 64), np.float32)
    assert precisions("tpu", lambda x: aj.attention(x, x, x, backend=backend), x) == {EXACT}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "expected"), [("float32", EXACT), ("auto", None)])
def test_a_model_is_exact_in_float32_and_fast_by_default(device, dtype, expected):
    tokens = Tokens.padded([[1, 2, 3]])
    assert precisions(device, lambda m: m(tokens, tokens), small_model(dtype=dtype)) == {expected}


def test_the_users_own_setting_stands():
    with jax.default_matmul_precision("default"):
        found = precisions("gpu", lambda x: aj.attention(x, x, x), np.ones((4, 1, 8), np.float32))
    assert EXACT not in found


@pytest.mark.parametrize("centre", [True, False])
def test_the_narrow_norm_is_the_plain_one_far_from_zero_and_on_constant_rows(centre):
    rng = np.random.default_rng(0)
    spread, offset = np.array([[1], [1], [300], [0], [0]]), np.array([[0], [30], [0], [0], [3]])
    x, scale = jnp.bfloat16(rng.normal(size=(5, 64)) * spread + offset), rng.normal(size=64)
    plain = aj.ops.layer_norm if centre else aj.ops.rms_norm

    def with_gradients(norm):
        y, back = jax.vjp(norm, x, np.float32(scale))
        return jax.tree.map(
            np.float32, (y, *back(jnp.cos(jnp.arange(64.0) + 0 * y).astype(y.dtype)))
        )

    ours = with_gradients(lambda x, scale: narrow_norm(x, scale, 0.0, centre=centre, epsilon=1e-5))
    for found, expected in zip(ours, with_gradients(plain), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.01, atol=2e-3)
