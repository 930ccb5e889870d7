import itertools
import math

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config.schema import replace_keys
from attn_jax.tasks.metrics.bleu import corpus_scores
from tests.helpers import generated

SOURCES, REFERENCES = map(list, zip(*generated("test", 12), strict=True))


@pytest.mark.long
@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 4}])
def test_a_sentence_alone_and_among_longer_ones_is_translated_alike(translator, options):
    long = " ".join(SOURCES[:4])
    together = translator.translate([*SOURCES, long], split_sentences=False, **options)
    assert together[:12] == [translator.translate([source], **options)[0] for source in SOURCES]


def test_blank_lines_stay_in_place_and_no_other_is_empty(tiny_run):
    outputs = aj.load(tiny_run).translate(["", "A dog.", " \t", "🙂"], max_length=5)
    assert [bool(output.strip()) for output in outputs] == [False, True, False, True]


def test_n_best_scores_are_the_models_own_with_the_penalty(translator):
    (candidates,) = translator.n_best(SOURCES[:1], 3, length_penalty=0.6)
    texts, scores = zip(*candidates, strict=True)
    assert len(set(texts)) == 3
    lengths = [len(ids) + 1 for ids in translator.tokenizer.encode(texts)]
    expected = [
        p / n**0.6 for p, n in zip(translator.score(SOURCES[:1] * 3, texts), lengths, strict=True)
    ]
    assert list(scores) == pytest.approx(sorted(expected, reverse=True), abs=1e-4)


def test_samples_follow_the_seed_and_not_the_batch(translator):
    def sample(**options):
        return translator.translate(SOURCES[:1] * 4, temperature=1.5, **options)

    assert len(set(sample())) > 1
    assert sample() == sample(batch_size=1) != sample(seed=1)


def test_perplexity_is_per_target_token(translator):
    tokens = sum(len(ids) + 1 for ids in translator.tokenizer.encode(REFERENCES))
    expected = math.exp(-sum(translator.score(SOURCES, REFERENCES)) / tokens)
    assert translator.evaluate(SOURCES, REFERENCES, beam=1)["perplexity"] == pytest.approx(expected)


def test_chinese_references_get_their_tokenizer():
    assert "tok:zh" in corpus_scores(["我爱我的祖国"], ["我爱我的祖国。"])["signature"]


def test_an_export_translates_the_same_and_overwrites_nothing(translator, tmp_path):
    translator.save(tmp_path / "model")
    assert aj.load(tmp_path / "model").translate(SOURCES) == translator.translate(SOURCES)
    with pytest.raises(aj.UserError, match="already exists"):
        translator.save(tmp_path / "model")


def test_mistakes(translator, tmp_path):
    with pytest.raises(aj.UserError, match="cannot classify"):
        translator.classify(["A dog."])
    with pytest.raises(aj.UserError, match="below 1025"):
        translator.translate(["A dog."], beam=10**6)
    with pytest.raises(TypeError, match="Did you mean beam"):
        translator.translate(["A dog."], beams=2)
    with pytest.raises(aj.UserError, match="does not exist"):
        aj.load(tmp_path / "typo")


def test_an_export_into_a_link_to_an_empty_folder_arrives(translator, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "empty")
    translator.save(tmp_path / "link")
    assert (tmp_path / "empty" / "model.safetensors").exists()


@pytest.mark.long
@pytest.mark.parametrize("beam", [1, 4])
def test_a_shortlist_limits_the_tokens_and_otherwise_changes_nothing(translator, beam):
    plain = translator.translate(SOURCES, beam=beam)
    assert translator.with_shortlist(plain).translate(SOURCES, beam=beam)[:3] == plain[:3]
    few = translator.with_shortlist(plain[:1]).translate(SOURCES, beam=beam)
    assert set(" ".join(few).replace(".", " ").replace(",", " ").split()) <= set(
        plain[0].replace(".", " ").replace(",", " ").split()
    )
    assert few != plain


def test_a_paragraph_is_translated_sentence_by_sentence_on_its_own_line(translator):
    each = translator.translate(SOURCES[:4])
    paragraphs = ["  ".join(SOURCES[:3]), " ", SOURCES[3]]
    assert translator.translate(paragraphs) == [" ".join(each[:3]), "", each[3]]
    assert translator.predict(paragraphs[:1]) == [" ".join(each[:3])]
    assert translator.translate(paragraphs[0], split_sentences=False) != [" ".join(each[:3])]


def test_the_n_best_of_a_paragraph_are_the_best_choices_for_its_sentences(translator):
    choices = itertools.product(*translator.n_best(SOURCES[:3], 3))
    best = sorted(choices, key=lambda own: -sum(each.score for each in own))[:3]
    (found,) = translator.n_best(" ".join(SOURCES[:3]), 3)
    assert [each.text for each in found] == [" ".join(each.text for each in own) for own in best]


def test_attention_to_a_paragraph_is_that_to_each_of_its_sentences(translator):
    whole, first, second = map(translator.attention, [" ".join(SOURCES[:2]), *SOURCES[:2]])
    assert whole.output == f"{first.output} {second.output}"
    queries, keys = first.cross.weights.shape[2:]
    np.testing.assert_allclose(
        whole.cross.weights[..., queries:, keys:], second.cross.weights, atol=1e-5
    )
    assert not whole.cross.weights[..., :queries, keys:].any()


def test_a_config_that_samples_is_followed_unless_a_call_searches(trained_run, translator):
    model, texts = aj.load(trained_run), SOURCES[:1] * 4
    model.config = replace_keys(model.config, "decode", temperature=1.5)
    assert model.translate(texts, seed=1) == translator.translate(texts, temperature=1.5, seed=1)
    for beam in (1, 4):
        assert model.translate(texts, beam=beam) == translator.translate(texts, beam=beam)
    assert model.evaluate(SOURCES, REFERENCES) == translator.evaluate(SOURCES, REFERENCES)


def test_a_stream_is_sampled_as_one_list(translator):
    texts = SOURCES[:1] * 4
    groups = translator.translate_groups([texts[:2], texts[2:]], temperature=1.5)
    found = [best.text for group in groups for best, *_ in group]
    assert found == translator.translate(texts, temperature=1.5)
