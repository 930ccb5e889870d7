"""Mixed corpora, leaks into validation, placeholders, samples, and long documents."""

import collections
import dataclasses

import hypothesis
import numpy as np
import pytest
import sacrebleu
from hypothesis import strategies as st

import attn_jax as aj
from attn_jax.config.schema import replace_keys
from attn_jax.data.examples import placeholders
from attn_jax.data.examples.glossary import word_spans
from attn_jax.inference import parts, terms
from attn_jax.inference.alignment import Question, aligned
from attn_jax.tasks.mixture import Mixture
from tests.helpers import generated, tiny, write_lines

long = pytest.mark.long
PAIRS = list(dict.fromkeys(generated("train", 400)))
MARKS = [
    "<b>",
    "</b>",
    "<br/>",
    '<a href="x. Y">',
    "</a>",
    "{name}",
    "{0}",
    "{}",
    "%s",
    "%d",
    "%(n)s",
    "{{ a }}",
]


def table(path, pairs):
    return write_lines(path, ["source\ttarget", *map("\t".join, pairs)])


def prepared(folder, *keys):
    mixture = Mixture(tiny("data.corpus=none", f"data.path={folder}", "data.row_length=64", *keys))
    return mixture.prepared(mixture.make_tokenizer())


def sources_of(mixture, rows):
    (task,) = mixture.tasks.values()
    tokens, tokenizer = (
        task.batch(np.arange(rows or task.rows_per_epoch())).source,
        mixture.make_tokenizer(),
    )
    rows = zip(tokens.ids, tokens.segments, strict=True)
    return [
        tokenizer.decode(ids[own == n].tolist())
        for ids, own in rows
        for n in range(1, own.max() + 1)
    ]


def test_a_small_corpus_gets_its_share_of_the_pairs(tmp_path):
    table(tmp_path / "large" / "train.tsv", PAIRS[:300])
    mine = table(tmp_path / "mine.tsv", [(f"Mine: {en}", de) for en, de in PAIRS[300:310]])
    drawn = sources_of(prepared(tmp_path / "large", f"data.mix={mine}:0.3"), 1024)
    assert np.mean([text.startswith("Mine") for text in drawn]) == pytest.approx(0.3, abs=0.01)
    with pytest.raises(aj.UserError, match=r"add up to 1.1\. Keep them below 1"):
        tiny("data.mix=a:0.5,b:0.6")


def test_pairs_that_are_scored_are_left_out_of_training_and_repeats_are_counted(tmp_path, capfd):
    own, held_out = PAIRS[:40], PAIRS[40:43]
    leaked = [held_out[0], held_out[0], tuple(text.upper() for text in held_out[1])]
    table(tmp_path / "train.tsv", [*own, *leaked, own[0], ("Same.", "Same.")])
    table(tmp_path / "val.tsv", held_out)
    found = sources_of(prepared(tmp_path), None)
    assert collections.Counter(found) == collections.Counter(
        [*(en for en, _ in own), own[0][0], "Same."]
    )
    said = capfd.readouterr().err
    assert "2 pair(s) repeat an earlier one and 1 pair(s) have their source as their target" in said
    assert "3 pair(s) are also in the validation or test data" in said


def test_where_validation_has_every_pair_they_are_learned_and_not_scored(tmp_path):
    table(tmp_path / "train.tsv", PAIRS[:4] * 2)
    table(tmp_path / "val.tsv", PAIRS[:4])
    mixture = prepared(tmp_path, "data.test=none")
    assert (len(sources_of(mixture, None)), mixture.validated) == (8, [])
    with pytest.raises(aj.UserError, match="Every pair of"):
        prepared(tmp_path, "data.test=val")


def test_a_run_whose_targets_drop_their_tags_does_not_have_them_put_back(tmp_path):
    table(tmp_path / "train.tsv", [(f"<formal> {en}", de) for en, de in PAIRS[:40]])
    assert prepared(tmp_path).config.decode.placeholders is False


@pytest.mark.parametrize(
    "text", ["5 < 6 > 4", "50%discount, or 100%s", "a {b c} d", "20% in all", "<3 you>"]
)
def test_ordinary_text_has_no_placeholder(text):
    assert placeholders.found_in(text) == []


def test_a_placeholder_may_touch_a_script_without_spaces():
    assert placeholders.are_kept("Found %d files, %s.", "找到%d个文件，%s님")


def test_only_a_name_that_says_so_stands_for_a_number():
    plain, _ = placeholders.taken_out("{country} {account} {file_count} {numFiles} %(n)s %d")
    assert plain == "Tom Anna 3 4 5 6"


@pytest.mark.long
def test_a_glossary_does_not_reach_into_placeholders(translator):
    text = 'The {dog} sees <a href="dog.html">the cat</a>.'
    assert translator.translate([text], glossary={"dog": "Katze"}) == translator.translate([text])


