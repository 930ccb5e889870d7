"""Our TPU kernel: run in Pallas's interpreters, and lowered for chips that are not here."""

import functools
import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from attn_jax import ops
from attn_jax.errors import UserError
from attn_jax.ops.backends import pallas
from attn_jax.ops.backends.pallas import tpu
from attn_jax.ops.backends.pallas.shapes import Kind
from attn_jax.ops.backends.pallas.tpu import planning
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.layout import MESH_AXES
from attn_jax.planning.slices import GENERATIONS
from tests.helpers import cpu_devices
from tests.ops import gallery

pytestmark = pytest.mark.skipif(jax.default_backend() == "gpu", reason="a GPU has its own kernel")


@pytest.fixture
def small_blocks(monkeypatch):
    """Short rows then have several blocks, and few heads several steps."""
    monkeypatch.setattr(planning, "BLOCKS", (128,))
    monkeypatch.setattr(planning, "_SCORES_A_STEP", 2 * 128 * 128)


def normal(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def with_gradients(function):
    """Its results, and the gradients of a sum in which each of their elements counts differently."""

    def loss(*arguments):
        results = jax.tree.leaves(function(*arguments))
        finite = (jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32).ravel() for x in results)
        return sum(x @ jnp.cos(jnp.arange(x.size)) for x in finite), results

    return jax.jit(lambda *arguments: jax.grad(lambda a: loss(*a), has_aux=True)(arguments))


def assert_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        largest = np.max(abs(theirs), where=np.isfinite(theirs), initial=1)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * largest, equal_nan=False)


def assert_as_reference(function, *arguments, tolerance=2e-5):
    """`function` takes the back end's name first."""
    found, expected = (
        with_gradients(functools.partial(function, backend))(*arguments)
        for backend in ("pallas", "reference")
    )
    assert_close(found, expected, tolerance)


@pytest.fixture
def strict_interpreter(capfd):
    """Two cores take the grid in a random order, and memory that was never set reads as NaN."""
    options = {"uninitialized_memory": "nan", "num_cores_or_threads": 2, "random_seed": 1}
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True, **options)):
        yield
    pltpu.reset_tpu_interpret_mode_state()
    assert "RACE DETECTED" not in capfd.readouterr().out


