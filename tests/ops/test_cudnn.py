"""All of the cuDNN back end but running its kernel, which needs a GPU."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.config import MeshConfig, ModelConfig
from attn_jax.ops import backends
from attn_jax.ops.backends import cudnn
from attn_jax.parallel.compiling import compiler_options
from attn_jax.planning.cards import Cards
from tests.helpers import needs_cuda

LENGTH = 128
random = np.random.default_rng(0)
VALID = np.stack([random.random(LENGTH) < 0.7, np.zeros(LENGTH, bool)])
BIAS = np.float32(random.normal(size=(4, LENGTH, LENGTH)))
BIAS[1, 5] = BIAS[2, :, 7] = -np.inf
# The mask, the bias, and whether the kernel is given an array of queries by keys.
CASES = {
    "causal window": (aj.causal_mask() & aj.window_mask(9), None, False),
    "padding with holes, and an empty row": (aj.padding_mask(VALID), None, False),
    "bias with -inf": (aj.causal_mask(), BIAS, True),
    "two-sided window by head": (
        aj.padding_mask(VALID) & (aj.window_mask(3) | aj.mask_from(lambda at: at.key < at.head)),
        None,
        True,
    ),
}


def both_ways(mask, backend, q, k, v, bias, **options):
    def attend(q, k, v, bias):
        return aj.attention(q, k, v, mask, bias=bias, backend=backend, **options)

    out, back = jax.vjp(attend, q, k, v, bias)
    return jax.tree.leaves((out, back(jnp.cos(out))))


@pytest.mark.parametrize("name", CASES)
def test_the_same_call_on_xla_matches_the_reference(name, monkeypatch):
    monkeypatch.setattr(cudnn, "attend", functools.partial(cudnn.attend, implementation="xla"))
    monkeypatch.setattr(cudnn, "obstacle", lambda problem: None)
    mask, bias, _ = CASES[name]
    q, k, v = (np.float32(random.normal(size=(2, LENGTH, heads, 8))) for heads in (4, 2, 2))
    ours, expected = (
        jax.jit(functools.partial(both_ways, mask, backend))(q, k, v, bias)
        for backend in ("cudnn", "reference")
    )
    for a, b in zip(ours, expected, strict=True):
        assert_allclose(a, b, atol=3e-5, equal_nan=False)


def test_a_mask_alone_is_no_bias_whose_gradient_cudnn_would_compute(monkeypatch):
    given, x = [], np.zeros((2, LENGTH, 2, 8), np.float32)
    monkeypatch.setattr(cudnn, "obstacle", lambda problem: None)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda **named: given.append(named) or x)
    aj.attention(x, x, x, aj.segment_mask(np.arange(LENGTH) // 9 + 1), backend="cudnn")
    assert (given[0].get("bias"), given[0]["mask"].dtype) == (None, bool)


def chosen(kind, queries, mask=None, keys=None, **options):
    """The back end that `auto` takes on a GPU of this name."""
    q, k = (jax.ShapeDtypeStruct((n, 2, 64), jnp.bfloat16) for n in (queries, keys or queries))
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, 1, "gpu"))
    stand_in = mock.patch.object(cudnn, "attend", lambda problem: (problem.q + 1, None))
    with stand_in, jax.sharding.use_abstract_mesh(mesh):
        traced = jax.make_jaxpr(lambda q, k: aj.attention(q, k, k, mask, **options))(q, k)
    (name,) = backends.used_in(traced.jaxpr)
    return name


def test_auto_goes_by_the_gpu_that_is_compiled_for():
    assert chosen("NVIDIA H100 80GB HBM3", 256) == chosen("NVIDIA A100-SXM4-40GB", 256) == "cudnn"
    assert chosen("Tesla T4", 256) == chosen("AMD Instinct MI300X", 256) == "reference"


def test_long_rows_get_the_kernel_only_where_it_needs_no_square_array():
    on_l4 = functools.partial(chosen, "NVIDIA L4", 4096)
    assert on_l4(aj.causal_mask() & aj.window_mask(64)) == "cudnn"
    assert on_l4(aj.padding_mask(np.arange(4096) < 9)) == "cudnn"
    assert on_l4(aj.window_mask(64)) == on_l4(aj.segment_mask(np.ones(4096, int))) == "blockwise"


def test_the_log_says_once_what_the_kernel_cannot_take_and_never_while_decoding(capfd, monkeypatch):
    monkeypatch.setattr(backends, "_said", set())
    dropping = {"dropout_rate": 0.1, "key": jax.random.key(0)}
    assert chosen("NVIDIA L4", 1, keys=256, **dropping) == "reference"
    assert not capfd.readouterr().err
    assert chosen("NVIDIA L4", 128, **dropping) == chosen("NVIDIA L4", 256, **dropping) != "cudnn"
    assert capfd.readouterr().err.count("it takes no dropout") == 1


@pytest.fixture
def h100s():
    cards = Cards("h100", 2)
    with cards.as_if_attached():
        yield list(cards.mesh(MeshConfig(), ModelConfig()).devices.flat)


def compiled(function, devices, bias, axis="data", spec=("data",), mapped=()):
    mesh = Mesh(np.array(devices), (axis,))

    def shaped(shape, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)

    q, k = shaped((*mapped, 2, LENGTH, 4, 64), *spec), shaped((2, LENGTH, 2, 64), *spec)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(function).trace(q, k, k, None if bias is None else shaped(bias.shape))
    return traced.lower().compile(compiler_options(mesh)).as_text()


@needs_cuda
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("count", [1, 2])
def test_it_compiles_for_an_h100(h100s, name, count):
    mask, bias, square = CASES[name]
    text = compiled(functools.partial(both_ways, mask, "auto"), h100s[:count], bias)
    kernel = "planned__cudnn$fmha" + ("ScaleBiasSoftmax" if square else "Softmax")
    assert f'"{kernel}"' in text
    assert f'"{kernel}Backward"' in text


@needs_cuda
def test_it_compiles_for_an_h100_under_vmap_of_the_queries_alone(h100s):
    run = jax.vmap(functools.partial(both_ways, None, "auto"), (0, None, None, None))
    assert "fmhaScaleBiasSoftmaxBackward" in compiled(run, h100s[:1], BIAS, spec=(), mapped=(3,))


@needs_cuda
def test_the_blockwise_back_end_compiles_for_h100s(h100s):
    options = {"score": lambda s, at: s - at.key, "dropout_rate": 0.1, "key": jax.random.key(0)}
    run = functools.partial(both_ways, aj.padding_mask(VALID), "blockwise", **options)
    assert "fmha" not in compiled(run, h100s, None, "time", (None, "time"))
