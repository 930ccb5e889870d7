"""Which columns of a labelled table are taken, and what its labels mean."""

from collections import Counter

import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import LABELLED
from attn_jax.tasks.encoder.classification import Classification
from tests.helpers import generated, losses_of, shared, tiny, write_lines

TEXTS = [source for source, _ in generated("train", 30)]


@pytest.fixture(scope="module")
def tokenizer():
    return aj.data.tokenizers.train_tokenizer(TEXTS, 320)


def rows(pattern, header=None, count=30):
    fields = (
        {
            "n": n,
            "text": TEXTS[n % 30],
            "premise": TEXTS[n // 3 % 30],
            "mood": ("neg", "pos")[n % 2],
            "stars": n % 5 + 1,
            "topic": ("film", "book", "board game")[n % 3],
            "sorted": ("neg", "pos")[n >= 250],
        }
        for n in range(count)
    )
    return [*filter(None, [header]), *(pattern.format(**each) for each in fields)]


def labelled(labels):
    return [f"{text}\t{labels[n % len(labels)]}" for n, text in enumerate(TEXTS)]


def opened(tmp_path, lines, **keys):
    return LABELLED.open(DataConfig(path=write_lines(tmp_path / "a.txt", lines), **keys), "train")


def config_for(tmp_path, *overrides):
    return tiny("task.kind=classification", f"data.path={tmp_path}", *overrides)


@pytest.fixture
def prepared(tmp_path, tokenizer):
    def prepare(lines, *overrides):
        write_lines(tmp_path / "train.tsv", lines)
        task = Classification("classification", config_for(tmp_path, *overrides))
        task.prepare(tokenizer)
        return task

    return prepare


@pytest.mark.parametrize(
    ("header", "pattern", "label"),
    [
        ("id\trating\treview", "{n}\t{stars}\t{text}", "1"),
        (None, "{n}\t{mood}\t{text}", "neg"),
        (None, "r{n}\t{mood}\t{text}", "neg"),
        (None, "{text}\t{stars}\t{n}", "1"),
        ("id\trating\treview\t", "{n}\t{stars}\t{text}\t", "1"),
        ("id\ttweet\tlabel", "r{n}\t{text}\t{mood}", "neg"),
        ("posted\ttweet\tlabel", "2020-01-02 10:{n:02}\t{text}\t{mood}", "neg"),
        ("weight\ttweet\tlabel", "0.{n}\t{text}\t{mood}", "neg"),
        ("category\ttext\tlabel", "{topic}\t{text}\t{mood}", "neg"),
        ("language\ttext\tsentiment", "en\t{text}\t{mood}", "neg"),
    ],
)
def test_ids_and_other_facts_are_neither_label_nor_text(tmp_path, header, pattern, label):
    assert next(iter(opened(tmp_path, rows(pattern, header)))) == (TEXTS[0], label)


def test_a_premise_that_repeats_is_still_a_text(tmp_path):
    split = opened(tmp_path, rows("{premise}\t{text}\t{mood}"))
    assert list(split)[1] == (TEXTS[0], TEXTS[1], "pos")


@pytest.mark.parametrize(
    ("header", "pattern", "message"),
    [
        ("category\ttext\tsentiment", "{topic}\t{text}\t{mood}", "=category or .*=sentiment"),
        ("category\ttext\tstars", "{topic}\t{text}\t{stars}", "=category or .*=stars"),
        ("category\ttext\tmood", "{topic}\t{text}\t{sorted}", "=category or .*=mood"),
        (None, "{stars}\t{mood}\t{text}", "data.label=1 or data.label=2"),
        ("author\ttweet\tlabel", "ann\t{text}\t{mood}", "author or tweet.*data.columns"),
        ("topic\ttweet\tlabel", "{topic}\t{text}\t{mood}", "topic or tweet.*data.columns"),
        ("What did you think?\tMood", "{text}\t{mood}", "have a header"),
    ],
)
def test_where_two_readings_are_possible_both_are_named(tmp_path, header, pattern, message):
    with pytest.raises(aj.UserError, match=message):
        opened(tmp_path, rows(pattern, header, count=300))


def test_the_columns_are_said_once(prepared, tmp_path, capsys):
    write_lines(tmp_path / "val.tsv", labelled(["1", "2", "-"]))
    task = prepared(rows("{n}\t{stars}\t{text}", "id\trating\treview"))
    task.check_split("val"), task.check_split("val")
    said = capsys.readouterr().err
    assert (
        said.count("text from column review, labels from column rating. Not used: column id") == 1
    )
    assert said.count("val.tsv: text from column 1, labels from column 2.") == 1
    assert said.count("val.tsv: left out 10 row(s) marked '-'") == 1


@pytest.mark.parametrize(
    "lines",
    [
        ["Fine\tpos", "Bad\tneg"],
        ["7\tpos\tFine", "8\tneg\tBad"],
        ["pos\tFine"],
        ["text\tsentiment\tshop", "Fine\tpos\ta", "Bad\tneg\ta"],
        ["Fine\tpos", *labelled(["neg"])],
    ],
)
def test_a_file_to_score_needs_no_label_that_repeats(tmp_path, lines):
    write_lines(tmp_path / "val.tsv", lines)
    split = LABELLED.open(DataConfig(path=tmp_path), "val", ("neg", "pos"))
    assert next(iter(split)) == ("Fine", "pos")


@pytest.mark.parametrize("keys", [{}, {"columns": [1, 2], "label": "3"}])
def test_validation_follows_the_names_of_the_training_columns(tmp_path, keys):
    write_lines(tmp_path / "train.tsv", rows("{premise}\t{text}\t{mood}", "claim\treply\tlabel"))
    write_lines(tmp_path / "val.tsv", ["label\tReply\tclaim", "pos\tNo way.\tIt is."])
    split = LABELLED.open(DataConfig(path=tmp_path, **keys), "val")
    assert list(split) == [("It is.", "No way.", "pos")]


@pytest.mark.parametrize(
    ("spelled", "labels", "examples"),
    [
        (["0", "1", "1.0", "+1", "1"], ("0", "1"), 30),
        (["-1", "+1"], ("+1", "-1"), 30),
        (["10", "9", "2"], ("2", "9", "10"), 30),
        (["-1", "0", "1"], ("-1", "0", "1"), 30),
        (["3.5", "4", "4.5"], ("3.5", "4", "4.5"), 30),
        (["+", "-"], ("+", "-"), 30),
        (["sûr", "su\u0302r", "Sûr", "non"], ("non", "sûr"), 30),
        (["yes", "no", "-"], ("no", "yes"), 20),
        (["yes", "no", "-1"], ("no", "yes"), 20),
        (["0", "1", "N/A"], ("0", "1"), 20),
    ],
)
def test_the_classes_of_a_training_file(prepared, spelled, labels, examples):
    task = prepared(labelled(spelled))
    assert (task.settings.labels, len(task._labels)) == (labels, examples)


def test_a_row_of_totals_does_not_pass_unsaid(prepared, capsys):
    prepared([*labelled(["1", "2"]), "\t45"])
    said = capsys.readouterr().err
    assert "1 label(s) have one row only, such as '45'" in said
    assert "1 of the examples have no text" in said


def test_whatever_task_labels_names_is_a_class(prepared):
    task = prepared(labelled(["1.1", "1.10", "-"]), "task.labels=-,1.10,1.1")
    assert task._labels[:3].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("labels", "spelled", "classes"),
    [
        ("+1,-1", ["-1", "1"], [1, 0]),
        ("0,1", ["1.0", "0.0"], [1, 0]),
        ("neg,pos", ["1", "0.0"], [1, 0]),
    ],
)
def test_equal_numbers_are_one_label(prepared, labels, spelled, classes):
    assert prepared(labelled(spelled), f"task.labels={labels}")._labels[:2].tolist() == classes


