"""The chunked form against the recurrence, and both against a loop in NumPy and Transformers."""

import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.ops.linear_attention import recurrence
from tests.helpers import ROOT, _Oracle, cpu_devices, torch

qwen3_next = _Oracle("transformers.models.qwen3_next.modeling_qwen3_next")
long = pytest.mark.long
HEADS, D_K, D_V = 2, 6, 5


def case(seed, length, decay="head", delta=True):
    """Two packed rows, with padding anywhere, and decays from none to -100."""
    random, shape = np.random.default_rng(seed), (2, length, HEADS)
    q, k = random.normal(size=(2, *shape, D_K))
    decays = -random.choice([0, 0.01, 0.3, 100], (*shape, D_K), p=[0.4, 0.4, 0.17, 0.03])
    arrays = {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": random.normal(size=(*shape, D_V)),
        "state": random.normal(size=(2, HEADS, D_K, D_V)),
        "decay": {"head": decays[..., 0], "channel": decays, None: None}[decay],
        "beta": random.uniform(0, 2, shape) if delta else None,
    }
    segments = np.cumsum(random.random(shape[:2]) < 0.04, axis=1) % 3 + 1
    return jax.tree.map(np.float32, arrays), segments * (random.random(shape[:2]) > 0.1)


def by_hand(q, k, v, decay, beta, state, segments):
    out, state = np.zeros(v.shape), np.float64(state)
    for row, head in np.ndindex(state.shape[:2]):
        s, text = state[row, head], None
        for t in np.flatnonzero(segments[row]):
            at = row, t, head
            kept = 1 if decay is None else np.exp(np.float64(decay[at])).reshape(-1, 1)
            s, text = kept * s * (text in (None, segments[row, t])), segments[row, t]
            s = s + np.outer(k[at], v[at] if beta is None else beta[at] * (v[at] - k[at] @ s))
            out[at] = q[at] @ s / D_K**0.5
        state[row, head] = s
    return out, state


def with_gradients(arrays, segments):
    def measure(arrays):
        found = aj.linear_attention(**arrays, segments=segments, return_state=True)
        return sum(jnp.sin(each).sum() for each in found), found

    return jax.jit(jax.grad(measure, has_aux=True))(arrays)


@pytest.mark.parametrize(
    ("length", "decay", "delta"),
    [
        (71, "head", True),
        (37, "channel", False),
        *(
            pytest.param(*each, marks=long)
            for each in [
                (131, "channel", True),
                (64, None, True),
                (3, "head", False),
                (1, None, False),
            ]
        ),
    ],
)
def test_chunks_equal_the_recurrence_in_values_and_gradients(length, decay, delta, monkeypatch):
    arrays, segments = case(length, length, decay, delta)
    gradients, found = with_gradients(arrays, segments)
    for ours, expected in zip(found, by_hand(**arrays, segments=segments), strict=True):
        assert_allclose(ours, expected, atol=2e-5)
    module = importlib.import_module("attn_jax.ops.linear_attention")
    monkeypatch.setattr(module, "chunked_recurrence", lambda *each, precision: recurrence(*each))
    expected = with_gradients(arrays, segments)[0]
    jax.tree.map(lambda *both: assert_allclose(*both, atol=2e-4), gradients, expected)


def test_it_is_the_gated_delta_rule_of_transformers():
    arrays, _ = case(0, 150)
    q, k, v, decay, beta, state = (
        torch.tensor(arrays[name]) for name in ("q", "k", "v", "decay", "beta", "state")
    )
    expected = qwen3_next.torch_chunk_gated_delta_rule(
        q, k, v, decay, beta, initial_state=state, output_final_state=True
    )
    found = jax.jit(lambda arrays: aj.linear_attention(**arrays, return_state=True))(arrays)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=2e-4)


@long
@pytest.mark.parametrize("decay", ["head", "channel"])
def test_padding_may_hold_nan_and_a_decay_may_be_anything(decay):
    arrays, segments = case(1, 70, decay)
    for name in ("q", "k", "v", "decay", "beta"):
        arrays[name][segments == 0] = np.nan
    arrays["decay"][0], arrays["decay"][1, 20:30] = -100, -np.inf
    assert all(
        np.isfinite(each).all() for each in jax.tree.leaves(with_gradients(arrays, segments))
    )


@long
def test_vmap_grouped_heads_bfloat16_and_a_state_that_is_carried_on():
    arrays, _ = case(2, 50)
    q, k, v, beta = (arrays[name] for name in ("q", "k", "v", "beta"))
    k, v = k[:, :, :1], v[:, :, :1]
    whole = aj.linear_attention(q, np.repeat(k, 2, 2), np.repeat(v, 2, 2), -0.1, beta)
    run = jax.vmap(
        lambda q, k, v, beta, state: aj.linear_attention(
            *map(jnp.bfloat16, (q, k, v)), -0.1, beta, state=state, return_state=True
        )
    )
    first, state = run(*(each[:, :17] for each in (q, k, v, beta)), None)
    second, _ = run(*(each[:, 17:] for each in (q, k, v, beta)), state)
    assert (first.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert_allclose(np.float32(np.concatenate([first, second], 1)), whole, atol=0.05)


@long
def test_memory_is_linear_in_the_length():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((length, 2, 16), jnp.float32)
        run = jax.grad(lambda x: aj.linear_attention(x, x, x, x[..., 0], x[..., 1]).sum())
        return jax.jit(run).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(8192) < 8.5 * temporaries(1024)


ON_A_MESH = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from tests.ops.test_linear_attention import case, with_gradients

arrays, segments = case(3, 80)
expected = with_gradients(arrays, segments)
for kind, axes in [
    (AxisType.Auto, ("a", None, "b")), (AxisType.Auto, ("a", "b")), (AxisType.Explicit, ("a", None, "b"))
]:
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    placed = {
        name: jax.device_put(array, NamedSharding(mesh, P("a", *axes[2:]) if name == "state" else P(*axes)))
        for name, array in arrays.items()
    }
    with jax.set_mesh(mesh):
        found = with_gradients(placed, segments)
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-4), found, expected)
"""


@long
def test_a_mesh_gives_the_results_of_one_device(monkeypatch):
    for name, value in cpu_devices(4).items():
        monkeypatch.setenv(name, value)
    done = subprocess.run(
        [sys.executable, "-c", ON_A_MESH], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("k", (2, 8, HEADS, D_K), "takes q"),
        ("q", (2, 9, 3, D_K), "key_heads divides heads"),
        ("decay", (2, 9), "`decay` of shape .* or a last axis of d_k"),
        ("decay", (2, 9, HEADS, D_V), "`decay` of shape"),
        ("beta", (2, HEADS, 9), "`beta` of shape"),
        ("state", (2, HEADS, D_V, D_K), "`state` of shape"),
        ("segments", (2, 8), "`segments` of shape"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(name, shape, message):
    arrays = case(0, 9)[0] | {name: np.ones(shape, int)}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: aj.linear_attention(**arrays))
