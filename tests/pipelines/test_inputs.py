"""What a `Pipeline` is given, by mistake or to change it."""

import dataclasses

import jax
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config.schema import replace_keys
from attn_jax.inference import translating
from tests.helpers import generated, tiny, write_lines

TEXTS = [source for source, _ in generated("val", 3)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.translate({"text": TEXTS}), "texts must be a list of strings, not the dict"),
        (lambda m: m.embed([{"text": "a"}]), r"texts\[0\] must be a string.*column"),
        (lambda m: m.translate(["a", None]), r"texts\[1\].*None"),
        (lambda m: m.generate([b"a"]), r"prompts\[0\].*bytes"),
        (lambda m: m.embed([("a", float("nan"))]), r"texts\[0\].*nan"),
        (lambda m: next(m.translate_groups(["a sentence"])), r"groups\[0\] must be a list"),
        (lambda m: m.evaluate(["a"], [["b", 3]]), r"references\[0\]\[1\]"),
        (lambda m: m.with_shortlist({"de": TEXTS}), "not the dict"),
        (lambda m: m.attention({"text": "a"}), "text must be a string"),
        (lambda m: m.translate("a", beam=2, length_penalty=1e9), "from -10 to 10"),
        (lambda m: m.embed("a", task="typo"), "no task 'typo'"),
        (lambda m: m.embed("a", too_long="skip"), 'too_long is "cut"'),
        (lambda m: m.translate("a", seed=1), "seed is for sampling"),
        (lambda m: m.translate("a", beam=1, length_penalty=2), "Greedy search has no length"),
        (lambda m: m.translate("a", top_k=2, length_penalty=2), "no beam or length penalty"),
        (lambda m: m.translate("a", min_length=9, max_length=3), "9 is over max_length=3"),
        (lambda m: m.attention("a", "b", beam=2), "no use for beam"),
    ],
)
def test_what_is_no_text_or_would_not_be_read_is_refused_by_name(translator, call, message):
    with pytest.raises(aj.UserError, match=message):
        call(translator)


@pytest.mark.long
def test_a_tiny_temperature_is_greedy_and_a_huge_one_is_not(translator):
    assert translator.translate(TEXTS, temperature=1e-40) == translator.translate(TEXTS, beam=1)
    (noise,) = translator.translate(TEXTS[0], temperature=1e40, max_length=20)
    assert len(set(noise)) > 10


def test_a_replaced_model_weight_or_config_is_used_and_saved(trained_run, tmp_path):
    model = aj.load(trained_run)
    before, original = model.score(TEXTS, TEXTS), model.model
    model.model = jax.tree.map(lambda weight: np.asarray(weight) / 2, original)
    halved = model.score(TEXTS, TEXTS)
    assert halved != pytest.approx(before, rel=0.01)
    model.save(tmp_path / "halved")
    assert aj.load(tmp_path / "halved").score(TEXTS, TEXTS) == pytest.approx(halved)
    model.model.embedding.table.set_value(original.embedding.table[...])
    assert model.score(TEXTS, TEXTS) != pytest.approx(halved, rel=0.01)
    model.config = replace_keys(model.config, "decode", max_length=1, beam=1)
    assert all(" " not in text for text in model.translate(TEXTS))
    model.config = dataclasses.replace(model.config, model=tiny().model)
    with pytest.raises(aj.UserError, match="only describes"):
        model.translate(TEXTS)


def test_each_sentence_gets_the_language_tag(translator, monkeypatch):
    encode, seen = translating.encode_side, []
    monkeypatch.setattr(
        translating,
        "encode_side",
        lambda p, texts, **more: seen.extend(texts) or encode(p, texts, **more),
    )
    translator.translate(">>fr<< The dog sleeps. A cat sings.")
    assert seen == [">>fr<< The dog sleeps.", ">>fr<< A cat sings."]


@pytest.mark.long
def test_special_tokens_in_files_are_read_when_asked_and_else_named(tmp_path, capsys):
    write_lines(tmp_path / "train.en", ["a <mask> b"] * 40)
    write_lines(tmp_path / "train.de", ["<mask> c"] * 40)
    learning = (f"data.path={tmp_path}", "train.steps=60", "optimizer.learning_rate=0.03")
    aj.runner.opening.prepare_data(tiny(*learning))
    assert "40 of the first 20,000 pairs" in capsys.readouterr().err
    model = aj.load(aj.train(tiny(*learning, "data.special_tokens=true"), tmp_path / "run"))
    assert model.tokenizer.mask in model.tokenizer.encode_prompts(["a <mask> b"])[0]
    assert model.translate("a <mask> b", beam=1) == ["<mask> c"]
    assert "spell" not in capsys.readouterr().err