def test_a_model_of_an_earlier_release_keeps_placeholders_only_if_asked(translator):
    def keeps(edition, **given):
        (task,) = Mixture(replace_keys(translator.config, "data", edition=edition)).tasks.values()
        return task.request(translator.tokenizer, **given).placeholders

    assert (keeps(2), keeps(1), keeps(1, placeholders=True)) == (True, False, True)


@hypothesis.given(
    st.lists(st.sampled_from([*MARKS, "dog ", " a", ".", "猫"]), min_size=1, max_size=8), st.data()
)
def test_whatever_the_alignment_says_each_placeholder_comes_out_once(pieces, data):
    source, output = "".join(pieces), "Ein Hund, der %s sieht."
    plain, marks = placeholders.taken_out(source)
    spans = st.sampled_from([*word_spans(output), (0, 0), (4, 4), (4, 13)])
    found = placeholders.put_back(plain, marks, output, [data.draw(spans) for _ in marks])
    assert placeholders.are_kept(source, found)


def test_tags_go_round_their_words_and_a_placeholder_takes_its_stand_ins_place():
    plain, marks = placeholders.taken_out("<p>{name} has <b>seen</b> %d dogs.</p>")
    assert plain == "Tom has seen 3 dogs."
    places = [(0, 26), (0, 3), (19, 26), (19, 26), (8, 12), (0, 26)]
    found = placeholders.put_back(plain, marks, "Tim hat drei Hunde gesehen.", places)
    assert found == "<p>{name} hat %d Hunde <b>gesehen</b>.</p>"


def test_a_term_takes_the_place_of_the_models_word_or_goes_where_it_had_none():
    found = terms.replaced(
        "Ein Hund rennt heim.", [(4, 8), (15, 15), (4, 8)], ["Köter", "flink", "Tier"]
    )
    assert found == "Ein Köter Tier rennt flink heim."


def test_a_word_is_aligned_with_its_translation_which_a_tag_then_goes_round(translator):
    (task,), source, output = (
        translator.tasks.values(),
        "The dog sees a cat.",
        "Der Hund sieht eine Katze.",
    )
    asked = [Question(source, output, [(4, 7), (15, 18)])]
    (found,) = aligned(translator.predictor, asked, task.request(translator.tokenizer))
    assert [output[start:end].split()[-1] for start, end in found] == ["Hund", "Katze"]


@long
def test_every_placeholder_survives_and_other_lines_are_unchanged(translator):
    rng, plain, marked = np.random.default_rng(0), [en for en, _ in generated("val", 200)], []
    for words in map(str.split, plain):
        first, second = rng.choice(len(words), 2, replace=False)
        words[first] = rng.choice(["<b>{}</b>", '<a href="x">{}</a>', "<br/>{}", "{}"]).format(
            words[first]
        )
        words[second] = rng.choice(MARKS[5:])
        marked.append(" ".join(words))
    found = translator.translate([*marked, *plain, "{name}"])
    assert all(map(placeholders.are_kept, marked, found))
    assert found[200:] == [*translator.translate(plain, placeholders=False), "{name}"]


@long
def test_minimum_bayes_risk_picks_the_sample_that_is_most_like_the_rest(translator):
    texts, options = [en for en, _ in generated("val", 4)], {"temperature": 1.5, "seed": 3}
    samples = [[each.text for each in own] for own in translator.n_best(texts, 8, **options)]
    assert all(len(own) == 8 and len(set(own)) > 1 for own in samples)
    for own, (best,) in zip(samples, translator.n_best(texts, 1, mbr=8, **options), strict=True):
        scores = {a: np.mean([sacrebleu.sentence_chrf(a, [b]).score for b in own]) for a in own}
        assert best.score == pytest.approx(scores[best.text]) == max(scores.values())


def test_a_long_document_is_summarised_in_even_parts_that_leave_nothing_out(translator):
    config = aj.config.schema.replace_keys(translator.config, "model", max_length=64)
    config = aj.config.schema.replace_keys(config, "task", metric="rouge")
    config = aj.config.schema.replace_keys(config, "decode", split_sentences=False)
    (task,), predictor = (
        Mixture(config).tasks.values(),
        dataclasses.replace(translator.predictor, config=config),
    )
    document = " ".join(en for en, _ in PAIRS[:30]) + " dog" * 70
    found = parts.parts_of(predictor, document, task.whole_request(predictor))
    assert " ".join(found) == document
    assert max(map(len, translator.tokenizer.encode(found))) < config.data.row_length
    assert parts.parts_of(predictor, PAIRS[0][0], task.whole_request(predictor)) == [PAIRS[0][0]]
    told = dataclasses.replace(predictor, told_to_cut=True)
    assert parts.parts_of(told, document, task.whole_request(told)) == [document]