def chip(generation, shape=(1, 1, 1)):
    device = GENERATIONS[generation].device
    mesh = AbstractMesh(shape, MESH_AXES, (AxisType.Auto,) * 3, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def lowered(function, *arguments):
    return with_gradients(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def tensor_sizes(text):
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    return [math.prod(map(int, shape.split("x")[:-1])) for shape in shapes]


def plan(mask, length, *, rows=1, heads=1, size=64, dtype=jnp.bfloat16, **more):
    x = jax.ShapeDtypeStruct((rows, length, heads, size), dtype)
    return pallas.plan(Problem(x, x, x, mask, **more))


def check_variant(name):
    learned, given = gallery.arrays(1 + ("packed" in name or "prefix" in name), 2, 200)
    arguments = (*normal(*[(len(given["prefix"]), 200, 2, 8)] * 3), learned)
    found = with_gradients(lambda *a: gallery.with_attention(name, *a, given, backend="pallas"))
    expected = with_gradients(lambda *a: gallery.by_brute_force(name, *a, given))
    assert_close(found(*arguments), expected(*arguments))


@pytest.mark.parametrize("name", ["sinks", "relative table"])
def test_gallery_matches_its_formulas(name, small_blocks):
    check_variant(name)


@pytest.mark.parametrize("name", gallery.GALLERY)
@pytest.mark.long
def test_all_the_gallery_matches_with_no_race_or_unset_memory(
    name, small_blocks, strict_interpreter
):
    check_variant(name)


def random_variant(seed):
    """A function of the back end's name and some arrays, and those arrays."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def maybe(chance=0.5):
        return random.random() < chance

    batch, (heads, key_heads) = pick((), (2,), (2, 2)), pick((1, 1), (2, 2), (2, 1), (4, 2), (3, 1))
    queries, keys = pick(1, 37, 128, 200), pick(5, 128, 150, 300)
    full = (*batch, heads, queries, keys)
    positions = [random.integers(0, 40, (*batch, n)) for n in (queries, keys)] if maybe() else None
    ids = [np.sort(random.integers(0, 3, (*batch, n))) for n in (queries, keys)]
    masks = [
        ops.causal_mask(),
        ops.window_mask(int(random.integers(60))),
        ops.padding_mask(random.random((*batch, keys)) < 0.8),
        ops.segment_mask(*ids),
        ops.mask_from(lambda at: (at.query + at.key + at.head + at.batch) % 3 > 0),
        ops.Mask() & (random.random((queries, keys)) < 0.7),
    ]
    mask = pick(*masks) & pick(*masks) if maybe() else pick(*masks) | ~pick(*masks)
    mask &= ops.Mask(offset=pick(None, 70, -9) if positions is None else None)
    terms = [
        lambda s, at, a: s * a["scalar"],
        lambda s, at, a: s * jax.nn.softplus(a["by head"][at.batch, at.head]),
        lambda s, at, a: s + jnp.tanh(a["line"][at.query % 50] * a["line"][at.key % 50]),
        lambda s, at, a: s + a["table"][at.head, jnp.clip(at.key - at.query, -4, 4)],
        lambda s, at, a: s * jnp.take(a["line"], (at.query + 2 * at.key) % 7),
        lambda s, at, a: s + a["table"][at.query % 4, at.key % 9],
        lambda s, at, a: jnp.where(at.key % 5 == at.query % 5, -jnp.inf, jax.nn.leaky_relu(s)),
    ]
    chosen = [term for term in terms if maybe(0.3)]
    shapes = {
        "q": (*batch, queries, heads, 8),
        "k": (*batch, keys, key_heads, 8),
        "v": (*batch, keys, key_heads, pick(4, 72)),
        **{"scalar": (), "by head": (4, 4), "line": (50,), "table": (4, 9)},
        **({"bias": tuple(n if maybe(0.65) else 1 for n in full)} if maybe(0.7) else {}),
    }
    options = {"dropout_rate": pick(0, 0.3), "key": jax.random.key(seed), "return_lse": maybe()}

    def function(backend, a):
        def score(s, at):
            return functools.reduce(lambda s, term: term(s, at, a), chosen, s)

        more = {"bias": a.get("bias"), "score": score, "positions": positions, **options}
        return ops.attention(a["q"], a["k"], a["v"], mask, backend=backend, **more)

    return function, dict(zip(shapes, normal(*shapes.values(), seed=seed), strict=True))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long
def test_random_variants_match_the_reference_and_lower(seed, small_blocks):
    function, arrays = random_variant(seed)
    assert_as_reference(function, arrays)
    with chip("v5e"):
        assert "tpu_custom_call" in lowered(functools.partial(function, "pallas"), arrays)


def everything(backend, q, k, v, bias, table):
    """Grouped cross-attention in packed rows, some of them empty."""
    rows, queries, keys = len(q), q.shape[1], k.shape[1]
    ids = [(np.arange(n) + 30 * np.arange(rows)[:, None]) // 70 % 3 for n in (queries, keys)]
    positions = [(np.arange(n) + 30 * np.arange(rows)[:, None]) % 70 for n in (queries, keys)]
    near = ops.Mask(predicates=(lambda at: at.key <= at.query + at.batch + at.head,))

    def score(s, at):
        return s + table[at.head, jnp.clip(at.query - at.key, -2, 2) + 2] * table[0, at.key % 5]

    options = {"dropout_rate": 0.25, "key": jax.random.key(3), "return_lse": True}
    mask = ops.segment_mask(*map(np.asarray, ids)) & near
    return ops.attention(
        q, k, v, mask, bias=bias, score=score, positions=positions, backend=backend, **options
    )


def arrays_for_everything(rows, heads, key_heads, queries, keys):
    sides = (rows, queries, heads, 8), (rows, keys, key_heads, 8), (rows, keys, key_heads, 12)
    return normal(*sides, (heads, queries, keys), (heads, 5))


def test_everything_at_once_matches_the_reference(small_blocks):
    assert_as_reference(everything, *arrays_for_everything(2, 2, 1, 100, 140))


@pytest.mark.long
def test_everything_at_once_has_no_race_or_unset_memory(small_blocks, strict_interpreter):
    assert_as_reference(everything, *arrays_for_everything(2, 2, 1, 100, 140))


@pytest.mark.long
def test_a_shared_bias_is_summed_over_rows_and_heads_and_is_0_in_skipped_blocks(
    small_blocks, strict_interpreter
):
    def function(backend, q, k, v, bias):
        return ops.attention(q, k, v, ops.causal_mask(), bias=bias, backend=backend)

    assert_as_reference(function, *normal((2, 130, 4, 8), *[(2, 260, 1, 8)] * 2, (130, 260)))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(100, jnp.bfloat16), pytest.param(380, jnp.float16, marks=pytest.mark.long)],
)
def test_short_rows_with_relative_biases_in_half_precision(length, dtype):
    def function(backend, q, k, v, table):
        places = jnp.arange(length)
        bias = ops.relative_bias(places, places, table).astype(dtype)

        def score(s, at):
            return s + table[jnp.minimum(abs(at.query - at.key), 31), at.head]

        return ops.attention(q, k, v, bias=bias, score=score, backend=backend)

    *inputs, table = normal(*[(2, length, 2, 8)] * 3, (32, 2))
    assert_as_reference(function, *(x.astype(dtype) for x in inputs), table, tolerance=0.03)


@pytest.mark.long
def test_gradients_of_queries_take_a_pass_of_their_own_when_memory_is_short(
    small_blocks, strict_interpreter, monkeypatch
):
    fitting = planning.fitting_tilings
    monkeypatch.setattr(
        planning, "fitting_tilings", lambda *a: [t for t in fitting(*a) if not t.holds_all_queries]
    )
    assert_as_reference(everything, *arrays_for_everything(1, 2, 2, 140, 140))


def test_under_vmap_and_checkpoint_with_traced_offsets_and_closures():
    def function(backend, q, k, slopes):
        @jax.checkpoint
        def one(q, slopes, offset):
            def score(s, at):
                return s - slopes[at.head] * (at.query - at.key) / 9

            mask = ops.causal_mask(offset=offset)
            return ops.attention(q, k, k, mask, score=score, backend=backend)

        return jax.vmap(one)(q, slopes, jnp.array([-2, 7]))

    assert_as_reference(function, *normal((2, 9, 2, 8), (20, 2, 8), (2, 2)))


@pytest.mark.long
def test_a_huge_bias_on_a_whole_row_and_nan_under_the_mask_leave_gradients_right():
    q, k, v = normal(*[(9, 1, 8)] * 3)
    bias = np.where(np.arange(9)[:, None] == 4, -1e9, np.where(np.tri(9), 0, np.nan))

    def function(backend, q, k, v):
        return ops.attention(q, k, v, ops.causal_mask(), bias=bias, backend=backend)

    assert_as_reference(function, q, k, v)


@pytest.mark.long
def test_on_a_mesh_indices_and_dropout_are_those_of_the_whole_batch():
    script = """
import jax
from tests.ops import test_pallas as t
with jax.set_mesh(jax.make_mesh((2, 1, 2), t.MESH_AXES, (t.AxisType.Auto,) * 3)):
    t.assert_as_reference(t.everything, *t.arrays_for_everything(4, 4, 1, 90, 140))
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment = os.environ | cpu_devices(4)
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)


@pytest.mark.parametrize("name", gallery.GALLERY)
def test_gallery_lowers_to_kernels_with_no_array_of_queries_by_keys(name):
    length = 8192
    learned, given = gallery.arrays(2, 2, length)
    x = jax.ShapeDtypeStruct((2, length, 2, 64), jnp.bfloat16)
    with chip("v5e"):
        variant = functools.partial(gallery.with_attention, name, given=given, backend="pallas")
        text = lowered(variant, x, x, x, learned)
    assert text.count("@tpu_custom_call") == 2
    assert max(tensor_sizes(text)) <= math.prod(x.shape) < length * length


def bytes_in_registers(block):
    *leading, height, width = block.shape
    return math.prod(leading) * math.ceil(height / 8) * math.ceil(width / 128) * 4096


def pallas_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params["jaxpr"]
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from pallas_calls(inner)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_it_lowers_on_a_mesh_of_each_generation_within_its_count_of_memory(generation, monkeypatch):
    plans, plan_for = [], tpu.plan_for
    monkeypatch.setattr(tpu, "plan_for", lambda *a: plans.append(plan_for(*a)) or plans[-1])
    arrays = arrays_for_everything(32, 4, 2, 256, 500)
    with chip(generation, (2, 1, 2)):
        trace = with_gradients(functools.partial(everything, "pallas")).trace(*arrays)
        text = trace.lower(lowering_platforms=("tpu",)).as_text()
        capacity = pltpu.get_tpu_info().vmem_capacity_bytes
    assert "@tpu_custom_call" in text
    assert max(tensor_sizes(text)) < 32 * 4 * 256 * 500  # nor is the bias's gradient that large
    (chosen,) = plans
    assert (chosen.sizes.rows, chosen.sizes.heads) == (16, 2)
    counted = planning.memory_needed(chosen.recipe, chosen.sizes, chosen.tiling)
    for kernel in pallas_calls(trace.jaxpr.jaxpr):
        blocks = sum(map(bytes_in_registers, (ref.aval for ref in kernel.invars[2:])))
        assert 2 * blocks < counted <= chosen.memory_limit < capacity


def test_products_of_float32_are_not_rounded():
    x = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.float32)
    with chip("v5e"):
        trace = with_gradients(functools.partial(ops.attention, backend="pallas")).trace(x, x, x)
    kernels = "".join(map(str, pallas_calls(trace.jaxpr.jaxpr)))
    assert kernels.count("dot_general") == kernels.count("precision=(Precision.HIGHEST") == 7


