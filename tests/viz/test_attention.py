import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.models import Tokens
from attn_jax.models.context import Watcher, watched
from attn_jax.viz import AttentionMap, words
from tests.helpers import generated, small_model, tiny, transformers
from tests.pretrained.test_families import TEXTS, saved


def eager(folder, kind):
    return kind.from_pretrained(folder, attn_implementation="eager").eval().requires_grad_(False)


def test_berts_weights_equal_those_of_transformers(tmp_path):
    _, tokenizer = saved(tmp_path, "bert-masked_lm")
    batch = tokenizer(*TEXTS[:2], return_tensors="pt")
    expected = eager(tmp_path, transformers.BertForMaskedLM)(
        **batch, output_attentions=True
    ).attentions
    found = aj.load(tmp_path).attention(tuple(TEXTS[:2])).encoder
    assert_allclose(found.weights, np.concatenate(expected), atol=1e-4)
    assert found.keys == batch.tokens()
    seen = aj.load(tmp_path).attention(tuple(TEXTS[:2]))
    assert (seen.text, seen.model_name) == (tuple(TEXTS[:2]), tmp_path.name)


def test_t5s_weights_equal_those_of_transformers(tmp_path):
    _, tokenizer = saved(tmp_path, "t5-translation")
    batch = tokenizer(TEXTS[0], text_target=TEXTS[1], return_tensors="pt")
    expected = eager(tmp_path, transformers.T5ForConditionalGeneration)(
        **batch, output_attentions=True
    )
    found = aj.load(tmp_path).attention(TEXTS[0], TEXTS[1])
    for kind in ("encoder", "decoder", "cross"):
        assert_allclose(
            getattr(found, kind).weights, np.concatenate(expected[f"{kind}_attentions"]), atol=1e-4
        )


def test_asking_changes_no_output_and_not_asking_computes_nothing_more():
    model, tokens = small_model(), Tokens.padded(np.arange(10).reshape(2, 5))
    watcher = Watcher(read=["*.weights"])
    assert (watched(model, watcher).encode(tokens) == model.encode(tokens)).all()
    assert [each.shape for each in watcher.activations.values()] == [(2, 2, 5, 5)] * 2
    assert str(jax.make_jaxpr(model.encode)(tokens)).count("name=softmax") == 2


def test_the_weights_are_of_the_models_own_translation(translator):
    (source, _), *_ = generated("test")
    found = translator.attention(source)
    assert [found.output] == translator.translate([source])
    assert_allclose(found.cross.weights, translator.attention(source, found.output).cross.weights)
    assert_allclose(found.merge_words().cross.weights.sum(-1), 1, atol=1e-5)
    assert (np.triu(found.decoder.weights, 1) == 0).all()


def test_a_model_is_named_with_what_sets_it_apart(tiny_run, tmp_path):
    model = aj.load(shutil.copytree(tiny_run, tmp_path / "plain" / "seed-0"), checkpoint="last")
    model = model.with_shortlist("Ein Hund.").without_heads([("cross", 0, 0)]).without_heads([])
    name = model.attention("A dog.", "Ein Hund.").model_name
    assert name == "plain/seed-0, checkpoint last, some heads off"


def test_entropy_distance_and_alignment():
    previous = np.eye(4)[[0, 0, 1, 2]]
    found = AttentionMap(
        np.stack([previous, np.full((4, 4), 0.25)])[None],
        ["▁A", "▁b", "c", "</s>"],
        ["▁x", "▁y", "z", "</s>"],
    )
    assert_allclose(found.entropy(), [[0, np.log(4)]], atol=1e-6)
    assert_allclose(found.mean_distance(), [[0.75, 1.25]])
    assert found.merge_words().weights[0, 0].tolist() == [[1, 0, 0], [0.5, 0.5, 0], [0, 1, 0]]
    assert aj.viz.Attention(cross=found).alignment() == [("A", "x"), ("bc", "yz")]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["[CLS]", "snow", "##man", "!", "我", "爱"], ["[CLS]", "snowman", "!", "我", "爱"]),
        (["<s>", "Gr", "Ã¼", "n", "Ġist", "Ġä½", "ł"], ["<s>", "Grün", "ist", "你"]),
        (
            ["▁", "<0xE4>", "<0xBD>", "<0xA0>", "<0xE5>", "<0xA5>", "<0xBD>", "▁a", "b"],
            ["你", "好", "ab"],
        ),
    ],
)
def test_subwords_become_words(tokens, expected):
    assert words.read(tokens).words == expected


def test_a_head_that_is_off_has_no_effect_on_the_output(translator):
    sources, targets = zip(*generated("test", 8), strict=True)

    def loss(model):
        return -np.mean(model.score(sources, targets))

    deaf = translator.without_heads([("cross", 0, head) for head in range(4)])
    assert len(set(deaf.translate(sources, beam=1, max_length=6))) == 1
    effects = translator.head_effects(loss, "cross")
    assert effects.shape == (1, 4)
    assert effects[0, 2] == pytest.approx(
        loss(translator.without_heads([("cross", 0, 2)])) - loss(translator)
    )
    assert 0 < effects.max() < loss(deaf) - loss(translator)


@pytest.mark.long
def test_an_attention_function_of_ones_own_is_trained_decoded_and_shown(tmp_path):
    @aj.models.register_attention("by_distance")
    def by_distance(q, k, v, mask, *, bias, scale):
        distance = abs(np.arange(q.shape[-3])[:, None] - np.arange(k.shape[-3]))
        return aj.attention(q, k, v, mask, scale=0.0, bias=-np.log(2) * distance)

    # In a packed row, its cross-attention depends on where the two texts lie.
    keys = ("model.attention=by_distance", "model.allow_failing=isolation", "train.steps=2")
    model = aj.load(aj.train(tiny(*keys), tmp_path))
    weights = model.attention("A dog sleeps.", max_length=4).cross.weights
    halving = 0.5 ** abs(np.arange(weights.shape[-2])[:, None] - np.arange(weights.shape[-1]))
    expected = halving / halving.sum(axis=-1, keepdims=True)
    assert_allclose(weights, np.broadcast_to(expected, weights.shape), atol=1e-6)
