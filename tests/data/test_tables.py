import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import LABELLED, PAIRS

CLEAN = [('"A fine film, truly', "good"), ("Dull; long", "bad")]
SPELLINGS = {
    "plain.tsv": '"A fine film, truly\tgood\nDull; long\tbad',
    "label first.txt": 'good\t"A fine film, truly\n\nbad\tDull; long\n',
    "header.tsv": 'id\t Label \tSENTENCE\r\n1\tgood\t"A fine film, truly\r\n2\tbad\tDull; long\r\n',
    "comma.csv": 'text,label\n"""A fine film, truly",good\nDull; long, bad\n',
    "sheet.csv": "\ufeffMy reviews;\n;\nText;Label\n"
    '"""A fine film, truly";"good"\n"Dull; long";bad\n;\n',
    "excel.csv": 'sep=|\ntext|label\n"""A fine film, truly"|good\nDull; long|bad\n',
    "lines.jsonl": '{"text": "\\"A fine film, truly", "label": "good"}\n'
    '{"label": "bad", "text": "Dull; long"}',
}


def read(tmp_path, name, content, reader=LABELLED.open, **keys):
    (tmp_path / name).write_bytes(content.encode())
    return list(reader(DataConfig(path=tmp_path / name, **keys), "train"))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_label_table_reads_as_the_clean_one(tmp_path, name):
    assert read(tmp_path, name, SPELLINGS[name]) == CLEAN


def test_pairs_of_texts_and_named_columns(tmp_path):
    assert read(tmp_path, "a.csv", 'Premise,Hypothesis,label\n"a\nb",c,1') == [("a\nb", "c", "1")]
    assert read(tmp_path, "b.csv", "Stars,My Note\n5,fine", columns=["my_note"], label="stars") == [
        ("fine", "5")
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "dog\tHund\n"),
        ("a.csv", "DE;EN\nHund;dog\n"),
        ("b.csv", "id,source,target\n7,dog,Hund\n"),
        ("e.csv", "de-DE,en-US\nHund,dog\n"),
        ("f.csv", "deu,eng\nHund,dog\n"),
        ("g.csv", "source,output,reference\ndog,Katze,Hund\n"),
        ("c.tsv", "dog\tHund\t\n"),
        ("c.csv", ",German,English\n0,Hund,dog\n"),
        ("d.csv", "Source Text,Target Text\ndog,Hund\n"),
        ("a.json", '[\n {\n  "en": "dog",\n  "de": "Hund"\n }\n]'),
        ("b.jsonl", '["dog", "Hund"]\n'),
        ("a.jsonl", '{"translation": {"de": "Hund", "en": "dog"}}'),
    ],
)
def test_parallel_text_in_one_file(tmp_path, name, content):
    assert read(tmp_path, name, content, PAIRS.open) == [("dog", "Hund")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "one two\t1\nthree\tfour\t0\nfive six\t1\n", "line 2, has 3 cells"),
        ("a.csv", 'text,label\nfine,1\n"open,0\nmore,1\n', "line 3, is not valid CSV"),
        ("a.jsonl", '{"text": ["a", "b"], "label": 1}', "line 1, has the list"),
        ("a.jsonl", '{"text": "a", "label": 1}\n[1]', "line 2, is not a JSON object"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(aj.UserError, match=message):
        read(tmp_path, name, content)


def test_numbered_columns_do_not_make_a_header_an_example(tmp_path):
    content = "Opinion\tStars\n" + "some text\t1\nother text\t0\n" * 9
    assert len(read(tmp_path, "a.tsv", content, columns=["1"], label="2")) == 18
    assert len(read(tmp_path, "a.tsv", content)) == 18
    assert read(tmp_path, "b.tsv", "en\tde\na\tb\n", PAIRS.open, columns=["1", "2"]) == [("a", "b")]


def test_a_header_of_other_languages_is_never_taken_for_a_pair(tmp_path):
    with pytest.raises(aj.UserError, match=r"the columns French and Spanish.*data.source"):
        read(tmp_path, "a.csv", "French,Spanish\nchien,perro\n", PAIRS.open)


CELLS = st.text(st.sampled_from("ab ,;\"|'é\u2028\r"), min_size=1, max_size=8).map(
    lambda t: f"x{t}y"
)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["a.csv", "a.tsv"]),
)
def test_whatever_pythons_csv_writes_is_read_back(
    tmp_path_factory, pairs, separator, quoting, end, name
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=end)
    writer.writerows([(" EN", "De "), *pairs])
    name = name if separator == "\t" else "a.csv"
    assert read(tmp_path_factory.mktemp("csv"), name, text.getvalue(), PAIRS.open) == pairs


def test_row_numbers_are_neither_a_label_nor_a_language(tmp_path):
    table = "id,text,polarity\n1,fine,positive\n2,dull,negative\n3,good,positive\n"
    assert read(tmp_path, "a.csv", table)[0] == ("fine", "positive")
    table = "id,Indonesian,English\n1,anjing,dog\n"
    assert read(tmp_path, "b.csv", table, PAIRS.open, source="id", target="en") == [
        ("anjing", "dog")
    ]


def test_a_json_array_may_be_longer_than_a_line(tmp_path):
    pairs = [{"en": "a" * 1000, "de": "b" * 1000}] * 5500
    assert len(read(tmp_path, "a.json", json.dumps(pairs), PAIRS.open)) == 5500


def test_validation_beside_one_training_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("train.tsv", "dev.tsv", "é b.tsv"):
        (tmp_path / name).write_text(f"{name}\tx")
    data = DataConfig(path="~/train.tsv", columns=[1, 2])
    assert [next(iter(PAIRS.open(data, split)))[0] for split in ("val", "~/é b.tsv")] == [
        "dev.tsv",
        "é b.tsv",
    ]