@pytest.mark.long
def test_every_operation_that_it_accepts_lowers():
    def score(s, at):
        i, j, lax = at.query, at.key, jax.lax
        unary = (jnp.exp, jnp.exp2, jnp.log, jnp.log1p, jnp.tanh, lax.logistic, jnp.sin)
        unary += (jnp.cos, jnp.sqrt, lax.rsqrt, jnp.square, jnp.floor, jnp.ceil, jnp.round, abs)
        unary += (jnp.sign, jnp.isfinite, lambda x: x**3 + x**0.3 + x % 2 + lax.clamp(0.0, x, 1.0))
        unary += (lambda x: lax.stop_gradient(-x).astype(jnp.bfloat16) * 2,)
        bits = (i << j) ^ (i >> j) | lax.shift_right_logical(*jnp.broadcast_arrays(i, j)) & ~(i + j)
        whole = jnp.minimum(i, j) // jnp.maximum(i, j) + (i - j) % 3 + bits
        return sum(f(s) for f in unary) + whole + ((i >= j) & (i <= j + 1) | (i > j) ^ (i == j))

    x = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.float32)
    with chip("v4"):
        assert lowered(functools.partial(ops.attention, score=score, backend="pallas"), x, x, x)


SINKS = ops.causal_mask() & (ops.window_mask(256) | ops.mask_from(lambda at: at.key < 4))


