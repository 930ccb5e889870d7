"""A table of pairs that is scored runs the same way as the one that was trained on."""

import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import PAIRS as PARALLEL
from tests.helpers import generated, tiny, write_lines

PAIRS = generated("val", 6)


def table(path, header, *, backwards=False):
    rows = [header.split(), *PAIRS] if header else PAIRS
    return write_lines(path, ["\t".join(row[::-1] if backwards else row) for row in rows])


@pytest.mark.parametrize("columns", [(), (1, 2)])
@pytest.mark.parametrize("header", ["original translation", "en de", "question answer"])
def test_validation_with_its_columns_reversed(tmp_path, header, columns):
    table(tmp_path / "train.tsv", header)
    table(tmp_path / "val.tsv", header, backwards=True)
    assert list(PARALLEL.open(DataConfig(path=tmp_path, columns=columns), "val")) == PAIRS


def test_numbers_may_reverse_what_the_names_say(tmp_path):
    table(tmp_path / "train.tsv", "en de"), table(tmp_path / "val.tsv", "en de")
    pairs = PARALLEL.open(DataConfig(path=tmp_path, columns=[2, 1]), "val")
    assert list(pairs) == [pair[::-1] for pair in PAIRS]


def test_keys_of_json_lines_in_another_order(tmp_path):
    write_lines(tmp_path / "train.jsonl", ['{"q": "dog", "a": "Hund"}'])
    write_lines(tmp_path / "val.jsonl", ['{"a": "Katze", "q": "cat"}'])
    assert list(PARALLEL.open(DataConfig(path=tmp_path, columns=[1, 2]), "val")) == [
        ("cat", "Katze")
    ]


@pytest.mark.parametrize(
    ("header", "message"),
    [("English German", "has no en, but"), ("en text", "has no de, but")],
)
def test_numbers_that_contradict_another_header_are_refused(tmp_path, header, message):
    table(tmp_path / "train.tsv", "en de"), table(tmp_path / "val.tsv", header, backwards=True)
    with pytest.raises(aj.UserError, match=message):
        PARALLEL.open(DataConfig(path=tmp_path, columns=[1, 2]), "val")


def test_a_first_pair_that_both_files_share_is_no_header(tmp_path):
    table(tmp_path / "train.tsv", "Go. Geh!"), table(tmp_path / "val.tsv", "Go. Geh!")
    assert list(PARALLEL.open(DataConfig(path=tmp_path), "val")) == [("Go.", "Geh!"), *PAIRS]


def test_two_bare_words_above_sentences_may_be_either_and_are_refused(tmp_path):
    table(tmp_path / "train.tsv", "dog Hund")
    with pytest.raises(aj.UserError, match=r"columns dog and Hund.* If that row is a pair"):
        PARALLEL.open(DataConfig(path=tmp_path), "train")
    lines = (tmp_path / "train.tsv").read_text().splitlines()
    write_lines(tmp_path / "train.tsv", ["source\ttarget", *lines])
    assert list(PARALLEL.open(DataConfig(path=tmp_path), "train")) == [("dog", "Hund"), *PAIRS]


def test_numbers_that_read_another_header_backwards_are_refused(tmp_path):
    table(tmp_path / "train.tsv", None), table(tmp_path / "val.tsv", "en de", backwards=True)
    with pytest.raises(aj.UserError, match="from de into en"):
        PARALLEL.open(DataConfig(path=tmp_path, columns=[1, 2]), "val")


@pytest.mark.long
def test_a_trained_model_is_evaluated_in_its_own_direction(tmp_path):
    training = table(tmp_path / "train.tsv", "question answer")
    config = tiny(f"data.path={training}", "data.columns=1,2", "train.steps=1")
    model = aj.load(aj.train(config, tmp_path / "run"))
    options = {"beam": 1, "max_length": 2}
    expected = model.evaluate(*zip(*PAIRS, strict=True), **options)
    backwards = table(tmp_path / "test.tsv", "question answer", backwards=True)
    assert model.evaluate_file(backwards, **options) == expected
    training.unlink()
    assert model.evaluate_file(backwards, **options) == expected
    other = table(tmp_path / "b.tsv", "en de", backwards=True)
    with pytest.raises(aj.UserError, match=r"has no question.*--columns"):
        model.evaluate_file(other)
    assert model.evaluate_file(other, columns=["en", "de"], **options) == expected
