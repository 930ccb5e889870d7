"""Tables that were once misread in silence, and the names that a run keeps."""

import dataclasses
import json
import math

import pandas as pd
import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import (
    DOCUMENTS,
    LABELLED,
    LINES,
    MULTI_LABELLED,
    PAIRS,
    SCORED,
    TAGGED,
    TEXT_PAIRS,
)
from attn_jax.data.examples.glossary import read_glossary
from attn_jax.data.examples.labels import classes_of, count_labels, find_labels, notes_on
from attn_jax.data.files import memory
from attn_jax.data.files.tags import entities, mark_entities
from tests.helpers import generated, tiny, write_lines

SENTENCES = generated("train", 12)
TEXTS = [source.replace(",", "") for source, _ in SENTENCES]


@pytest.fixture
def opened(tmp_path):
    def split(roles, name, lines, **keys):
        lines = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        return roles.open(DataConfig(path=write_lines(tmp_path / name, lines), **keys), "train")

    return split


def table(header, *columns):
    rows = ([text, *(c[n % len(c)] for c in columns)] for n, text in enumerate(TEXTS))
    return [header, *(",".join(map(str, row)) for row in rows)]


def labels_of(split):
    return find_labels(count_labels(split, None), split, guessed=False)


def test_the_columns_are_the_keys_of_all_rows(opened):
    rows = [{"text": "x", "year": 2000}] * 300 + [{"text": "y", "year": 2001, "score": 0.25}]
    *blank, last = opened(SCORED, "a.jsonl", rows)
    assert last == ("y", 0.25)
    assert all(math.isnan(score) for _, score in blank)
    assert next(iter(opened(SCORED, "a.jsonl", rows, edition=1))) == ("x", 2000)


def test_a_column_that_is_blank_for_long_is_a_label(opened):
    lines = ["text,a,b,c", *(f"Text {n}.,{n % 2},1,{'1' * (n > 249)}" for n in range(260))]
    assert list(opened(MULTI_LABELLED, "a.csv", lines))[-1] == ("Text 259.", ("a", "b", "c"))
    assert list(opened(MULTI_LABELLED, "a.csv", lines, edition=1))[-1][1] == ("a", "b")


def test_lists_in_cells_as_numpy_and_pandas_write_them(opened, tmp_path):
    assert list(opened(MULTI_LABELLED, "a.csv", ["text,labels", "So.,['a' 'b']"])) == [
        ("So.", ("a", "b"))
    ]
    pd.DataFrame({"tokens": [["Ann", "ran"]], "tags": [["B-PER", "O"]]}).to_csv(tmp_path / "b.csv")
    ((words, tags, _),) = TAGGED.open_file(tmp_path / "b.csv", DataConfig())
    assert (words, tags) == (["Ann", "ran"], ["B-PER", "O"])


def test_two_marks_are_one_label_each(opened):
    rows = [{"text": "x", "labels": [0, 1]}, {"text": "y", "labels": [1, 0]}]
    assert list(opened(MULTI_LABELLED, "a.jsonl", rows)) == [("x", ("1",)), ("y", ("0",))]


@pytest.mark.parametrize("source", ["memory", "parquet", "arrow"])
def test_a_class_label_gives_its_names_in_their_order(tmp_path, source):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"text": ["x", "y", "z"], "label": [1, -1, 0]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["pos", "neg"]))
    data = DataConfig(path=tmp_path)
    if source == "memory":
        data = memory.stored({"train": dataset}, data)
    elif source == "parquet":
        dataset.to_parquet(tmp_path / "train.parquet")
    else:
        dataset.save_to_disk(tmp_path)
    split = LABELLED.open(data, "train")
    assert list(split) == [("x", "neg"), ("y", ""), ("z", "pos")]
    assert labels_of(split) == ("pos", "neg")
    assert next(iter(LABELLED.open(data, "train", ("0", "1")))) == ("x", "1")


