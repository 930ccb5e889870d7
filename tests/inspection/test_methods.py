import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.inspection import ablation, patching, weights
from attn_jax.models import Decoder, Tokens
from attn_jax.tasks.mixture import Mixture
from tests.helpers import generated, small_model, tiny

CLEAN, CORRUPTED = "The dog sees the cat.", "The man sees the cat."
IDS = np.array([[5, 6, 7, 8, 5, 6, 7, 9]])
HEADS = "decoder.layers.0.cross_attention.heads"
long = pytest.mark.long


def causal(**keys):
    config = dataclasses.replace(small_model().config, encoder_layers=0, **keys)
    return jax.jit(lambda: Decoder(config, rngs=nnx.Rngs(0)))()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"read": "decoder.layers.0.cross_attention.head"}, f"nearest are {HEADS},"),
        ({"read": ["*.layers.7.*"]}, r"matches \*\.layers\.7.*feed_forward\.hidden"),
        ({"patch": {"decoder.0.output": 0}}, r"nearest are decoder\.layers\.0\.output"),
        ({"patch": {HEADS: np.zeros(12)}}, r"shape \(12,\).*of shape \(1, 1, 4, 12\)"),
        ({"patch": {HEADS: lambda x: None}}, "is a NoneType"),
        ({"targets": ["a", "b"]}, "1 texts and 2 targets"),
        ({"targets": [[10**6]]}, "ids from 0 to"),
        ({"beam": 2}, "no use for beam"),
    ],
)
def test_a_mistake_is_refused_with_the_cure(translator, given, message):
    with pytest.raises(aj.UserError, match=message):
        translator.run(CLEAN, **given)


def test_only_what_is_asked_for_is_kept_and_ids_are_as_their_text(translator):
    ran = translator.run(CLEAN, read=["*.heads", "encoder.layers.0.input"])
    ends = ["input", "self_attention.heads", "self_attention.heads", "cross_attention.heads"]
    assert [name.split(".", 3)[3] for name in ran.activations] == ends
    assert (ran.tokens[0][0], ran.target_tokens) == ("▁The", [["<s>"]])
    ids = [translator.tokenizer.ids[token] for token in ran.tokens[0]]
    again = translator.run(np.array([ids]))
    assert (again.activations, again.tokens) == ({}, ran.tokens)
    assert_allclose(again.logits, ran.logits, atol=1e-5)
    target = translator.tokenizer.encode(["Der Hund"])
    assert translator.run(CLEAN, target).target_tokens == [["<s>", "▁Der", "▁Hund"]]
    one_row = {HEADS: ran.activations[HEADS][0]}
    assert_allclose(translator.run(CLEAN, patch=one_row).logits, ran.logits, atol=1e-5)


@long
def test_a_text_in_a_batch_is_as_it_is_alone(translator):
    texts, targets = [CLEAN, f"Today {CORRUPTED}"], ["Der Hund sieht die", "Heute"]
    both = translator.run(texts, targets)
    for row, own in enumerate(map(translator.run, texts, targets)):
        assert_allclose(both.logits[row, : own.logits.shape[1]], own.logits[0], atol=1e-4)


@long
def test_patching_by_position_is_a_loop_of_patches_and_compiles_once(translator):
    measure, options = (
        translator.logit_difference(" Hund", " Mann"),
        {"targets": "Der", "kind": "encoder"},
    )
    before = patching._patched._cache_size()
    found = translator.patch_positions(CLEAN, CORRUPTED, measure, **options)
    translator.patch_positions(CORRUPTED, CLEAN, lambda logits: float(logits.max()), **options)
    assert patching._patched._cache_size() == before + 1

    name = "encoder.layers.0.input"
    clean = translator.run(CLEAN, "Der", read=name)
    assert found.top(1) == [(0, 1)]
    assert found[0, 1] == pytest.approx(float(measure(clean.logits[0, -1])[0]), abs=1e-4)
    assert found[0, 0] == pytest.approx(found.rest["unpatched"], abs=1e-4)
    assert found.rest["unpatched"] < 0 < found[0, 1]
    assert found.labels["position"] == clean.tokens[0]
    with pytest.raises(aj.UserError, match="must have as many"):
        translator.patch_heads(CLEAN, f"Today {CLEAN}", measure)


