"""The engine against `decoding.search`, one sentence at a time, on a cache of full length."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import attn_jax as aj
from attn_jax.config import Config, MeshConfig
from attn_jax.decoding import Beam, Greedy, Rules, Sampling, search
from attn_jax.inference import left_kernels, queues, slots
from attn_jax.inference.predictor import Predictor
from attn_jax.inference.queues import Search, Sentence, decode_all
from attn_jax.models import Decoder, Tokens, named_weights, with_weights
from attn_jax.models.low_precision import narrowed
from attn_jax.parallel import make_mesh
from attn_jax.parallel.mesh import abstract_mesh
from attn_jax.parallel.rules import batch_sharding, replicated
from attn_jax.planning.cards import Cards
from attn_jax.planning.slices import GENERATIONS
from tests.helpers import needs_cuda, on_cpu_only, small_model

RULES, WIDTH, LONGEST = Rules(start=1, end=2, no_repeat_ngram=2), 16, 30


def predictor_of(model):
    mesh = make_mesh(MeshConfig(), model.config)
    return Predictor(model, None, Config(model=model.config), mesh)


def causal_model(**settings):
    weights = named_weights(whole := small_model(**settings))
    shape = jax.eval_shape(lambda: Decoder(whole.config, rngs=nnx.Rngs(0)))
    return with_weights(shape, {name: weights[name] for name in named_weights(shape)})


def sentences_for(model, count):
    rng = np.random.default_rng(0)
    sources = [rng.integers(3, 23, rng.integers(1, WIDTH + 1)).tolist() for _ in range(count)]
    starts = [ids[-1] if isinstance(model, Decoder) else RULES.start for ids in sources]
    limits = rng.integers(1, LONGEST + 1, count).tolist()
    return [
        Sentence(*each, (0, n)) for n, each in enumerate(zip(sources, starts, limits, strict=True))
    ]


@functools.partial(jax.jit, static_argnums=1)
def alone(model, strategy, ids, length, limit):
    valid = (jnp.arange(WIDTH) < length)[None]
    if not isinstance(model, Decoder):
        cache = model.start(Tokens.padded(ids[None], valid), LONGEST, beams=strategy.width)
        return search(model.step, cache, strategy, RULES, length=LONGEST, limits=limit[None])
    ids, valid = (jnp.roll(array, WIDTH - length, axis=1) for array in (ids[None], valid))
    cache = model.start_from(ids[:, :-1], valid[:, :-1], LONGEST, beams=strategy.width)
    rules = dataclasses.replace(RULES, start=ids[0, -1])
    more = {"limits": limit[None], "prompts": jnp.where(valid, ids, -1)[:, :-1]}
    return search(model.step, cache, strategy, rules, length=LONGEST, **more)


def written(found):
    return [tokens[:length].tolist() for tokens, length in zip(*found[:2], strict=True)]


@pytest.mark.parametrize(
    ("make", "settings", "strategy"),
    [
        pytest.param(small_model, {"positions": "relative"}, Greedy(), marks=pytest.mark.long),
        (small_model, {"positions": "learned", "max_length": 32, "window": 3}, Beam(3, outputs=2)),
        (causal_model, {"positions": "rotary", "kv_heads": 1}, Beam(2)),
        pytest.param(small_model, {"positions": "alibi"}, Beam(20), marks=pytest.mark.long),
        pytest.param(causal_model, {"positions": "learned"}, Beam(20), marks=pytest.mark.long),
    ],
)
def test_slots_write_what_a_search_for_each_sentence_alone_does(
    make, settings, strategy, monkeypatch
):
    model = make(**settings)
    sentences, device = sentences_for(model, 40), aj.ops.device.current_device()
    # Several queues, and sentences that enter two at a time.
    small = dataclasses.replace(device, source_tokens=64, admitted_together=2, free_rows=16)
    monkeypatch.setattr(queues, "device_of", lambda mesh: small)
    monkeypatch.setattr(slots, "current_device", lambda: small)
    found = decode_all(
        predictor_of(model), sentences, Search(strategy, RULES, lambda _: LONGEST, 3)
    )
    for (source, _, limit, *_), ours in zip(sentences, found, strict=True):
        ids = np.pad(source, (0, WIDTH - len(source)))
        plain = jax.tree.map(
            lambda a: np.asarray(a)[0], alone(model, strategy, ids, len(source), limit)
        )
        assert written(ours) == written(plain)
        np.testing.assert_allclose(ours.scores, plain.scores, atol=1e-4)


@pytest.mark.long
@on_cpu_only
def test_an_output_that_outgrows_the_short_cache_is_written_whole():
    model, rules = (
        small_model(decoder_layers=1, encoder_layers=1),
        Rules(start=1, end=2, banned=(2,)),
    )
    sentences = sentences_for(model, 20)
    job = Search(Sampling(), rules, lambda _: LONGEST)
    assert queues.shape_for(predictor_of(model), sentences, job, roomy=False).output < max(
        sentence.limit for sentence in sentences
    )
    found = decode_all(predictor_of(model), sentences, job)
    assert [each.lengths[0] for each in found] == [sentence.limit for sentence in sentences]
    roomy = decode_all(predictor_of(model), sentences, job._replace(one_shape=True))
    assert list(map(written, found)) == list(map(written, roomy))


def test_one_long_source_does_not_widen_the_slots_of_many_short_ones():
    assert list(queues._spans([500] + [20] * 100, 2**14)) == [slice(0, 1), slice(1, 101)]
    assert list(queues._spans([40] + [20] * 100, 2**14)) == [slice(0, 101)]


def described(arrays, sharding):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays)


def traced_on(mesh, model, strategy):
    """The program for a bulk job, on devices that need not be here."""
    predictor = Predictor(model, None, Config(model=model.config), mesh)
    sentences = sentences_for(model, 64) * 100
    shape = queues.shape_for(
        predictor, sentences, Search(strategy, RULES, lambda _: 66), roomy=False
    )
    queue = next(queues.queues(sentences, list(range(64)), shape, slots.pools_on(mesh)))
    settings = {"shape": shape, "strategy": strategy}
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        pool = jax.eval_shape(functools.partial(slots.empty, **settings), model, None)
        program = jax.jit(functools.partial(slots.serve, rules=RULES, **settings))
        own = described((pool, queue), batch_sharding(mesh))
        return program.trace(described(model, replicated(mesh)), *own)


@pytest.mark.parametrize("weights", [None, pytest.param("int8", marks=pytest.mark.long)])
def test_it_lowers_for_a_tpu_slice_with_no_collective_and_no_call_to_the_host(weights):
    model = small_model(dtype="auto")
    model = narrowed(model, weights) if weights else model
    mesh = abstract_mesh(MeshConfig(), model.config, GENERATIONS["v5e"].device, 16)
    text = traced_on(mesh, model, Beam(4)).lower(lowering_platforms=("tpu",)).as_text()
    assert "manual_computation" in text, "the compiler may put collectives anywhere else"
    assert "bf16" in text
    assert not [
        name for name in ("all_", "collective_", "callback", "outfeed") if f".{name}" in text
    ]


@needs_cuda
@pytest.mark.long
@pytest.mark.parametrize(
    ("cards", "weights", "strategy"),
    [
        ("h100", None, Greedy()),
        ("h100-8", "bfloat16", Beam(4)),
        ("h100-8", "int8", Sampling(top_k=5)),
    ],
)
def test_it_compiles_for_gpus_with_no_collective(cards, weights, strategy):
    model = small_model(dtype="auto")
    model, mesh = (
        narrowed(model, weights) if weights else model,
        Cards.named(cards).mesh(MeshConfig(), model.config),
    )
    text = traced_on(mesh, model, strategy).lower().compile({"xla_gpu_autotune_level": 0}).as_text()
    assert " while(" in text
    assert not re.findall(r" (all-\w+|collective-\w+|reduce-scatter)(-start)?\(", text)


def test_weights_are_laid_out_once_for_all_calls_on_a_model(monkeypatch):
    device = aj.ops.device.current_device()
    eager = dataclasses.replace(device, left_kernels_from=0, left_product_rows=8)
    monkeypatch.setattr(left_kernels, "device_of", lambda mesh: eager)
    first = predictor_of(small_model())
    laid_out = left_kernels.for_steps(first, 1).model
    assert laid_out is not first.model
    assert left_kernels.for_steps(dataclasses.replace(first, cuts=True), 1).model is laid_out