def test_no_label_no_text_and_truth_values(opened):
    lines = ['{"text": NaN, "label": true}', '{"text": "x", "label": null}']
    split = opened(LABELLED, "a.jsonl", [*lines, {"text": "y", "label": False}])
    sheet = opened(LABELLED, "a.csv", ["text,label", ",TRUE", "x,", "y,False"])
    assert list(split) == list(sheet) == [("", "True"), ("x", ""), ("y", "False")]
    counts, labels = count_labels(split, None), labels_of(split)
    (note,) = notes_on(counts, classes_of(counts, labels, split), labels, split.name)
    assert "left out 1 row" in note
    rows = [{"text": "x", "labels": None}, {"text": "y", "labels": []}]
    assert list(opened(MULTI_LABELLED, "b.jsonl", rows)) == [("x", None), ("y", ())]
    rows = [{"tokens": ["x"], "tags": None}, {"tokens": ["y"], "tags": ["O"]}]
    split = opened(TAGGED, "c.jsonl", rows)
    assert ([words for words, *_ in split], "left out 1" in split.notes[1]) == ([["y"]], True)


@pytest.mark.parametrize(
    "names", [("N/A", "yes", "no"), ("null", "yes", "no"), ("US", "us", "de"), ("US.", "US", "de")]
)
def test_a_doubtful_class_is_refused_until_task_labels_decides(opened, names):
    split = opened(LABELLED, "a.csv", table("text,label", names))
    with pytest.raises(aj.UserError, match=rf"'{names[0]}'.*task\.labels"):
        labels_of(split)
    counts = count_labels(split, None)
    assert classes_of(counts, names, split) == dict(zip(names, range(3), strict=True))
    assert classes_of(counts, names[1:], split).get(names[0]) == (0 if "US" in names else None)


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("premise,hypothesis,label", ["entailment", "contradiction"]),
        ("premise,hypothesis,label", [0]),
        ("premise,hypothesis,relation", ["entailment", "contradiction"]),
    ],
)
@pytest.mark.parametrize("keys", [{}, {"columns": [1, 2]}])
def test_pairs_that_may_not_belong_together_are_refused(opened, header, values, keys):
    with pytest.raises(aj.UserError, match=f"in column {header.rpartition(',')[2]}"):
        opened(TEXT_PAIRS, "a.csv", table(header, TEXTS[::-1], values), **keys)


@pytest.mark.parametrize(
    ("header", "values", "third"),
    [
        ("question1,question2,is_duplicate", [0, 1], 0),
        ("sentence1,sentence2,score", [0.5, 4.5], 0.5),
        ("anchor,positive,negative", TEXTS, TEXTS[:1]),
        ("query,positive,hard_negative_1", TEXTS, TEXTS[:1]),
    ],
)
@pytest.mark.parametrize("keys", [{}, {"columns": [1, 2]}])
def test_a_pairs_score_or_negatives_are_read_with_it(opened, header, values, third, keys):
    split = opened(TEXT_PAIRS, "a.csv", table(header, TEXTS[::-1], values), **keys)
    assert next(iter(split))[2] == third
    assert "Not used" not in split.notes[0]


@pytest.mark.parametrize("roles", [DOCUMENTS, LINES])
@pytest.mark.parametrize("columns", [(), ("prompt",), ("prompt", "completion")])
def test_a_prompt_with_its_completion_is_no_running_text(opened, roles, columns):
    with pytest.raises(aj.UserError, match=r"prompt(,| and) completion"):
        opened(roles, "a.jsonl", [{"prompt": "So", "completion": "it is."}], columns=columns)


def test_other_files_are_read_by_the_names_that_were_found(opened, tmp_path):
    training = opened(LABELLED, "a.csv", table("text,topic,stars", "ab", [1, 2, 3]), label="3")
    data = training.completed(DataConfig(label="3"))
    scored = write_lines(tmp_path / "b.csv", ["text,stars,topic", "So.,2,a"])
    assert list(LABELLED.open_file(scored, data)) == [("So.", "2")]
    assert list(LABELLED.open_file(scored, data, label="topic")) == [("So.", "a")]