@pytest.mark.parametrize(("mask", "most"), [(ops.causal_mask(), 0.6), (SINKS, 0.2)])
def test_it_skips_blocks_at_8192(mask, most):
    with chip("v5e"):
        assert plan(mask, 8192).occupied.mean() <= most


@pytest.mark.parametrize(
    "mask",
    [
        ops.window_mask(127, offset=129),
        ops.window_mask(1) | ~ops.causal_mask(offset=-256),
        ops.mask_from(lambda at: jax.lax.div(at.query - at.key, 200) == -1),
        ops.mask_from(lambda at: jnp.where(at.query < 300, at.key, -at.key) * 2 > at.query),
        ops.mask_from(lambda at: (at.query + at.key) * 2**22 < 0) & ops.causal_mask(),  # overflows
    ],
)
def test_no_block_with_a_pair_is_skipped(mask, small_blocks):
    needed = np.asarray(jax.jit(lambda: mask.dense(640))()).reshape(5, 128, 5, 128).any((1, 3))
    occupied = plan(mask, 640).occupied
    assert (occupied >= needed).all()
    assert not occupied.all()


def test_blocks_follow_from_the_lengths_and_the_chip():
    with chip("v5e"):
        short, roomy = (plan(ops.Mask(), n, rows=32, heads=8).tiling for n in (128, 32768))
    with chip("v4"):
        tight = plan(ops.Mask(), 32768, rows=32, heads=8).tiling
    assert short.block_rows * short.block_heads >= 16
    assert roomy.tile == tight.tile == (512, 512)
    assert roomy.holds_all_queries
    assert not tight.holds_all_queries