@long
def test_the_estimate_is_the_slope_towards_the_clean_heads(translator):
    measure = translator.logit_difference(" Hund", " Mann")
    found = translator.patch_heads(
        CLEAN, CORRUPTED, measure, targets="Der", kind="cross", estimate=True
    )
    clean = translator.run(CLEAN, "Der", read=HEADS).activations[HEADS]

    def after(step, head):
        patch = {HEADS: lambda x: x.at[:, :, head].add(step * (clean - x)[:, :, head])}
        return measure(translator.run(CORRUPTED, "Der", patch=patch).logits[0, -1])[0]

    slopes = [(after(0.01, head) - after(-0.01, head)) / 0.02 for head in range(4)]
    assert_allclose(found[0] - found.rest["unpatched"], slopes, atol=0.01, rtol=0.01)


def test_the_pure_form_takes_jit_vmap_and_grad_and_weights_are_what_the_model_used():
    model, name = causal(decoder_layers=1), "decoder.layers.0.self_attention"

    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def total(share):
        patch = {"*.weights": lambda weights: share * weights}
        return (
            aj.inspection.run(model, IDS, read="*.heads", patch=patch)
            .activations[f"{name}.heads"]
            .sum()
        )

    values, slopes = total(jnp.array([0.0, 1.0]))
    assert values[0] == 0 != values[1]
    assert_allclose(slopes, [values[1]] * 2, rtol=1e-5)


def test_head_scores_are_one_for_heads_that_do_just_that():
    chosen = {"previous": [0, 0, 1, 2, 3, 4, 5, 6], "duplicate": [0, 0, 0, 0, 0, 1, 2, 0]}
    chosen["induction"] = [0, 0, 0, 0, 1, 2, 3, 0]
    heads = np.eye(8)[list(chosen.values())][None, None]
    scores = np.concatenate([weights.score(name, IDS, heads) for name in chosen])
    assert_allclose(np.diag(scores), 1)
    assert (scores - np.eye(3)).max() < 0.2
    with pytest.raises(aj.UserError, match="No token of these texts repeats"):
        weights.score("induction", np.arange(8)[None], heads)


@long
def test_a_recurrence_and_an_attend_that_is_no_weighted_sum_are_drawn_by_dependence():
    @aj.models.register_attention("squared_previous")
    def squared_previous(q, k, v, mask, *, bias, scale):
        return jnp.pad(v, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :-1] ** 2

    model = causal(attention="softmax,delta,squared_previous,differential", decoder_layers=4)
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))):
        (found,) = weights.seen(model, [Tokens.padded(IDS)], [None])
    assert found.dependence == [1, 2]
    assert (np.triu(found.weights, 1) == 0).all()
    assert_allclose(found.weights[0, 2], [np.eye(8, k=-1)] * 2, atol=1e-6)
    assert found.weights[0, 3].min() < 0

    def heads(x):
        name = "decoder.layers.1.self_attention"
        found = aj.inspection.run(model, IDS, read=f"{name}.heads", patch={f"{name}.input": x})
        return found.activations[f"{name}.heads"][0]

    (x,) = aj.inspection.run(model, IDS, read="*.1.self_attention.input").activations.values()
    exact = np.sqrt((jax.jit(jax.jacrev(heads))(x)[:, :, :, 0] ** 2).sum((2, 4))).swapaxes(0, 1)
    assert_allclose(found.weights[0, 1], exact / exact.sum(-1, keepdims=True), atol=0.15)