@pytest.mark.parametrize(
    ("training", "validation", "message"),
    [
        (table("text,price", [1.5, 2]), table("text,year", [2000, 2001]), "no price, but.*year"),
        (table("text,price", [1.5, 2]), table("text,score", [1, 2]), "no price, but.*score"),
        (table("text1,text2,score", TEXTS, [1, 2]), table("text,score", [1, 2]), "on 2 text"),
        (table("text1,text2,score", TEXTS, [1, 2]), table("", [1, 2]), "on 2 text"),
    ],
)
def test_validation_with_other_columns_is_refused(tmp_path, training, validation, message):
    write_lines(tmp_path / "train.csv", training), write_lines(tmp_path / "val.csv", validation)
    with pytest.raises(aj.UserError, match=message):
        SCORED.open(DataConfig(path=tmp_path), "val")


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        ("question\tanswer", {}),
        ("question\tanswer", {"columns": [1, 2]}),
        ("original\ttranslation", {"columns": [1, 2]}),
        ("Frage\tAntwort", {"columns": [1, 2]}),
        ("0\t1", {}),
    ],
)
def test_a_header_is_no_example_unless_a_stored_run_took_it_for_one(opened, header, keys):
    lines = [header, *map("\t".join, SENTENCES)]
    assert list(opened(PAIRS, "a.tsv", lines, **keys)) == SENTENCES
    assert list(opened(PAIRS, "a.tsv", lines, **keys, edition=1))[1:] == SENTENCES


@pytest.mark.parametrize("names", [("Frage", "Antwort"), ("Column A", "Column B"), ("Q:", "A:")])
def test_unknown_words_above_pairs_of_sentences_are_no_pair(opened, tmp_path, names):
    lines = ["\t".join(names), *map("\t".join, SENTENCES)]
    with pytest.raises(aj.UserError, match=rf"columns {' and '.join(names)}.*data\.columns"):
        opened(PAIRS, "a.tsv", lines)
    assert list(opened(TEXT_PAIRS, "a.tsv", lines)) == SENTENCES
    for roles, above, keys in ((PAIRS, [], {"edition": 1}), (PAIRS, ["source\ttarget"], {})):
        found = opened(roles, "a.tsv", [*above, *lines], **keys)
        assert list(found) == [names, *SENTENCES]
    assert read_glossary(write_lines(tmp_path / "terms.tsv", lines))[names[0]] == names[1]


def test_unknown_words_above_tags_are_no_word_and_tag(opened):
    lines = ["Wort\tMarke", "Ann\tB-PER", "ran\tO"]
    assert [words for words, *_ in opened(TAGGED, "a.tsv", lines)] == [["Ann", "ran"]]
    assert next(iter(opened(TAGGED, "a.tsv", lines, edition=1)))[0][0] == "Wort"


def test_files_that_were_joined_must_agree_on_their_columns(opened):
    lines = ["en\tde", "dog\tHund"]
    assert len(list(opened(PAIRS, "a.tsv", [*lines, "EN\tDE", "cat\tKatze"]))) == 2
    with pytest.raises(aj.UserError, match="line 3, has the header in another order"):
        list(opened(PAIRS, "a.tsv", [*lines, "de\ten", "Katze\tcat"]))
    rows = [{"text": "x", "label": 0}, {"label": 0}, {"body": "y", "label": 1}]
    with pytest.raises(aj.UserError, match="line 3, has no 'text', but body"):
        list(opened(LABELLED, "a.jsonl", rows))
    assert list(opened(LABELLED, "a.jsonl", rows, edition=1))[-1] == ("", "1")


def test_one_rare_label_does_not_hide_a_header(opened):
    lines = [f"{TEXTS[n % 12]},{'maybe' if n == 500 else ('no', 'yes')[n % 2]}" for n in range(900)]
    assert len(list(opened(LABELLED, "a.csv", ["opinion,toxic", *lines]))) == 900


