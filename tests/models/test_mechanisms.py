"""The built-in parts and keys, against their equations and Transformers, and in every way of running."""

import ast
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.config import ModelConfig
from attn_jax.models import Context, Decoder, named_weights, probing
from attn_jax.models.context import Watcher
from attn_jax.models.parts import REGISTERED, make_part
from attn_jax.planning.flops import step_flops
from attn_jax.planning.state import decoding_state_bytes
from attn_jax.tasks.mixture import Mixture
from tests.helpers import ROOT, TINY, _Oracle, finish, log_of, needs_cuda, start, tiny, torch
from tests.models.test_parts import assert_scores_are_the_whole_pass, padded
from tests.runner.test_planning import lowered_for

deepseek = _Oracle("transformers.models.deepseek_v3.modeling_deepseek_v3")
qwen3_next = _Oracle("transformers.models.qwen3_next.modeling_qwen3_next")
long = pytest.mark.long
LENGTH, WIDTH, HEADS = 11, 16, 2
X = np.float32(np.random.default_rng(0).normal(size=(1, LENGTH, WIDTH)))
CAUSAL = np.tri(LENGTH, dtype=bool)
MIXERS = ("linear", "delta", "latent", "differential", "forgetting")
KEYS = (
    "model.qk_norm=true",
    "model.attention_gate=true",
    "model.sinks=true",
    "model.convolution=3",
)
PARTS = [*(f"model.attention={name}" for name in MIXERS), "model.feed_forward=experts"]
ALL = (
    *(f"model.attention={','.join(MIXERS)},softmax", "model.decoder_layers=6"),
    *("model.feed_forward=experts,dense,dense,dense,dense,dense", *KEYS),
)
SIZES = {"d_model": WIDTH, "heads": HEADS, "d_ff": 24, "encoder_layers": 0, "dtype": "float32"}


def layer(name, kind="attention", **keys):
    """Its output for X, its weights in NumPy, and what it logged or added to the loss."""
    config = ModelConfig(**SIZES | keys)
    part = probing.moved(
        jax.jit(lambda: make_part(REGISTERED[kind][name], config, "decoder", 1, nnx.Rngs(0)))()
    )

    def run(part):
        positions = jnp.arange(LENGTH)[None]
        context = Context(
            positions=positions,
            segments=positions * 0 + 1,
            mask=aj.causal_mask(),
            rotary=positions if config.positions == "rotary" else None,
            watcher=Watcher(scalars=True),
        )
        return (part.mix if kind == "attention" else part)(jnp.asarray(X), context)[
            0
        ], context.found

    y, found = jax.jit(run)(part)
    return y, jax.device_get(named_weights(part)), found


def linear(weights, name, x=X[0], heads=None):
    y = x @ weights[f"{name}.kernel"] + weights.get(f"{name}.bias", 0)
    return y if heads is None else y.reshape(LENGTH, heads, -1).swapaxes(0, 1)


def joined(heads):
    return heads.swapaxes(0, 1).reshape(LENGTH, -1)


def normalised(unnormalised, beside=0):
    seen = unnormalised * CAUSAL
    return seen / (seen.sum(axis=-1, keepdims=True) + beside)


def exp_scores(q, k):
    return np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5)


def rms(x):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_qk_norm_sinks_and_the_gate_are_their_equations():
    y, w, _ = layer("softmax", qk_norm=True, sinks=True, attention_gate=True)
    q, k, v = (linear(w, name, heads=HEADS) for name in ("query", "key", "value"))
    scores = exp_scores(rms(q) * w["query_scale"], rms(k) * w["key_scale"])
    heads = normalised(scores, np.exp(w["sink_scores"])[:, None, None]) @ v
    gated = joined(heads) * sigmoid(linear(w, "output_gate"))
    assert_allclose(y, linear(w, "output", gated), atol=1e-5)


def test_differential_is_its_equation():
    y, w, _ = layer("differential")
    q, k, v = (linear(w, name, heads=HEADS) for name in ("query", "key", "value"))
    first, second = (normalised(exp_scores(q[..., n::2], k[..., n::2])) for n in (0, 1))
    (a, b, c, d), begin = w["lambdas"].reshape(4, -1), 0.8 - 0.6 * np.exp(-0.3)
    heads = (first - (np.exp(a @ b) - np.exp(c @ d) + begin) * second) @ v
    assert_allclose(
        y, linear(w, "output", joined(rms(heads) * w["scale"] * (1 - begin))), atol=1e-5
    )