@long
@pytest.mark.parametrize("attention", ["latent", "delta", "own_call", "stepless"])
def test_a_head_is_off_in_every_kind_of_step_as_if_its_weights_were_zero(attention):
    @aj.models.register_attention("own_call")
    class OwnCall(aj.models.MultiHeadAttention):
        def __call__(self, x, memory=None, mask=None, **options):
            return 2 * super().__call__(x, memory, mask, **options)

    @aj.models.register_attention("stepless")
    class Stepless(aj.models.MultiHeadAttention):
        def qkv(self, x, context):
            q, k, v = super().qkv(x, context)
            return q, k, jnp.cumsum(v, axis=1)

    model = causal(attention=attention, decoder_layers=1, max_length=16)
    off, own = ablation.without_heads(model, [("decoder", 0, 1)]), aj.models.named_weights(model)
    name = "decoder.layers.0.self_attention.output.kernel"
    zeroed = aj.models.with_weights(model, own | {name: own[name].at[8:].set(0)})

    @jax.jit
    def stepped(model):
        return model.step(model.start_from(IDS[:, :-1], IDS[:, :-1] > 0, 1), IDS[:, -1:])[0][:, 0]

    assert_allclose(stepped(off), zeroed(Tokens.padded(IDS))[:, -1], atol=1e-4)
    assert abs(stepped(off) - stepped(model)).max() > 1e-3


def test_a_copy_with_heads_off_is_not_saved(translator, tmp_path):
    with pytest.raises(aj.UserError, match="Save the original"):
        translator.without_heads([("cross", 0, 0)]).save(tmp_path / "export")


@long
def test_each_head_of_a_model_with_several_tasks_can_be_looked_into(multi_task_run):
    model, (text, _) = aj.load(multi_task_run), generated("val", 1)[0]
    logits = model.run(text, task="clauses").logits
    (expected,) = model.classify([text])
    assert_allclose(jax.nn.softmax(logits[0]), [*expected.probabilities.values()], atol=1e-5)
    assert model.logit_lens(text, task="clauses").axes == ("layer", "class")
    guess, masked = model.fill_mask("The [MASK] sleeps.")[0], "The [MASK] sleeps."
    found = model.patch_heads(
        masked, masked, lambda logits: jax.nn.softmax(logits).max(), task="words"
    )
    assert_allclose(found, guess.probability, atol=1e-4)
    at = model.run(masked, task="words").tokens[0].index("<mask>")
    shares = [
        model.head_shares(masked, lambda logits: logits[7], task="words", position=position)
        for position in (None, at, 0)
    ]
    assert (shares[0] == shares[1]).all()
    assert (shares[0] != shares[2]).any()
    with pytest.raises(aj.UserError, match="Choose one with position="):
        model.head_shares(text, lambda logits: logits[7], task="words")
    with pytest.raises(aj.UserError, match="A pair cannot have"):
        model.run((masked, text), task="words")

    first, second = expected.probabilities
    assert_allclose(model.logit_difference(second, first)(logits), logits[:, 1] - logits[:, 0])
    with pytest.raises(aj.UserError, match="2 logits are not of tokens"):
        model.logit_difference(" Hund")(logits)
    assert len(model.logit_lens(text, task="german").labels["token"]) == model.tokenizer.size
    assert model.run(text, task="german").target_tokens == [["<s>"]]


@long
def test_results_draw_themselves_and_what_is_computed_from_them_is_plain(translator):
    found = [
        translator.head_scores("previous", kind="encoder"),
        translator.logit_lens(CLEAN, "Der Hund"),
    ]
    for each in found:
        assert each._repr_png_().startswith(b"\x89PNG")
        assert type(each + 1) is type(each[0]) is np.ndarray
        assert each.T._repr_png_() is None
    assert "Hund" in [text.get_text() for text in found[1].plot().axes[0].texts]


def test_with_nothing_asked_a_tap_leaves_no_trace_in_training_or_decoding(monkeypatch):
    def programs():
        mixture = Mixture(tiny("model.vocab_size=30"))
        batch = {name: task.blank() for name, task in mixture.tasks.items()}
        model, ids = mixture.skeleton, Tokens.padded(IDS)
        loss = jax.make_jaxpr(mixture.objective().losses)
        step = jax.make_jaxpr(lambda model: model.step(model.start(ids, 4), IDS[:, :1])[0])
        found = loss(aj.models.named_weights(model), batch, jax.random.key(0)), step(model)
        return [[equation.primitive for equation in each.eqns] for each in found]

    with_taps = programs()
    monkeypatch.setattr(aj.models.Context, "tap", lambda self, name, x: x)
    monkeypatch.setattr(aj.models.Context, "is_tapped", lambda self, name: False)
    assert programs() == with_taps
