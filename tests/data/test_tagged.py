"""Tags, words and windows, and the files that hold tagged sentences."""

import gzip
import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import TAGGED
from attn_jax.data.examples.spans import locate
from attn_jax.data.examples.windows import windows
from attn_jax.data.files.tags import entities, mark_entities
from attn_jax.data.tokenizers import train_tokenizer
from attn_jax.data.tokenizers.hugging_face import JsonTokenizer
from attn_jax.pretrained import tokenizer_json
from tests.helpers import shared, write_lines
from tests.pretrained.oracle import seqeval

SENTENCES = [
    (["Ann", "Lee", "said", '"', "hi", ",", "#", "#go"], ["B-PER", "I-PER", *["O"] * 5, "B-X"]),
    (["#", "1", "is", "Rome"], ["O", "O", "O", "B-LOC"]),
    (['"', "Go", ";"], ["O", "O", "O"]),
]


def columns(row, *, above=(), before=(), after=("",)):
    lines = list(above)
    for number, (words, tags) in enumerate(SENTENCES):
        lines += before
        for place, (word, tag) in enumerate(zip(words, tags, strict=True), 1):
            quoted = '"' + word.replace('"', '""') + '"' if word in '",;' else word
            first = f"Sentence: {number}" * (place == 1)
            lines.append(row.format(n=place, w=word, t=tag, q=quoted, s=first))
        lines += after
    return lines


def read(path, **keys):
    return [sentence[:2] for sentence in TAGGED.open_file(path, DataConfig(**keys))]


FORMS = {
    "tabs.conll": columns("{w}\t{t}"),
    "a-tab-parts-sentences.conll": columns("{w}\t{t}", after=["\t"]),
    "many-blank-lines.conll": columns("{w}\t{t}\t", above=[""], after=["", " ", ""]),
    "2003.txt": columns("{w} NN I-NP {t}", above=["-DOCSTART- -X- -X- O", ""]),
    "aligned.txt": columns("{w}    {t} ", before=["# newdoc", "# text = a b"]),
    "comments.iob2": columns("{n}\t{w}\t{t}\t-\t-", before=["# sent_id = 1", "#\tfrom\tthe web"]),
    "header.tsv": columns("{t}\t{w}", above=["My corpus", "", "Tag\tTOKEN"]),
    "sheet.csv": columns("{q};{t}", above=["word;label"], after=[";"]),
    "kaggle.csv": columns("{s},{q},NN,{t}", above=["Sentence #,Word,POS,Tag"], after=[]),
    "rows.jsonl": [json.dumps({"id": 1, "Tokens": w, "ner_tags": t}) for w, t in SENTENCES],
    "pairs.jsonl": list(map(json.dumps, SENTENCES)),
    "array.json": [json.dumps([{"words": w, "tags": t} for w, t in SENTENCES], indent=1)],
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_sentences(tmp_path, name):
    path = write_lines(tmp_path / name, FORMS[name])
    assert read(path) == SENTENCES
    windows_text = "\ufeff" + path.read_text().rstrip().replace("\n", "\r\n")
    (packed := tmp_path / f"{name}.gz").write_bytes(gzip.compress(windows_text.encode()))
    assert read(packed) == SENTENCES


def test_conll_u_has_parts_of_speech_and_no_contractions(tmp_path):
    rows = [("1-2", "zum", "_", "_"), ("1", "zu", "ADP", "APPR"), ("2", "dem", "DET", "ART")]
    rows += [("2.1", "_", "_", "_"), ("3", "10 000", "NUM", "CARD")]
    lines = ["\t".join([n, word, "_", upos, xpos, *"_____"]) for n, word, upos, xpos in rows]
    path = write_lines(tmp_path / "a.conllu", ["# text = zum 10 000", *lines])
    assert read(path) == [(["zu", "dem", "10 000"], ["ADP", "DET", "NUM"])]
    assert read(path, label="xpos")[0][1] == read(path, label="5")[0][1] == ["APPR", "ART", "CARD"]


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.conll", ["a\tO", "b\tO", "#c", "d\tO"], "line 3, has 1 cell"),
        ("a.conll", ["a O", "New York B-LOC", "d O"], "line 2, has 3 cells"),
        ("a.conll", ["a", "b"], "one column"),
        ("a.conll", ["", "# nothing"], "no rows"),
        ("a.tsv", ["a fine film\tgood", "a dull film\tbad"], "whole texts.*classification"),
        (
            "a.jsonl",
            ['{"tokens": ["a"], "tags": ["O"]}', "", '{"tokens": ["a"], "tags": []}'],
            "line 3, has 1 words and 0",
        ),
        (
            "a.jsonl",
            ['{"tokens": ["a"], "tags": ["O"]}', '{"tokens": '],
            "line 2, is not valid JSON",
        ),
        ("a.jsonl", ['{"tokens": ["a"], "marks": ["O"]}'], "tokens and marks.*data.label"),
        (
            "a.json",
            ["[", '{"tokens": ["a"], "tags": ["O"]},', '{"tokens": [[1]], "tags": 2}]'],
            "record 2, needs a list",
        ),
    ],
)
def test_a_bad_line_is_named(tmp_path, name, lines, message):
    with pytest.raises(aj.UserError, match=message):
        read(write_lines(tmp_path / name, lines))