def test_forgetting_is_its_equation():
    y, w, _ = layer("forgetting")
    q, k, v = (linear(w, name, heads=HEADS) for name in ("query", "key", "value"))
    gates, kept = sigmoid(linear(w, "forget")), np.zeros((HEADS, LENGTH, LENGTH))
    for query, key in np.argwhere(CAUSAL):
        kept[:, query, key] = gates[key + 1 : query + 1].prod(axis=0)
    heads = normalised(exp_scores(q, k) * kept) @ v
    assert_allclose(y, linear(w, "output", joined(heads)), atol=1e-5)


def test_linear_is_its_equation():
    y, w, _ = layer("linear")
    q, k, v = (linear(w, name, heads=HEADS) for name in ("query", "key", "value"))
    kept = np.cumprod(sigmoid(linear(w, "decay_up", linear(w, "decay_down"), HEADS)), 1) ** (1 / 16)
    heads = ((q * kept) @ (k / kept).swapaxes(1, 2) * CAUSAL) @ v / 8**0.5
    gate = linear(w, "gate")
    gated = joined(rms(heads) * w["scale"]) * gate * sigmoid(gate)
    assert_allclose(y, linear(w, "output", gated), atol=1e-4)


@pytest.mark.parametrize(("experts", "top_k"), [(4, 2), pytest.param(30, 1, marks=long), (1, 1)])
def test_every_token_gets_its_experts(experts, top_k):
    y, w, found = layer("experts", "feed_forward", options={"experts": experts, "top_k": top_k})
    chances = np.exp(linear(w, "router"))
    chances /= chances.sum(axis=1, keepdims=True)
    chosen = chances >= np.sort(chances)[:, [-top_k]]
    shares = chances * chosen / ((chances * chosen).sum(axis=1, keepdims=True) if top_k > 1 else 1)
    each = [
        linear(w, f"experts.{n}.contract", np.maximum(linear(w, f"experts.{n}.expand"), 0))
        for n in range(experts)
    ]
    assert_allclose(y, np.einsum("te,etd->td", shares, each), atol=1e-5)
    balance = 0.01 * experts * chosen.mean(axis=0) @ chances.mean(axis=0) / top_k
    assert found["loss", "balance"] == pytest.approx(balance, rel=1e-4)


def with_tensors(module, tensors):
    module.load_state_dict({name: torch.tensor(array.copy()) for name, array in tensors.items()})
    return module.eval().requires_grad_(False)


def by_head(*kernels):
    """Side by side within each head, as PyTorch's rows."""
    parts = [kernel.reshape(len(kernel), HEADS, -1) for kernel in kernels]
    return np.concatenate(parts, axis=-1).reshape(len(kernels[0]), -1).T


def test_latent_is_the_deepseek_layer_of_transformers():
    y, w, _ = layer(
        "latent", positions="rotary", bias=False, norm_epsilon=1e-6, options={"rank": 5}
    )
    config = deepseek.DeepseekV3Config(
        **{"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": HEADS},
        **{"q_lora_rank": None, "kv_lora_rank": 5, "rope_interleave": False},
        **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8},
        attn_implementation="eager",
    )
    tensors = {
        "q_proj.weight": w["query.kernel"].T,
        "kv_a_proj_with_mqa.weight": w["compress.kernel"].T,
        "kv_a_layernorm.weight": w["scale"],
        "kv_b_proj.weight": by_head(w["key.kernel"], w["value.kernel"]),
        "o_proj.weight": w["output.kernel"].T,
    }
    peer, x = with_tensors(deepseek.DeepseekV3Attention(config, 0), tensors), torch.tensor(X)
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(LENGTH)[None])
    mask = torch.tensor(np.float32(np.where(CAUSAL, 0, -np.inf)))[None, None]
    assert_allclose(y, peer(x, angles, mask)[0][0], atol=1e-5)


