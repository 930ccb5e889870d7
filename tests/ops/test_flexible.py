"""Score functions, predicates, positions and grouped heads, on the reference and blockwise back ends."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import attn_jax as aj
from attn_jax.ops import backends
from attn_jax.ops.backends.problem import Problem
from attn_jax.ops.backends.tiling import tiles_for
from tests.ops import gallery

BACKENDS = ("reference", "blockwise")
LENGTH = 150  # two tiles a side, of which the second is moved back
SINKS = aj.causal_mask() & (aj.window_mask(128) | aj.mask_from(lambda at: at.key < 4))


def long_but(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.long) for name in names]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [np.float32(random.normal(size=shape)) for shape in shapes]


def with_gradients(function):
    def run(*inputs):
        out, back = jax.vjp(function, *inputs)
        return out, back(jax.tree.map(lambda x: jnp.cos(jnp.maximum(x, -9)), out))

    return run


def assert_same(found, expected, atol=1e-4):
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(a, b, atol=atol, rtol=1e-3, equal_nan=False)


@pytest.mark.parametrize("name", long_but(gallery.GALLERY, "packed alibi", "prefix LM"))
def test_a_variant_matches_its_formula(name):
    q, k, v = normal((2, LENGTH, 4, 8), (2, LENGTH, 2, 8), (2, LENGTH, 2, 8))
    learned, given = gallery.arrays(2, 4, LENGTH)

    def by_formula(name, q, k, v, *arrays):
        return gallery.by_brute_force(name, q, k.repeat(2, 2), v.repeat(2, 2), *arrays)

    def run(attend, given):
        return with_gradients(lambda *inputs: attend(name, *inputs, given))(q, k, v, learned)

    expected = jax.jit(functools.partial(run, by_formula))(given)
    for backend in BACKENDS:
        attend = functools.partial(gallery.with_attention, backend=backend)
        assert_same(jax.jit(functools.partial(run, attend))(given), expected, atol=5e-4)


@pytest.mark.long
def test_values_and_lse_match_flex_attention():
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import flex_attention

    def theirs(s, b, h, i, j):
        seen = (j <= i) & ~((i - j > 20) & (j >= 3 + b))
        return torch.where(seen, 3 * torch.tanh(s) - (h + 1) * (i - j) / 50, -torch.inf)

    def ours(s, at):
        return 3 * jnp.tanh(s) - (at.head + 1) * (at.query - at.key) / 50

    late = aj.mask_from(lambda at: at.key >= 3 + at.batch)
    mask = aj.causal_mask() & (aj.window_mask(20) | ~late)
    inputs = normal((2, LENGTH, 4, 16), (2, LENGTH, 2, 16), (2, LENGTH, 2, 16))
    tensors = (torch.tensor(x).transpose(1, 2) for x in inputs)
    out, lse = flex_attention(*tensors, theirs, enable_gqa=True, return_lse=True)
    for backend in BACKENDS:
        found = aj.attention(*inputs, mask, score=ours, backend=backend, return_lse=True)
        assert_same(found, (out.transpose(1, 2).numpy(), lse.numpy()))


def test_halves_of_the_keys_merge_by_their_lse():
    def whole(q, k):
        return aj.attention(q, k, k, aj.causal_mask())

    def merged(q, k):
        (a, of_a), (b, of_b) = (
            aj.attention(q, half, half, aj.causal_mask(offset=-first), return_lse=True)
            for first, half in ((0, k[:3]), (3, k[3:]))
        )
        share = jax.nn.sigmoid(of_a - of_b).T[..., None]  # of_b is -inf for the first queries
        return share * a + (1 - share) * b

    inputs = normal((6, 2, 4), (6, 2, 4))
    assert_same(*(jax.jit(with_gradients(f))(*inputs) for f in (merged, whole)))


def everything(backend, q, k, table, bias, offset=3):
    mask = aj.window_mask(40, offset=offset) & ~aj.mask_from(lambda at: at.query % 50 == 7)
    mask &= aj.padding_mask(bias[0, 0] < 1.5 + table[0, 0])  # known only at run time
    options = {"dropout_rate": 0.3, "key": jax.random.key(1), "return_lse": True}

    def score(s, at):
        return jnp.tanh(s) * table[at.head, (at.query - at.key) % 3]

    out, lse = aj.attention(q, k, k, mask, bias=bias, score=score, backend=backend, **options)
    return out, jnp.exp(lse / 9)


def total(function):
    return lambda *x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*x)))


def gradient(function):
    return jax.grad(total(function), (0, 1, 2, 3))


def tangent(function):
    return lambda *x: jax.jvp(function, x, tuple(map(jnp.cos, x)))


def over(number, function):
    def run(*x):
        return jax.vmap(lambda c: function(*x[:number], c * x[number], *x[number + 1 :]))(
            jnp.array([1.0, 0.5])
        )

    return run


def over_offsets(function):
    return lambda *x: jax.vmap(lambda offset: function(*x, offset))(jnp.array([-60, 90]))


def in_shard_map(function):
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = (PartitionSpec(), PartitionSpec(), PartitionSpec("x"), PartitionSpec())
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=PartitionSpec("x"))


TRANSFORMS = {
    "grad of vmap": lambda f: gradient(over(2, f)),
    "jvp": tangent,
    "vmap of grad": lambda f: over(0, gradient(f)),
    "vmap of jvp": lambda f: over(3, tangent(f)),
    "jacrev": lambda f: jax.jacrev(lambda *x: f(*x)[0].sum((0, 2)), (0, 2)),
    "traced offsets": lambda f: gradient(over_offsets(f)),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "scan": lambda f: gradient(lambda q, *x: jax.lax.map(lambda q: f(q, *x), q[None])),
    "shard_map": lambda f: gradient(in_shard_map(f)),
    "jvp of grad": lambda f: tangent(gradient(f)),
    "grad of grad": lambda f: gradient(lambda *x: [y / 99 for y in gradient(f)(*x)]),
    "grad of jvp": lambda f: gradient(tangent(f)),
}


@pytest.mark.parametrize("name", long_but(TRANSFORMS, "grad of vmap", "jvp"))
def test_blockwise_gives_the_reference_s_dropout_and_derivatives(name):
    inputs = normal((LENGTH, 2, 4), (260, 1, 4), (2, 3), (2, 1, 260))
    ours, expected = (
        jax.jit(TRANSFORMS[name](functools.partial(everything, backend)))(*inputs)
        for backend in ("blockwise", "reference")
    )
    assert_same(ours, expected, atol=1e-3)


@pytest.mark.long
def test_blockwise_takes_tangents_that_are_mapped_alone():
    inputs = normal((LENGTH, 2, 4), (260, 1, 4), (2, 3), (2, 1, 260))
    ours, expected = (
        jax.jacfwd(functools.partial(everything, b), 2) for b in ("blockwise", "reference")
    )
    assert_same(jax.jit(ours)(*inputs), jax.jit(expected)(*inputs))


def random_mask(random, queries, keys, depth=0):
    n = int(random.integers(1, 200))
    leaves = [
        aj.causal_mask,
        lambda: aj.window_mask(n),
        lambda: aj.mask_from(lambda at: at.key < n + 99 * at.head),
        lambda: aj.mask_from(lambda at: (at.query + 70 * at.batch) // n == at.key // n),
        lambda: aj.padding_mask(np.arange(keys) < np.array([[n], [2 * n]])),
        lambda: aj.segment_mask(np.arange(queries) // n, np.arange(keys) // n),
        lambda: aj.Mask() & (random.random((2, 1, queries, 1)) < 0.8),
        lambda: aj.Mask() & (random.random((1, 2, 1, keys)) < 0.8),
    ]
    if depth == 2 or random.random() < 0.2:
        return leaves[random.integers(len(leaves))]()
    a, b = (random_mask(random, queries, keys, depth + 1) for _ in range(2))
    return [a & b, a | b, a & ~b][random.integers(3)]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.long
def test_blockwise_matches_the_reference_on_random_masks(seed):
    random = np.random.default_rng(seed)
    queries, keys = map(int, random.choice([1, 90, 256, 300, 515, 700], 2))
    mask, options = random_mask(random, queries, keys), {"return_lse": True}
    if seed % 3 == 0:
        options["positions"] = np.arange(queries) % 333, np.arange(keys)[::-1]
    else:
        mask &= aj.Mask(offset=int(random.integers(-200, 200)))

    def run(backend, q, k, v, bias):
        return aj.attention(q, k, v, mask, bias=bias, backend=backend, **options)

    inputs = normal((2, queries, 2, 4), (2, keys, 2, 4), (2, keys, 2, 3), (queries, keys))
    assert_same(*(jax.jit(with_gradients(functools.partial(run, b)))(*inputs) for b in BACKENDS))


def test_auto_drops_what_the_reference_drops():
    def run(backend, x):
        options = {"dropout_rate": 0.5, "key": jax.random.key(0), "backend": backend}
        return aj.attention(x, x, x, aj.window_mask(5), **options)

    (x,) = normal((2, 300, 1, 4))
    auto = jax.jit(functools.partial(run, "auto")).trace(x)
    assert backends.used_in(auto.jaxpr) == {"blockwise"}
    assert_same(auto.lower().compile()(x), jax.jit(functools.partial(run, "reference"))(x))


def tiled_area(mask, length):
    x = jax.ShapeDtypeStruct((length, 8, 64), np.float32)
    tiling = tiles_for(Problem(x, x, x, mask))
    return tiling.corners.shape[1] * tiling.rows * tiling.columns


@pytest.mark.parametrize(
    ("mask", "keys_a_query"),
    [
        (aj.window_mask(128), 384),
        (SINKS, 384),
        (~aj.mask_from(lambda at: at.query // 256 != at.key // 256), 256),
        (aj.causal_mask(), 0.6 * 4096),
    ],
)
def test_tiles_that_the_mask_empties_are_left_out_while_tracing(mask, keys_a_query):
    def check():
        assert tiled_area(mask, 4096) <= keys_a_query * 4096

    jax.eval_shape(check)


def test_tiles_that_the_data_empty_are_skipped_while_running():
    tiles = []

    def score(s, at):
        jax.debug.callback(lambda: tiles.append(1))
        return s

    def run(x, ids):
        return aj.attention(x, x, x, aj.segment_mask(ids), score=score, backend="blockwise")

    jax.block_until_ready(jax.jit(run)(*normal((512, 1, 4)), np.arange(512) // 128))
    jax.effects_barrier()
    assert len(tiles) == 3


def test_alibi_needs_hardly_more_memory_than_its_mask():
    def working_bytes(score):
        def run(slopes, *qkv):
            mask = aj.causal_mask() & aj.window_mask(128)
            return aj.attention(*qkv, mask, score=score and functools.partial(score, slopes))

        x = jax.ShapeDtypeStruct((8192, 8, 64), np.float32)
        compiled = jax.jit(with_gradients(run)).lower(np.ones(8, np.float32), x, x, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    alibi = working_bytes(lambda slopes, s, at: s - slopes[at.head] * abs(at.query - at.key))
    assert alibi <= 1.2 * working_bytes(None) < 4 * 8192**2


@pytest.mark.parametrize("backend", ["auto", *backends.BACKENDS])
def test_a_back_end_refuses_a_field_of_a_mask_that_it_does_not_know(backend):
    @dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
    class Strided(aj.Mask):
        stride: int | None = None

    x = np.ones((4, 1, 8), np.float32)
    with pytest.raises(aj.UserError, match="takes no stride"):
        aj.attention(x, x, x, Strided(stride=2), backend=backend)


def test_a_combined_mask_prints_renders_and_plots():
    def first(at):
        return at.key == 0

    mask = aj.causal_mask() & (aj.mask_from(first) | ~aj.window_mask(1))
    assert repr(mask) == "Mask(causal & (first | ~window 1))"
    expected = [[1, 0, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]]
    assert_array_equal(mask.dense(4), expected)
    pytest.importorskip("matplotlib")
    assert_array_equal(aj.viz.plot_mask(mask, 4).axes[0].images[0].get_array(), expected)