def test_a_label_that_is_the_name_of_a_column_makes_no_header(opened):
    assert len(list(opened(LABELLED, "a.csv", table("Why,review", ["review", "news"])))) == 13


def test_a_text_pair_and_a_header_of_unusual_names(opened):
    lines = table("text,text_pair,label", ["Or so."], [0, 1])
    assert next(iter(opened(LABELLED, "a.csv", lines))) == (TEXTS[0], "Or so.", "0")
    assert next(iter(opened(LABELLED, "a.csv", lines, edition=1))) == (TEXTS[0], "0")
    for values in ("01", ("no", "yes")):
        found = opened(LABELLED, "b.csv", table("comment,toxic", values))
        assert list(found) == [(text, values[n % 2]) for n, text in enumerate(TEXTS)]


@pytest.mark.parametrize("index", [False, True])
def test_a_line_break_in_a_tsv_from_pandas(tmp_path, index):
    texts = ["One\ntwo.", 'A "third".']
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.tsv", sep="\t", index=index)
    assert [text for text, _ in DOCUMENTS.open_file(tmp_path / "a.tsv", DataConfig())] == texts


def test_a_quotation_over_two_rows_of_a_corpus_stays_two_rows(opened):
    pairs = [('"It is late.', '"Es ist spät.'), ('Go home."', 'Geh heim."'), ('"So', 'So"')]
    assert list(opened(PAIRS, "a.tsv", map("\t".join, pairs))) == pairs


def test_a_folder_is_all_of_its_files_or_is_refused(tmp_path):
    def texts(**keys):
        data = DataConfig(path=tmp_path, **keys)
        return [text for text, _ in DOCUMENTS.open(data, data.train)]

    write_lines(tmp_path / "a.txt", ["A."])
    for name in "bc":
        write_lines(tmp_path / f"{name}.jsonl", [json.dumps({"text": name})])
    assert (texts(), texts(edition=1)) == (["A.", "b", "c"], ["A."])
    write_lines(tmp_path / "acid-test.txt", [""])
    with pytest.raises(aj.UserError, match=r"acid-test\.txt"):
        texts()
    write_lines(tmp_path / "night-train.txt", ["Night."])
    with pytest.raises(aj.UserError, match=r"a\.txt.*night-train\.txt"):
        texts()
    assert (texts(train="*"), texts(edition=1)) == (["A.", "b", "c", "Night."], ["Night."])


def test_two_files_of_one_split_are_refused(tmp_path):
    (
        write_lines(tmp_path / "train.tsv", ["Tabs.\t0"]),
        write_lines(tmp_path / "train.csv", ["So.,1"]),
    )
    with pytest.raises(aj.UserError, match=r"train\.tsv, train\.csv.*data\.train="):
        LABELLED.open(DataConfig(path=tmp_path), "train")
    chosen = DataConfig(path=tmp_path, train="train.csv")
    assert list(LABELLED.open(chosen, "train.csv")) == [("So.", "1")]
    assert list(LABELLED.open(DataConfig(path=tmp_path, edition=1), "train")) == [("Tabs.", "0")]


def test_middle_tags_and_tags_that_end_in_their_place():
    assert list(entities(["B-LOC", "M-LOC", "E-LOC"])) == [("LOC", 0, 3)]
    assert list(entities(["PER-B", "PER-I", "O"])) == [("PER", 0, 2)]
    assert list(entities(["PER-B", "O", "O"])) == [("PER", 0, 1)]
    assert mark_entities(["B-LOC", "M-LOC", "E-LOC"])
    assert mark_entities(["PER-B", "PER-I"])


def test_nested_entities_are_refused_with_both_columns(opened):
    lines = ["1 FC B-ORG O", "2 Basel I-ORG B-LOC"]
    with pytest.raises(aj.UserError, match=r"data\.label=3 or data\.label=4"):
        opened(TAGGED, "a.conll", lines)
    for keys, tags in (({"label": "3"}, ["B-ORG", "I-ORG"]), ({"edition": 1}, ["O", "B-LOC"])):
        assert next(iter(opened(TAGGED, "a.conll", lines, **keys)))[:2] == (["FC", "Basel"], tags)