def test_delta_is_the_gated_deltanet_of_transformers():
    y, w, _ = layer("delta")
    config = qwen3_next.Qwen3NextConfig(
        **{"hidden_size": WIDTH, "linear_num_value_heads": HEADS, "linear_num_key_heads": HEADS},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "rms_norm_eps": 1e-5},
    )
    forget, write = np.split(w["rates.kernel"], 2, axis=1)
    tensors = {
        "in_proj_qkvz.weight": by_head(
            *(w[f"{n}.kernel"] for n in ("query", "key", "value", "gate"))
        ),
        "in_proj_ba.weight": by_head(write, forget),
        "conv1d.weight": w["taps"][::-1].T[:, None],
        "dt_bias": w["decay_bias"],
        "A_log": w["log_speed"],
        "norm.weight": w["scale"],
        "out_proj.weight": w["output.kernel"].T,
    }
    peer = with_tensors(qwen3_next.Qwen3NextGatedDeltaNet(config, 0), tensors)
    assert_allclose(y, peer(torch.tensor(X))[0], atol=2e-4)


def test_the_parts_use_only_public_names():
    for path in (ROOT / "attn_jax" / "variants").glob("[a-z]*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("attn_jax."):
                assert node.module in ("attn_jax.config", "attn_jax.errors"), path
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in (
                "models",
                "ops",
            ):
                assert node.attr in getattr(aj, node.value.id).__all__, path


def causal(*keys):
    return tiny("task.kind=causal_lm", "model.encoder_layers=0", "model.max_length=32", *keys)


@long
@pytest.mark.parametrize(
    "keys", [*PARTS, " ".join(KEYS), "model.attention=latent,forgetting model.window=5"]
)
def test_each_passes_the_audit_and_keeps_a_state(keys):
    found = aj.audit(causal("model.positions=rotary", "model.decoder_layers=2", *keys.split()))
    assert found.passed, str(found)
    # A few tokens may well leave an expert idle.
    assert [remark for remark in found.remarks if ".experts." not in remark] == []


@pytest.mark.parametrize(
    ("beam", "keys"),
    [
        (3, ("model.convolution=2", "model.positions=relative")),
        pytest.param(1, ("model.positions=alibi",), marks=long),
        pytest.param(20, ("model.positions=rotary", "model.kv_heads=1"), marks=long),
        pytest.param(3, (*ALL, "model.positions=rotary", "model.kv_heads=1"), marks=long),
    ],
)
def test_a_window_is_decoded_past_its_end_in_slots_and_beams(beam, keys, translator):
    size = f"model.vocab_size={translator.config.model.vocab_size}"
    config = causal("model.window=2", "decode.length_penalty=0", size, *keys)
    model = probing.moved(jax.jit(lambda: Decoder(config.model, rngs=nnx.Rngs(0)))())
    predictor = dataclasses.replace(translator.predictor, model=model, config=config)
    whole = jax.jit(lambda model, tokens: model(tokens)[0])
    assert_scores_are_the_whole_pass(
        predictor,
        [list(range(300, 300 + length)) for length in (1, 9, 2, 4, 3)],
        beam,
        lambda source, ids: whole(model, padded(source + ids))[len(source) - 1 :],
    )


def skeleton(**keys):
    config = ModelConfig(**SIZES | {"vocab_size": 9, "decoder_layers": 1} | keys)
    return jax.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("keys", "numbers"),
    [
        ({}, 4000 * 2 * WIDTH),
        ({"window": 7}, 8 * 2 * WIDTH),
        ({"window": 7, "convolution": 3}, 8 * 2 * WIDTH + 2 * WIDTH),
        ({"attention": "linear"}, HEADS * 8 * 8),
        ({"attention": "delta"}, HEADS * 8 * 8 + 3 * 3 * WIDTH),
        ({"attention": "latent", "positions": "rotary"}, 4000 * (4 + 4)),
        ({"attention": "latent", "window": 7}, 8 * 4),
        ({"attention": "forgetting", "window": 7}, 8 * (2 * WIDTH + HEADS)),
    ],
    ids=str,
)
def test_the_state_after_4000_tokens(keys, numbers):
    assert decoding_state_bytes(skeleton(**keys), 4000) == 4 * numbers