def test_the_real_files_have_their_published_sizes():
    assert [len(read(shared("wnut17") / f"{n}.conll")) for n in ("train", "dev")] == [3394, 1009]


@given(st.lists(st.sampled_from(["O", *(f"{p}-{t}" for p in "BIES" for t in ("a", "b-c"))])))
def test_entities_are_those_of_seqeval(tags):
    expected = seqeval.sequence_labeling.get_entities(tags)
    assert [(kind, start, end - 1) for kind, start, end in entities(tags)] == expected


def test_an_inside_tag_after_o_starts_an_entity_in_every_scheme():
    schemes = ["O I-A I-A B-A", "O B-A I-A B-A", "O B-A E-A S-A", "o b_A l_A u_A"]
    assert {tuple(entities(tags.split())) for tags in schemes} == {(("A", 1, 3), ("A", 3, 4))}
    sets = ["O B-A", "O PER", "O B I", "NOUN VERB", "N V O S"]
    assert [mark_entities(tags.split()) for tags in sets] == [True, True, True, False, False]


@given(st.integers(0, 900), st.integers(2, 400))
def test_windows_own_each_token_once_and_give_it_context(length, room):
    found = windows(length, room)
    assert [token for w in found for token in range(length)[w.own]] == list(range(length))
    assert all(w.start <= w.own.start and w.own.stop <= w.end <= w.start + room for w in found)
    assert all(w.own.start - w.start >= min(room // 4, 64) for w in found[1:])
    assert (len(found) == 1) == (length <= room)


PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "a",
    "b",
    "e",
    "ab",
    "##a",
    "##b",
    "##e",
    ",",
    "'",
    "世",
]
ALPHABET = "abAÉé,' \n\xa0😀世界x\u200b"


@pytest.fixture(scope="module")
def word_piece():
    return JsonTokenizer(json.dumps(tokenizer_json.word_piece(PIECES)).encode())


@pytest.fixture(scope="module")
def in_bytes():
    return train_tokenizer(["ab ba, a'b", "é abba 世"] * 9, 275)


@pytest.mark.skipif(hasattr(tokenizers.Tokenizer, "compile"), reason="version 1 gives no offsets")
@given(st.text(ALPHABET, max_size=12))
def test_words_are_those_of_berts_tokenizer(word_piece, text):
    (found,), expected = (
        locate(word_piece, [text]),
        word_piece._engine.encode(text, add_special_tokens=False),
    )
    assert found.ids == expected.ids
    numbers = sorted(set(expected.word_ids))
    assert [(w.first, w.last + 1) for w in found.words] == list(
        map(expected.word_to_tokens, numbers)
    )
    assert [(w.start, w.end) for w in found.words] == list(map(expected.word_to_chars, numbers))


@given(st.text(ALPHABET, max_size=12))
def test_words_spelled_in_bytes_slice_the_text(in_bytes, text):
    (found,) = locate(in_bytes, [text])
    assert found.ids == in_bytes.encode([text])[0]
    for first, last, start, end in found.words:
        assert in_bytes.decode(found.ids[first : last + 1]).strip(" \u200b") == text[start:end]
    assert "".join(text[w.start : w.end] for w in found.words).replace("\u200b", "") == "".join(
        text.replace("\u200b", "").split()
    )


def test_a_word_without_pieces_keeps_its_place(word_piece):
    assert word_piece.encode(["\u200b"]) == [[]]
    (found,) = locate(word_piece, [["abab", "\u200b", "", "b"]])
    firsts = np.array(found.ids)[[word.first for word in found.words]]
    assert word_piece.pieces(firsts) == ["ab", "[UNK]", "[UNK]", "b"]
