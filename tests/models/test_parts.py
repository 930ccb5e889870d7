"""A part gets training, sharding, saving and every search with no code of its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.models import Decoder, Tokens, named_weights
from attn_jax.models.context import Watcher, watched
from tests.auditing import parts
from tests.helpers import TINY, finish, log_of, small_model, start, tiny

long = pytest.mark.long
TOKENS = Tokens.padded(np.arange(12).reshape(2, 6) + 5, np.arange(6) < np.array([[6], [4]]))
MIXED = (
    "model.attention=fading,gated_output",
    "model.feed_forward=sparse",
    "model.decoder_layers=2",
)


def test_lists_are_repeated_through_the_depth_and_options_reach_their_parts():
    keys = ("model.attention=[fading, softmax]", "model.options.rate=0.5", "model.decoder_layers=3")
    config = dataclasses.replace(tiny(*keys).model, vocab_size=9)
    layers = jax.eval_shape(lambda: aj.models.Transformer(config, rngs=nnx.Rngs(0))).decoder.layers
    assert [getattr(block.self_attention, "rate", None) for block in layers] == [0.5, None, 0.5]
    assert {type(block.cross_attention) for block in layers} == {aj.models.MultiHeadAttention}
    assert aj.config.ModelConfig(attention=["fading", "softmax"]).attention == config.attention


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": "fading", "options": {"rat": 1}}, "Did you mean rate"),
        ({"options": {"rate": 1}}, "take no options"),
        ({"attention": "fading,softmax,softmax"}, "only 2 layers"),
        ({"feed_forward": "spars"}, "Did you mean sparse"),
    ],
)
def test_a_name_that_nothing_would_get_is_refused(settings, message):
    with pytest.raises(aj.UserError, match=message):
        small_model(**settings)


@long
@pytest.mark.parametrize("how", [{"scan": True}, {"remat": True}], ids=str)
def test_logs_and_losses_leave_a_scan_and_remat_as_they_leave_the_loop(how):
    def run(**more):
        kinds = {"attention": "value_residual,gated_output", "feed_forward": "sparse"}
        model = small_model(**kinds, encoder_layers=5, decoder_layers=0, **more)

        def loss(weights):
            watcher = Watcher(scalars=True)
            own = watched(aj.models.with_weights(model, weights), watcher)
            x = own.encode(TOKENS, key=jax.random.key(0))
            added = sum(total for total, _ in watcher.losses.values())
            return jnp.sin(x).sum() + added, (watcher.logged, watcher.losses)

        traced = jax.jit(jax.grad(loss, has_aux=True)).trace(named_weights(model))
        assert ("scan[" in str(traced.jaxpr)) == ("scan" in more)
        return traced.lower().compile()(named_weights(model))

    found, expected = run(**how), run()
    assert len(found[1][0]) == 5 + 3
    assert found[1][1]["encoder.layers.4.feed_forward.size"][1] == 10
    jax.tree.map(lambda *both: assert_allclose(*both, rtol=1e-3, atol=1e-4), found, expected)


def test_a_tap_is_read_and_patched_under_jit_and_grad():
    model, name = (
        small_model(attention="gated_output", remat=True),
        "encoder.layers.1.self_attention",
    )

    @jax.jit
    @jax.grad
    def by_the_gate(gate):
        watcher = Watcher(
            read=[f"{name}.output"], patch={f"{name}.gate": lambda old: 0 * old + gate}
        )
        watched(model, watcher).encode(TOKENS)
        return watcher.activations[f"{name}.output"].sum()

    assert by_the_gate(0.0) != 0
    assert_allclose(by_the_gate(0.0), by_the_gate(1.0), rtol=1e-5)  # the output is linear in it


def test_where_nobody_asks_the_program_is_the_same_as_without():
    @aj.models.register_feed_forward("talkative")
    class Talkative(aj.models.FeedForward):
        def __call__(self, x, context):
            context.log("size", abs(x).mean())
            context.add_loss("size", abs(x).mean())
            return context.tap("all", super().__call__(x, context))

    one, other = (
        jax.jit(lambda weights, m=model: aj.models.with_weights(m, weights).encode(TOKENS))
        .lower(named_weights(model))
        .as_text()
        for model in (small_model(feed_forward=name) for name in ("talkative", "dense"))
    )
    assert one == other


def test_a_float32_weight_leaves_the_activations_in_bfloat16():
    model = small_model(**parts.ALL_AT_ONCE, encoder_layers=5, dtype="bfloat16", pre_norm=True)
    watcher = Watcher(read=["*.input", "encoder.layers.?.output"])
    found = jax.eval_shape(lambda: (watched(model, watcher).encode(TOKENS), watcher.activations))
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {jnp.dtype(jnp.bfloat16)}


@pytest.mark.parametrize("beam", [1, 3, 20])
@long
def test_all_kinds_of_state_share_slots_prompts_and_beams(beam, translator):
    kinds = parts.ALL_AT_ONCE | {"decoder_layers": 5, "encoder_layers": 0, "max_length": 32}
    config = dataclasses.replace(translator.config.model, **kinds, d_model=16, positions="rotary")
    config = dataclasses.replace(
        tiny("task.kind=causal_lm", "decode.length_penalty=0"), model=config
    )
    model = jax.jit(lambda: Decoder(config.model, rngs=nnx.Rngs(0)))()
    predictor = dataclasses.replace(translator.predictor, model=model, config=config)
    prompts = [list(range(300, 300 + length)) for length in (1, 7, 2, 4, 3)]
    assert_scores_are_the_whole_pass(
        predictor,
        prompts,
        beam,
        lambda source, ids: jax.jit(lambda model, tokens: model(tokens))(
            model, padded(source + ids)
        )[0, len(source) - 1 :],
    )


def padded(ids):
    return Tokens.padded([ids + [0] * (16 - len(ids))], [np.arange(16) < len(ids)])


def assert_scores_are_the_whole_pass(predictor, sources, beam, logits_of):
    from attn_jax.inference.generation import generate, search_request

    options = {"beam": beam, "max_length": 5, "batch_size": 2}
    options |= {"length_penalty": 0} if beam > 1 else {}
    request = search_request(predictor.config.decode, 1, options, one_line=False)
    for source, (best, *_) in zip(sources, generate(predictor, sources, request), strict=True):
        log_probs = np.asarray(jax.nn.log_softmax(logits_of(source, best.ids)))
        assert best.score == pytest.approx(
            log_probs[np.arange(len(best.ids)), np.array(best.ids)].sum(), abs=2e-3
        )


@long
@pytest.mark.parametrize("key", parts.EXAMPLES)
def test_each_example_trains_and_decodes_with_beams_what_it_trained(key, tmp_path):
    sizes = ("model.decoder_layers=2", "model.max_length=64", "train.steps=40")
    run = aj.train(tiny(key, *sizes, "optimizer.learning_rate=0.02"), tmp_path)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] - 1
    model, texts = aj.load(run), ["A dog sleeps.", "The old king sees a cat today.", "Hello."]
    start_token = model.tokenizer.start
    whole = jax.jit(lambda model, source, target: model(source, target)[0])
    sources = [ids[:15] for ids in model.tokenizer.encode(texts)]
    assert_scores_are_the_whole_pass(
        model.predictor,
        sources,
        3,
        lambda source, ids: whole(model.model, padded(source), padded([start_token, *ids])),
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    keys = (*MIXED, "model.max_length=64", "model.allow_failing=causality")
    return aj.train(tiny(*keys), tmp_path_factory.mktemp("parts"))


@long
@pytest.mark.xdist_group("parts")
class TestARunOfParts:
    def test_its_log_has_their_numbers_and_its_validation_loss_does_not(self, run):
        line, name = run.metrics[-1], "decoder.layers.1.feed_forward"
        added = [value for key, value in line.items() if key.endswith(".size")]
        assert len(added) == 3
        assert 0 < line[f"{name}.active"] < 1
        assert line["loss"] == pytest.approx(line["translation_loss"] + sum(added))

    def test_a_report_marks_it_and_hugging_face_has_no_name_for_it(self, run, tmp_path):
        assert "(may fail the audit: causality)" in str(aj.runner.report(run))
        with pytest.raises(
            aj.UserError, match=r"model\.attention=softmax.*model\.feed_forward=dense"
        ):
            aj.load(run).save(tmp_path / "out", format="huggingface")

    def test_it_takes_an_ensemble_a_glossary_low_precision_and_adapters(self, run, tmp_path):
        text, short = ["A dog sleeps."], {"max_length": 12}
        assert aj.load([run, run]).translate(text, **short) == aj.load(run).translate(text, **short)
        assert "Katze" in aj.load(run).translate(text, glossary={"dog": "Katze"}, **short)[0]
        assert aj.load(run, weights="int8").translate(text, **short)[0]
        keys = [key for key in TINY if not key.startswith("model.")]
        adapted = aj.load_config("demo", *keys, f"init={run.folder}", "lora.rank=2")
        before, after = (
            named_weights(aj.load(m).model) for m in (run, aj.train(adapted, tmp_path))
        )
        name = "decoder.layers.0.self_attention.value.kernel"
        assert abs(before[name] - after[name]).max() > 0
        assert aj.runner.plan(aj.load(run).config, tpu="v5e-4").estimated_seconds_per_step > 0

    @long
    def test_a_mesh_with_microbatches_and_remat_logs_the_same(self, run, tmp_path):
        keys = (*TINY, *MIXED, "model.max_length=64", "model.dropout=0")
        spread = ("mesh.fsdp=2", "mesh.tensor=2", "train.microbatches=2", "model.remat=true")
        given = ("train", "demo", "--import", "tests.auditing.parts", "--out", tmp_path / "mesh")
        finish(start(*given, *keys, *spread, devices=4))
        alone = aj.train(aj.load_config("demo", *keys), tmp_path / "alone").metrics[0]
        names = [name for name in alone if "loss" in name or ".layers." in name]
        assert [log_of(tmp_path / "mesh")[0][n] for n in names] == pytest.approx(
            [alone[n] for n in names], rel=5e-3
        )


@pytest.mark.long
def test_a_weight_with_no_axes_is_kept_and_a_variable_is_not_trained(tmp_path, encoder_data):
    keys = ("task.kind=causal_lm", "model.encoder_layers=0", "model.max_length=32")
    config = tiny(*keys, "model.attention=stepless", f"data.path={encoder_data / 'text'}")
    fixed = aj.load(aj.train(config, tmp_path)).model.decoder.layers[0].self_attention.fixed[...]
    assert (fixed.shape, float(fixed)) == ((), 1.5)
    adapted = tiny(*keys, f"init={tmp_path}", "lora.rank=2", f"data.path={encoder_data / 'text'}")
    assert aj.runner.plan(adapted, tpu="v5e-4").parameters
