"""Our GPU kernel: run in Pallas's interpreter with its check for races, and compiled for absent cards."""

import contextlib
import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from attn_jax import ops
from attn_jax.errors import UserError
from attn_jax.ops.backends import pallas
from attn_jax.ops.backends.pallas import gpu
from attn_jax.ops.backends.pallas.gpu import walks
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.layout import MESH_AXES
from tests.helpers import ROOT, first_and_long, needs_cuda
from tests.ops import gallery
from tests.ops.test_pallas import normal, with_gradients

IS_TOO_OLD = jax.__version_info__ < gpu.OLDEST_JAX
# The reason has "--long" in it, so that CI's second run, on the oldest Python, does not try again.
newest = pytest.mark.skipif(IS_TOO_OLD, reason="needs the newest JAX, with or without --long")
long = pytest.mark.long
DROPOUT = {"dropout_rate": 0.2, "key": jax.random.key(5)}


@contextlib.contextmanager
def on_a_card(capability=9):
    """The real one, if there is one."""
    if jax.default_backend() == "gpu":
        yield
        return
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    with gpu.interpreted(capability):
        yield
    assert not gpu_callbacks.get_races().races_found


def h100():
    device = AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
    mesh = AbstractMesh((1, 1, 1), MESH_AXES, (AxisType.Auto,) * 3, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def assert_as_reference(function, qkv, *learned, capability=9, dtype=jnp.bfloat16, tolerance=0.015):
    """Against float32 on the same rounded inputs, by the norm of each result and each gradient."""
    qkv = [x.astype(dtype) for x in qkv]
    with on_a_card(capability):
        found = jax.block_until_ready(
            with_gradients(functools.partial(function, "pallas"))(*qkv, *learned)
        )
    expected = with_gradients(functools.partial(function, "reference"))(
        *map(np.float32, qkv), *learned
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        ours, finite = np.asarray(ours, np.float32), np.isfinite(theirs)
        assert (ours[~finite] == theirs[~finite]).all()
        assert np.linalg.norm(ours[finite] - theirs[finite]) <= tolerance * np.linalg.norm(
            theirs[finite]
        )


@newest
@pytest.mark.parametrize("name", first_and_long(gallery.GALLERY, 0))
def test_the_gallery_equals_the_reference_with_dropout_and_no_race(name):
    rows = 1 + ("packed" in name or "prefix" in name)
    learned, given = gallery.arrays(rows, 2, 150)

    def function(backend, *arrays):
        return gallery.with_attention(name, *arrays, given, backend=backend, **DROPOUT)

    assert_as_reference(function, normal(*[(rows, 150, 2, 16)] * 3), learned)


def everything(backend, q, k, v, bias, table, line):
    """Grouped cross-attention in packed rows, some of them empty, with every kind of operand."""
    ids = [(np.arange(x.shape[1]) + 30 * np.arange(len(q))[:, None]) // 64 % 3 for x in (q, k)]

    def score(s, at):
        by_distance = table[at.head, jnp.clip(at.query - at.key, -2, 2) + 2]
        return s * line[at.head] + by_distance + jnp.tanh(line[at.query % 7] * line[at.key % 5])

    mask, options = ops.segment_mask(*map(np.asarray, ids)), {"return_lse": True, **DROPOUT}
    return ops.attention(q, k, v, mask, bias=bias, score=score, backend=backend, **options)


def arrays_for_everything(rows=2, queries=70, keys=130, width=8):
    qkv = normal((rows, queries, 2, width), (rows, keys, 1, width), (rows, keys, 1, width + 4))
    return qkv, *normal((2, queries, keys), (2, 5), (7,), seed=1)


@newest
@pytest.mark.parametrize("capability", first_and_long([9, 8, 10]))
def test_everything_at_once_equals_the_reference_on_each_kind_of_card(capability):
    assert_as_reference(everything, *arrays_for_everything(), capability=capability)


@newest
@long
def test_wide_heads_in_float16_with_a_bias_for_each_row_and_a_huge_one():
    def function(backend, q, k, v, bias):
        huge = np.where(np.arange(65)[:, None] == 4, -1e9, np.where(np.tri(65), 0, np.nan))
        return ops.attention(q, k, v, ops.causal_mask(), bias=bias + huge, backend=backend)

    qkv = normal(*[(2, 65, 2, 128)] * 3)
    assert_as_reference(function, qkv, *normal((2, 1, 65, 65)), dtype=jnp.float16, tolerance=0.003)


@newest
def test_it_visits_half_of_a_causal_rows_blocks_and_only_a_packed_rows_own():
    x = jax.ShapeDtypeStruct((1, 8192, 8, 64), jnp.bfloat16)
    with h100():
        plan = pallas.plan(Problem(x, x, x, ops.causal_mask()))
    assert walks.across(plan, None, keys=True).counts.sum() <= 0.55 * 128**2
    ids = np.arange(8192)[None] // 128 + 1
    assert walks.across(plan, walks.live_blocks(plan, ids, ids), keys=False).counts.sum() == 3 * 64


@newest
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "float32"}, "not float32"),
        ({"width": 192}, "heads of up to 128"),
        ({"score": lambda s, at: jnp.floor(s)}, "no `floor`"),
        ({"score": lambda s, at: s % 2.0}, "no `rem`"),
        ({"score": lambda s, at: s + jnp.ones(9)[(at.query + at.key) % 9]}, "must be indexed by"),
    ],
)
def test_it_says_what_it_cannot_take(options, words):
    x = jax.ShapeDtypeStruct((40, 2, options.pop("width", 8)), options.pop("dtype", "bfloat16"))
    with h100(), pytest.raises(UserError, match=words):
        jax.eval_shape(lambda x: ops.attention(x, x, x, backend="pallas", **options), x)


