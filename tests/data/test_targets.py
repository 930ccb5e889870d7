"""The files of questions, of scores, of sets of labels, and of pairs that belong together."""

import json
import math

import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import MULTI_LABELLED, QUESTIONS, SCORED, TEXT_PAIRS
from tests.helpers import shared, write_lines

TEXTS = ["A fine film.", "Dull and long.", "It has its moments."]
CONTEXT = "😀 Ann met Ann in Rome."


def rows(form, values, *above):
    numbered = enumerate(zip(TEXTS, values, strict=True))
    return [*above, *(form.format(n=n, t=text, v=value) for n, (text, value) in numbered)]


@pytest.fixture
def read(tmp_path):
    def records(roles, name, lines, **keys):
        return list(roles.open_file(write_lines(tmp_path / name, lines), DataConfig(**keys)))

    return records


NUMBERS = ["4.5", "-1", "0.125"]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", rows("{t}\t{v}", NUMBERS)),
        ("a.tsv", rows("{n}\t{v}\t{t}", ["+4.50", "−1", "1.25e-1"])),
        ("a.csv", rows("{t};{v}", ["4,5", "-1", "0,125"], "Ratings", "", "TEXT;Score")),
        ("a.csv", rows("{n},{t},{v}", NUMBERS, "id,opinion,warmth")),
        ("a.csv", rows("{t},{v},19{n}9", NUMBERS, "text,rating,year")),
        ("a.jsonl", rows('{{"label": {v}, "text": "{t}"}}', NUMBERS)),
    ],
)
def test_scores(read, name, lines):
    assert read(SCORED, name, lines) == list(zip(TEXTS, [4.5, -1, 0.125], strict=True))


def test_a_missing_score_is_no_number_and_pairs_stay_pairs(read):
    found = read(
        SCORED,
        "a.tsv",
        rows("{t}\tOr so.\t{v}", ["1", "N/A", "2"], "sentence1\tsentence2\tscore"),
    )
    assert found[0] == (TEXTS[0], "Or so.", 1)
    assert math.isnan(found[1][2])


SETS = ["['fun', 'sad']", "[]", "['sad']"]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", rows("{t}\t{v}", ["fun,sad", "", "sad"])),
        ("a.csv", rows("{n},{v},{t}", ["fun | sad", "", "sad"], "id,Tags,text")),
        ("a.csv", rows('{t},"{v}"', SETS, "text,labels")),
        ("a.jsonl", rows('{{"text": "{t}", "labels": {v}}}', [s.replace("'", '"') for s in SETS])),
        ("a.csv", rows("{n},{t},{v}", ["1,1", "0,0", "0,1"], "id,comment,fun,sad")),
        ("a.csv", rows("{t};{v}", ["TRUE;TRUE", "FALSE;FALSE", "FALSE;TRUE"], "text;fun;sad")),
    ],
)
def test_sets_of_labels(read, name, lines):
    expected = list(zip(TEXTS, [("fun", "sad"), (), ("sad",)], strict=True))
    assert read(MULTI_LABELLED, name, lines) == expected


def test_lists_of_numbers_are_places_or_marks(read):
    def labels(*lists):
        return [r[1] for r in read(MULTI_LABELLED, "a.jsonl", rows('["{t}", {v}]', lists))]

    assert labels([0, 1], [], [1]) == labels([1, 1], [0, 0], [0, 1]) == [("0", "1"), (), ("1",)]
    assert labels([2, 2], [0, 1], [1, 0]) == [("2", "2"), ("0", "1"), ("1", "0")]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", rows("{t}\t{v}", "xyz")),
        ("a.csv", rows("{v};{n};{t};no", "xyz", "Positive;id;Anchor;remark")),
        ("a.jsonl", rows('{{"passage": "{v}", "query": "{t}"}}', "xyz")),
    ],
)
def test_pairs(read, tmp_path, name, lines):
    assert read(TEXT_PAIRS, name, lines) == list(zip(TEXTS, "xyz", strict=True))