@pytest.mark.parametrize(
    ("labels", "spelled", "unknown"),
    [("+1,-1", ["0", "1"], "0"), ("neg,pos", ["-1", "1"], "-1"), ("0,1", ["0", "-1"], "-1")],
)
def test_a_number_among_numbers_is_no_place_and_no_mark(prepared, labels, spelled, unknown):
    with pytest.raises(aj.UserError, match=f"has the label '{unknown}'"):
        prepared(labelled(spelled), f"task.labels={labels}")


TAGGED = ["We\tPRON", "saw\tVERB", "Rome\tPROPN", ".\tPUNCT", ""] * 4


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (labelled(["0.2", "3.8", "4.25"]), "look like scores.*task.labels"),
        (labelled(["0,2", "3,8", "4,25", "-"]), "look like scores"),
        (rows("{n}\t{text}\t{n}.{n}"), "look like scores"),
        (rows("{text}\tr{n}", "text\tlabel"), "30 rows.*ids or texts.*data.label"),
        (rows("{n}\t{text}"), "ids or texts"),
        ([*labelled(["0", "1"]), "text\tlabel"], "'label' in one row"),
        (["We\tO", "saw\tO", "Rome\tB-LOC", "\t", "Go\tO"], "CoNLL"),
        (["-DOCSTART- -X- O", "", '" PUNCT O', "Rome NNP B-LOC", "fell VBD O"], "CoNLL"),
        (TAGGED, "CoNLL.*task.labels"),
    ],
)
def test_what_has_no_classes_is_refused_as_what_it_is(prepared, lines, message):
    with pytest.raises(aj.UserError, match=message):
        prepared(lines)


def test_single_words_can_be_classified(prepared):
    lexicon = [line for n in range(9) for line in (f"good{'o' * n}\tpos", f"{'b' * n}ad\tneg", "")]
    assert prepared(lexicon).settings.labels == ("neg", "pos")
    assert len(prepared(TAGGED, "task.labels=PRON,VERB,PROPN,PUNCT")._labels) == 16


def test_real_files():
    sst2 = LABELLED.open(DataConfig(path=shared("sst2")), "val")
    assert Counter(label for _, label in sst2) == {"0": 428, "1": 444}
    with pytest.raises(aj.UserError, match="CoNLL"):
        LABELLED.open(DataConfig(path=shared("wnut17") / "train.conll"), "train")


@pytest.mark.long
def test_a_run_goes_on_with_the_classes_and_columns_that_it_began_with(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    lines = [f"r{n}\t{line}" for n, line in enumerate(labelled(["0", "1", "1.0", "-"]))]
    write_lines(data / "train.tsv", ["id\ttweet\tlabel", *lines])
    columns = "data.columns=id,tweet"
    aj.train(config_for(data, "train.steps=2", "task.labels=-,0,1,1.0", columns), run)
    with pytest.raises(aj.UserError, match=r"data\.columns and data\.label"):
        aj.train(config_for(data, "train.steps=4", "data.columns=tweet"), run)
    aj.train(config_for(data, "train.steps=4"), run)
    assert losses_of(run)[-1][0] == 4
    assert aj.load(run).config.task.labels == ("-", "0", "1", "1.0")


def test_unlabelled_rows_are_not_scored(multi_task_run, tmp_path):
    file = write_lines(tmp_path / "a.tsv", labelled(["simple", "complex", "-1"]))
    assert aj.load(multi_task_run).evaluate_file(file, task="clauses")["sentences"] == 20