def test_a_table_by_distance_is_not_searched_entry_by_entry():
    table = jnp.zeros(5000)
    chosen = plan(ops.Mask(), 128, score=lambda s, at: s + table[abs(at.query - at.key)])
    assert Kind.DISTANCES in [operand.kind for operand in chosen.recipe.operands]


@pytest.mark.parametrize(
    ("score", "words"),
    [
        (lambda s, at: s - s.mean(), "not elementwise"),
        (lambda s, at: s * jnp.ones((2, 1, 1)), "not elementwise"),
        (lambda s, at: s - s.max(-1, keepdims=True), "fails on a single score"),
        (lambda s, at: s + jax.random.normal(jax.random.key(0), s.shape), "random numbers"),
        (lambda s, at: jnp.arctan(s), "no `atan`"),
        (lambda s, at: s.astype(jnp.float16), "no float16"),
        (lambda s, at: jnp.ones(4)[s.astype(int)], "by a score"),
        (lambda s, at: s + jnp.ones((40, 40))[at.query, at.key], "not 1600"),
        (
            lambda s, at: s + (jnp.ones((40, 3))[at.query] * jnp.eye(40, 3)[at.key]).sum(-1),
            "arrays",
        ),
    ],
)
def test_it_says_what_it_cannot_take(score, words):
    x = np.ones((40, 2, 8), np.float32)
    with pytest.raises(UserError, match=words):
        jax.eval_shape(lambda: ops.attention(x, x, x, score=score, backend="pallas"))


def test_it_refuses_what_no_block_fits_and_a_mesh_that_it_does_not_know():
    wide, plain = (jax.ShapeDtypeStruct((1, 128, 1, n), jnp.float32) for n in (8192, 64))
    with chip("v4"):
        assert "fast memory" in pallas.obstacle(Problem(wide, wide, wide, ops.Mask()))
    with jax.sharding.use_abstract_mesh(AbstractMesh((2,), ("mine",))):
        assert "shard_map" in pallas.obstacle(Problem(plain, plain, plain, ops.Mask()))


def test_inside_a_shard_map_it_needs_the_check_of_varying_axes_off():
    x = jax.ShapeDtypeStruct((2, 128, 1, 64), jnp.float32)

    def function(check_vma, x):
        def attend(x):
            return ops.attention(x, x, x, backend="pallas")

        spec = PartitionSpec("data")
        return jax.shard_map(attend, in_specs=spec, out_specs=spec, check_vma=check_vma)(x)

    with chip("v5e", (2, 1, 1)):
        assert "@tpu_custom_call" in lowered(functools.partial(function, False), x)
        with pytest.raises(UserError, match="check_vma=False"):
            jax.eval_shape(functools.partial(function, True), x)


@pytest.mark.long
def test_a_table_may_be_indexed_by_a_table_and_custom_derivatives_hold():
    buckets, positions = jnp.arange(41) ** 2 % 32, np.arange(60) % 25
    shifted = jax.custom_vjp(lambda x: x + 1)
    shifted.defvjp(lambda x: (x + 1, None), lambda _, gradient: (2 * gradient,))

    def function(backend, q, k, table):
        def score(s, at):
            return shifted(s) + table[buckets[jnp.clip(at.key - at.query, -20, 20) + 20], at.head]

        return ops.attention(q, k, k, score=score, positions=(positions,) * 2, backend=backend)

    assert_as_reference(function, *normal(*[(60, 2, 8)] * 2, (32, 2)))