def test_on_an_older_jax_it_says_so(monkeypatch):
    monkeypatch.setattr(gpu, "OLDEST_JAX", (99, 0, 0))
    x = jax.ShapeDtypeStruct((40, 2, 8), "bfloat16")
    with h100():
        assert "needs JAX 99.0.0, which takes Python 3.12" in pallas.obstacle(
            Problem(x, x, x, ops.Mask())
        )


def compile_for(card, case, width):
    """In a process of its own, since Mosaic reads where to dump its reports only once."""
    from attn_jax.config import MeshConfig, ModelConfig
    from attn_jax.parallel.compiling import compiler_options
    from attn_jax.planning.cards import Cards

    cards, shape = Cards.named(card), (4, 1024, 2, width)
    mesh, (learned, given) = cards.mesh(MeshConfig(), ModelConfig()), gallery.arrays(4, 2, 1024)
    if case == "everything":
        qkv, *rest = arrays_for_everything(4, 200, 300, width - 4)
        function = functools.partial(everything, "pallas")
    else:
        qkv, rest = normal(*[shape] * 3), [learned]
        function = functools.partial(
            gallery.with_attention, case, given=given, backend="pallas", **DROPOUT
        )
    arrays = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())),
        (*(x.astype(jnp.bfloat16) for x in qkv), *rest),
    )
    with cards.as_if_attached(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        with_gradients(function).trace(*arrays).lower().compile(compiler_options(mesh))


def spills(card, case, width, folder):
    """Bytes, of each kernel's machine code."""
    script = f"from tests.ops.test_gpu_kernel import compile_for; compile_for{card, case, width}"
    settings = {
        "MOSAIC_GPU_DUMP_TO": str(folder),
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "XLA_FLAGS": "",
    }
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, cwd=ROOT, check=True)
    reports = [file.read_text() for file in sorted(folder.glob("*.ptxas"))]
    print([re.findall(r"Used \d+ registers|\d+ bytes spill stores", each) for each in reports])
    return [max(map(int, re.findall(r"(\d+) bytes spill stores", each))) for each in reports]


@newest
@needs_cuda
@long
@pytest.mark.parametrize("name", gallery.GALLERY)
def test_the_gallery_compiles_for_an_h100_and_spills_no_register(name, tmp_path):
    found = spills("h100", name, 64, tmp_path)
    assert len(found) >= 3
    assert not any(found)


@newest
@needs_cuda
@long
@pytest.mark.parametrize(
    ("card", "width"), [("h100", 128), ("a100", 64), ("l4", 128), ("b200", 64)]
)
def test_everything_at_once_compiles(card, width, tmp_path):
    assert len(spills(card, "everything", width, tmp_path)) == 5


@newest
@long
def test_a_negative_power_has_the_values_and_gradients_of_the_reference():
    def function(backend, q, k, v):
        return ops.attention(q, k, v, score=lambda s, at: s + (abs(s) + 1) ** -2, backend=backend)

    assert_as_reference(function, normal(*[(1, 64, 1, 16)] * 3))