@pytest.mark.parametrize(
    ("reader", "lines", "message"),
    [
        (SCORED, rows("{t}\t{v}", ["1", "2", "high"]), "line 3, has 'high' where a number"),
        (SCORED, rows("{t}\t{v}", ["1", "1,250", "3"]), "line 2, has 1,250, whose comma"),
        (SCORED, rows("{t}\t{v}\t7{n}", NUMBERS), "could be in columns 2 or 3"),
        (SCORED, rows("{t}\t{v}", "xyz"), "numbers .* are in no column"),
        (MULTI_LABELLED, rows("{t}\t{v}", ["a", "['b'", "c"]), "line 2, .* a list of labels"),
        (
            MULTI_LABELLED,
            rows("{t}\t{v}", ["1\t0", "0\t1", "0\t2"], "text\ta\tb"),
            "line 4, .* a 0 or a 1",
        ),
        (MULTI_LABELLED, rows("{t}\t{v}", ["1\t0", "0\t1", "0\t0"]), "Name them in a header"),
        (TEXT_PAIRS, rows("{t}\t{v}\t{v}", "xyz"), "data.columns=1,2"),
        (TEXT_PAIRS, rows("{t}\t{v}", ["x", "y\tmore", "z"]), "line 2, has 3 cells"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(read, reader, lines, message):
    with pytest.raises(aj.UserError, match=message):
        read(reader, "a.tsv", lines)


def flat(answers, question="Who?"):
    return json.dumps({"question": question, "context": CONTEXT, "answers": answers})


def squad(**options):
    qas = [
        {"question": " Who?", "answers": [{"text": "Ann", "answer_start": 10}]},
        {
            "question": "Why?",
            "answers": [],
            "is_impossible": True,
            "plausible_answers": [{"text": "in"}],
        },
    ]
    return json.dumps(
        {"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}, **options
    )


FLAT = [
    flat({"text": ["Ann"], "answer_start": [10]}),
    "",
    flat({"text": [], "answer_start": []}, "Why?"),
]


def questions(tmp_path, lines):
    return list(QUESTIONS.open_file(write_lines(tmp_path / "a.json", lines), DataConfig()))


@pytest.mark.parametrize(
    "lines", [[squad()], [squad(indent=2)], FLAT, [f"[{FLAT[0]},", f"{FLAT[2]}]"]]
)
def test_squad_and_its_flat_form(tmp_path, lines):
    found = [(*each[:3], each.stated_span()) for each in questions(tmp_path, lines)]
    assert found == [("Who?", CONTEXT, ("Ann",), (10, 13)), ("Why?", CONTEXT, (), None)]


def test_an_answer_that_is_elsewhere_is_found_nearby_or_not_at_all(tmp_path):
    answers = ([{"text": "Ann", "answer_start": 11}], "Rome", [{"text": "Bob", "answer_start": 2}])
    found = questions(tmp_path, map(flat, answers))
    assert [each.stated_span() for each in found] == [None] * 3
    assert [each.span() for each in found] == [(10, 13), (17, 21), None]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([*FLAT, '{"question": "Who?", "answers": []}'], "line 4, has no 'context'"),
        (
            [*FLAT, flat({"text": ["a"], "answer_start": [1, 2]})],
            "line 4, has 1 answer.* 2 answer_start",
        ),
        ([flat([{"text": "a", "answer_start": "here"}])], "record 1, needs a text and a whole"),
        (
            [squad().replace('"question": "Why?"', '"q": 1')],
            r"paragraphs\[0\], qas\[1\], has no 'question'",
        ),
        ([squad(indent=1).replace('"qas":', "qas:")], "not valid JSON at line 8"),
    ],
)
def test_a_bad_question_is_named(tmp_path, lines, message):
    with pytest.raises(aj.UserError, match=message):
        questions(tmp_path, lines)


def test_every_real_answer_is_where_its_file_says():
    found = list(QUESTIONS.open_file(shared("xquad") / "xquad.en.json.gz", DataConfig()))
    assert (len(found), len({each.context for each in found})) == (1190, 240)
    assert all(each.stated_span() for each in found)