def test_the_flops_of_a_recurrence_and_of_experts_are_counted():
    def flops(length=256, **keys):
        config = aj.load_config("gpt-tiny", f"data.row_length={length}", "train.batch_tokens=1")
        return (
            step_flops(Mixture(dataclasses.replace(config, model=skeleton(**keys).config))) / length
        )

    products = 4 * WIDTH**2 + 2 * 256 * WIDTH + 2 * WIDTH * 24 + 9 * WIDTH
    assert flops() == pytest.approx(6 * products, rel=0.03)
    projections = 6 * (5 * WIDTH**2 + 2 * WIDTH * 24)
    assert flops(attention="delta") == pytest.approx(flops(2048, attention="delta"), rel=0.01)
    assert flops(attention="delta") > projections + 6 * 3 * HEADS * 8 * 8
    more = (flops(feed_forward="experts") - flops()) / (6 * 2 * WIDTH * 24)
    assert 1 < more < 2  # one more expert, the router, and blocks that are not full


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(
            (f"model.attention={name}", "only looks back")
            for name in ("linear", "delta", "forgetting")
        ),
        ("model.feed_forward=experts model.options.top_k=9", "top_k=9 must be"),
        ("model.attention=latent model.options.rank=0", "rank must be"),
        ("model.attention=latent model.positions=alibi", "neither ALiBi"),
        ("model.attention=differential model.d_k=3", "multiple of 2"),
        ("task.kind=causal_lm model.attention=delta model.qk_norm=true", "qk_norm would have no"),
        ("task.kind=causal_lm model.attention=linear model.window=4", "window would have no"),
        ("model.rotary_scaling=linear model.rotary_factor=2", "needs rotary positions"),
        ("model.rotary_scaling=yarn model.rotary_factor=2", "needs model.rotary_length"),
        ("model.positions=rotary model.rotary_factor=2", "needs a model.rotary_scaling"),
    ],
)
def test_what_cannot_work_is_refused_before_any_data_is_read(keys, message, tmp_path):
    with pytest.raises(aj.UserError, match=message):
        aj.train(tiny(*keys.split(), "data.path=never-read"), tmp_path)


def large(*keys):
    sizes = ("model.d_model=256", "data.row_length=512", "model.max_length=512")
    return aj.load_config("gpt-modern", *sizes, "train.batch_tokens=16384", *ALL, *keys)


@long
@pytest.mark.xdist_group("libtpu")
def test_all_lower_for_a_v5e_slice():
    text, _ = lowered_for("v5e-16", large("mesh.fsdp=4", "mesh.tensor=2"))
    assert "mhlo.num_partitions = 16" in text


@needs_cuda
@long
def test_all_compile_for_an_h100():
    plan = aj.runner.plan(large("optimizer.kind=adam"), gpu="h100-1")
    assert (plan.compiled, plan.fits, plan.decoding_state_length) == (True, True, 512)


@long
def test_a_hybrid_trains_on_a_mesh_as_on_one_device_and_is_reported(encoder_data, tmp_path):
    keys = (
        *(*TINY, "task.kind=causal_lm", f"data.path={encoder_data / 'text'}", "train.steps=6"),
        *("model.attention=delta,forgetting", "model.feed_forward=experts,dense"),
        *("model.decoder_layers=2", "model.convolution=3", "model.options.balance=0"),
    )
    alone = aj.train(aj.load_config("demo", *keys), tmp_path / "alone")
    mesh = ("mesh.fsdp=2", "mesh.tensor=2", "model.remat=true")
    finish(start("train", "demo", "--out", tmp_path / "mesh", *keys, *mesh, devices=4))
    losses = [[line["loss"] for line in log_of(tmp_path / name)] for name in ("alone", "mesh")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert aj.load(alone, weights="int8").generate("The dog", max_length=4, min_length=2)[0]
    report = aj.runner.report(alone)
    assert report.rows[0].state_bytes == 4 * (128 + 144 + 32 * 34 + 2 * 32)
    assert "the state of decoding, are for 32 tokens" in str(report)


@long
def test_a_users_part_may_have_a_built_in_name_and_is_never_taken_for_it(tmp_path, monkeypatch):
    ours = REGISTERED["attention"]["differential"]
    config = tiny("model.attention=differential", "model.max_length=32", "train.steps=1")
    with_ours = aj.train(config, tmp_path / "ours")
    monkeypatch.setitem(REGISTERED["attention"], "differential", ours)
    aj.models.register_attention("differential")(type("Mine", (ours,), {}))
    with pytest.raises(aj.UserError, match="Give yours another name"):
        aj.load(with_ours)
    with_mine = aj.train(config, tmp_path / "mine")
    REGISTERED["attention"]["differential"] = ours
    with pytest.raises(aj.UserError, match=r"your own model\.attention=differential"):
        aj.load(with_mine)