def test_a_comment_with_two_signs_is_no_word(opened):
    lines = ["## id-1\tAnn wrote ##.", "Ann\tB-PER", "wrote\tO", "##\tO", "", "##\tO", "so\tO"]
    found = [words for words, *_ in opened(TAGGED, "a.conll", lines)]
    assert found == [["Ann", "wrote", "##"], ["##", "so"]]


def test_numbers_are_named_classes_only_once_the_user_says_which(tmp_path):
    def classes(labels, data, **options):
        split = LABELLED.open_file(path, data, labels, **options)
        return classes_of(count_labels(split, None), labels, split)

    path, names = write_lines(tmp_path / "a.csv", table("text,label", [0, 1])), ("neg", "pos")
    with pytest.raises(aj.UserError, match=r"stand for.*--classes"):
        classes(names, DataConfig())
    assert classes(names, DataConfig(), classes=["pos", "neg"]) == {"0": 1, "1": 0}
    assert classes(("LABEL_0", "LABEL_1"), DataConfig()) == {"0": 0, "1": 1}
    data = LABELLED.open(data := DataConfig(path=path), "train", names).completed(data)
    assert classes(names, dataclasses.replace(data, path=None)) == {"0": 0, "1": 1}


def test_an_error_in_rows_from_memory_names_the_row():
    data = memory.stored({"train": [("a", 1), ("b", 2), ("c", "high")]}, DataConfig())
    with pytest.raises(aj.UserError, match=r"^data\['train'\]\[2\], has 'high'"):
        list(SCORED.open(data, "train"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["text,score", "So.,1.5", "No.,2", "Total,3.5"], "line 4, holds the total"),
        (["text,score", ",1.5", ",2"], "no text in column text"),
    ],
)
def test_what_a_spreadsheet_adds_or_loses_is_not_learned(opened, lines, message):
    with pytest.raises(aj.UserError, match=message):
        list(opened(SCORED, "a.csv", lines))


def test_a_column_that_the_target_depends_on_is_never_left_unused(opened):
    lines = table("instruction,input,output", ["So."], ["No."])
    with pytest.raises(aj.UserError, match=r"column instruction.*data\.columns=input,output"):
        opened(PAIRS, "a.csv", lines)
    assert next(iter(opened(PAIRS, "a.csv", lines, columns=["input", "output"]))) == ("So.", "No.")
    split = opened(LABELLED, "b.csv", table("text,query,label", ["Why?"], [0, 1]))
    assert next(iter(split)) == ("Why?", TEXTS[0], "0")


@pytest.mark.long
def test_an_export_scores_the_column_that_was_trained_on(tmp_path, command):
    training = write_lines(tmp_path / "a.csv", table("text,topic,stars", [1, 2], [1, 2, 3]))
    config = tiny(
        "task.kind=classification", f"data.path={training}", "data.label=3", "train.steps=1"
    )
    model = aj.load(aj.train(config, tmp_path / "run"))
    expected = model.evaluate_file(training)
    command("export", tmp_path / "run", "--out", tmp_path / "export")
    training.unlink()
    swapped = write_lines(tmp_path / "b.csv", table("text,stars,topic", [1, 2, 3], [1, 2]))
    assert aj.load(tmp_path / "export").evaluate_file(swapped) == expected


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_object_of_columns_is_a_table(tmp_path, indent):
    columns = {"en": ["A dog runs.", "A cat sleeps."], "de": ["Ein Hund rennt.", "Eine Katze."]}
    (tmp_path / "train.json").write_text(json.dumps(columns, indent=indent))
    pairs = PAIRS.open(DataConfig(path=str(tmp_path)), "train")
    assert list(pairs) == list(zip(*columns.values(), strict=True))
