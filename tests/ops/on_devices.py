"""Attention on inputs sharded by length, over four virtual devices. `test_sharded.py` runs this."""

import contextlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import attn_jax as aj

LENGTH, HEADS = 600, 6
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
RUNNER = {"data": 1, "fsdp": 1, "tensor": 2, "sequence": 2}
BY_RUNNER = P(("data", "fsdp"), "sequence", "tensor")
# The mesh's axes, their types, the inputs' layout, how it is called, the back end and the variant.
QUICK = [
    ({"ring": 4}, AUTO, P(None, "ring"), "jit", "blockwise", "sinks"),
    ({"rows": 2, "time": 2}, EXPLICIT, P("rows", "time"), "eager", "blockwise", "packed"),
    (RUNNER, AUTO, BY_RUNNER, "set_mesh", "auto", "sinks"),
]
LAYOUTS = [
    *(({"ring": 4}, kind, P(None, "ring")) for kind in (AUTO, EXPLICIT)),
    *(({"a": 2, "b": 2}, kind, P("b", "a")) for kind in (AUTO, EXPLICIT)),
    ({"a": 2, "b": 2}, (EXPLICIT, AUTO), P(None, ("a", "b"))),
    (RUNNER, AUTO, BY_RUNNER),
]
WAYS = [
    ("jit", "blockwise", "packed"),
    ("jit", "auto", "sinks"),
    ("eager", "auto", "arrays"),
    ("eager", "blockwise", "sinks"),
    ("set_mesh", "blockwise", "arrays"),
    ("set_mesh", "blockwise", "moving"),
    ("set_mesh", "blockwise", "documents"),
    ("set_mesh", "reference", "packed"),
]


def attend(variant, backend, q, k, v, slopes, ids, places):
    options = {}
    if variant == "sinks":
        sinks = aj.mask_from(lambda at: at.key < 2 + at.batch + at.head)
        mask = aj.causal_mask() & (aj.window_mask(30) | sinks)
    elif variant == "packed":
        mask, options = aj.causal_mask() & aj.segment_mask(ids), {"positions": (places, places)}
    elif variant == "moving":
        mask = aj.window_mask(40, offset=slopes.argmax()) & aj.padding_mask(ids > 0)
    elif variant == "documents":
        mask = aj.mask_from(lambda at: ids[at.batch, at.query] == ids[at.batch, at.key])
    else:
        random = np.random.default_rng(2).random((2, LENGTH, LENGTH), np.float32)
        mask, options = random[0] < 0.5, {"bias": random[1]}

    def score(scores, at):
        return scores - jax.nn.softplus(slopes[at.head]) * abs(at.query - at.key) / 100

    options |= {"dropout_rate": 0.2, "key": jax.random.key(3), "return_lse": True}
    return aj.attention(q, k, v, mask, score=score, backend=backend, **options)


def both_ways(variant, backend):
    def run(q, k, v, slopes, *data):
        def loss(*inputs):
            out, lse = attend(variant, backend, *inputs, *data)
            return jnp.sin(out).sum() + jnp.exp(lse / 9).sum(), (out, lse)

        gradients, (out, lse) = jax.grad(loss, (0, 1, 2, 3), has_aux=True)(q, k, v, slopes)
        return out, *gradients, lse

    return run


def check(axes, kind, spec, way, backend, variant):
    types = kind if isinstance(kind, tuple) else (kind,) * len(axes)
    mesh = jax.make_mesh(tuple(axes.values()), tuple(axes), axis_types=types)
    random = np.random.default_rng(0)
    key_heads = 1 if variant == "packed" else 2  # 1 is fewer than the devices for heads
    shapes = [(2, LENGTH, HEADS, 8), (2, LENGTH, key_heads, 8), (2, LENGTH, key_heads, 4)]
    lengths = (200, 350, 50)
    inputs = [
        *(np.float32(random.normal(size=shape)) for shape in shapes),
        np.float32([1, 2, 4, 3, 0, 1]),
        np.stack([np.repeat([1, 2, 0], lengths), np.ones(LENGTH, int)]),
        np.stack([np.concatenate([np.arange(n) for n in lengths]), np.arange(LENGTH)]),
    ]
    expected = jax.jit(both_ways(variant, "reference"))(*inputs)
    specs = [spec] + [P(*spec[: 1 + key_heads])] * 2 + [P()] + [P(*spec[:2])] * 2
    if variant == "documents" and EXPLICIT in types:
        specs[4] = P()  # JAX refuses to index an array along an Explicit axis
    inputs = jax.device_put(inputs, [NamedSharding(mesh, each) for each in specs])
    run = both_ways(variant, backend)
    in_context = way == "set_mesh" or (way == "eager" and EXPLICIT in types)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        if way != "eager":
            run = jax.jit(run).lower(*inputs).compile()
            square = re.findall(rf"f32\[[\d,]*{LENGTH},{LENGTH}\]", run.as_text())
            assert not square or variant == "arrays", square
        found = run(*inputs)
    for x, like in zip(found, [inputs[0], *inputs[:3]], strict=False):
        assert x.sharding.is_equivalent_to(like.sharding, 4), [y.sharding for y in found]
    assert found[-1].sharding.shard_shape(found[-1].shape)[-1] < LENGTH, found[-1].sharding
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-4, rtol=1e-3)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    every = [(*each, *way) for each in LAYOUTS for way in WAYS]
    every += [(RUNNER, AUTO, BY_RUNNER, "set_mesh", "pallas", each) for each in ("packed", "sinks")]
    for case in every if "--long" in sys.argv else QUICK:
        print(case, flush=True)
        check(*case)
