"""Running text in many files and forms, and tokenising that goes on after a stop."""

import csv
import gzip
import json

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data import cache, examples
from attn_jax.data.examples import PAIRS
from attn_jax.data.examples.documents import token_stream
from attn_jax.data.files.splits import MissingSplit
from attn_jax.data.tokenizers import train_tokenizer
from tests.helpers import generated, write_lines

DOCUMENTS = ["\n".join(pair) for pair in generated("train", 90)]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer(DOCUMENTS, 400)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / ".cache"))


def write(path, documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(
        path, "wt", encoding="utf-8", newline=""
    ) as file:
        if ".csv" in path.name:
            csv.writer(file, delimiter=";").writerows([("Id", "Text"), *enumerate(documents)])
        elif ".json" in path.name:
            file.writelines(json.dumps({"url": "a", "text": text}) + "\n" for text in documents)
        else:
            file.write("".join(f" {text}\n\n" for text in documents).replace("\n", "\r\n"))


def read(tokenizer, path, split="train", **keys):
    documents = examples.DOCUMENTS.open(DataConfig(path=path, **keys), split)
    tokens, fingerprint = token_stream(documents, tokenizer, None, ended=True)
    parts = np.split(tokens, np.flatnonzero(tokens == tokenizer.end)[:-1] + 1)
    return list(map(tokenizer.decode, parts)), fingerprint


@pytest.mark.parametrize(
    ("names", "path"),
    [
        (["a.txt", "b.jsonl", "c.csv"], "*"),
        (["a.txt", "b.txt.gz", "c.csv"], ""),
        ([f"c4-train.0000{n}-of-00003.json.gz" for n in range(3)], ""),
        ([f"c4-train.0000{n}-of-00003.json.gz" for n in range(3)], "c4-*.gz"),
        ([f"train/{n}.txt.gz" for n in range(3)], ""),
        ([f"{n}/deep/wiki_00" for n in range(3)], "**/wiki_*"),
    ],
)
def test_any_layout_gives_the_tokens_of_one_file(tmp_path, tokenizer, names, path):
    write(tmp_path / "one.txt", DOCUMENTS)
    for n, name in enumerate(names):
        write(tmp_path / "many" / name, DOCUMENTS[30 * n : 30 * n + 30])
    write(tmp_path / "many" / "c4-validation.json.gz", ["Held out."])
    write(tmp_path / "many" / "README.txt", ["About it."])
    found = read(tokenizer, tmp_path / "many" / path)
    assert found == read(tokenizer, tmp_path / "one.txt")
    assert found[0] == DOCUMENTS
    if "wiki" in path:
        with pytest.raises(MissingSplit):
            read(tokenizer, tmp_path / "many" / path, "val")
    else:
        assert read(tokenizer, tmp_path / "many" / path, "val")[0] == ["Held out."]


def test_a_folder_with_one_text_file_is_that_file(tmp_path, tokenizer):
    write(tmp_path / "valid.txt", ["A."])
    assert read(tokenizer, tmp_path)[0] == ["A."]
    with pytest.raises(MissingSplit):
        read(tokenizer, tmp_path, "val")


def test_json_keeps_blank_lines_and_indents(tmp_path, tokenizer):
    write(tmp_path / "code.jsonl", code := ["def f():\n\n    return '</s>'\n"])
    assert read(tokenizer, tmp_path / "code.jsonl")[0] == code


def test_tokenising_goes_on_where_it_was_stopped(tmp_path, tokenizer, monkeypatch, capsys):
    for n in range(3):
        write(tmp_path / f"{n}.jsonl", DOCUMENTS[30 * n : 30 * n + 30])
    monkeypatch.setattr(cache, "_BLOCK", 500)
    encoded, encode = [], tokenizer.encode

    def failing(texts):
        if 45 < len(encoded) < 60 and "stopped" not in encoded:
            encoded.append("stopped")
            raise KeyboardInterrupt
        encoded.extend(texts)
        return encode(texts)

    monkeypatch.setattr(tokenizer, "encode", failing)
    with pytest.raises(KeyboardInterrupt):
        read(tokenizer, tmp_path)
    (tokens,) = tmp_path.glob(".cache/tokens/*/0.ids")
    tokens.write_bytes(tokens.read_bytes() + b"half a block")
    found = read(tokenizer, tmp_path)
    assert found[0] == [text for text in encoded if text != "stopped"] == DOCUMENTS
    assert "goes on after" in capsys.readouterr().err
    tokens.write_bytes(b"cut short")
    assert read(tokenizer, tmp_path) == found


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['{"text": "a"}', '{"body": "b"}'], r"line 2, has no 'text', but body.*data\.columns"),
        (['{"text": "a"}', "", '{"text": [3]}'], r"line 3, has \[3\] where a text is due"),
        (['{"text": "a"}', '{"text": "b'], "line 2, is not valid JSON"),
        (['{"text": " "}'], "has no rows"),
    ],
)
def test_a_bad_record_is_named(tmp_path, tokenizer, lines, message):
    with pytest.raises(aj.UserError, match=message):
        read(tokenizer, write_lines(tmp_path / "a.jsonl", lines))


def test_a_pattern_that_matches_nothing_is_named(tmp_path, tokenizer):
    with pytest.raises(aj.UserError, match=r"no file matches .*\*\.gz"):
        read(tokenizer, tmp_path / "*.gz")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_cells_may_list_sentences_and_references(tmp_path, name):
    import pandas as pd

    rows = {
        "id": [7],
        "article": [["It rained.", "We didn't go."]],
        "summary": [["Rain fell.", "No trip today."]],
    }
    frame, path = pd.DataFrame(rows), tmp_path / name
    frame.to_csv(path) if name == "a.csv" else frame.to_json(path, orient="records", lines=True)
    split = PAIRS.open(DataConfig(path=path), "train")
    assert list(split) == [("It rained. We didn't go.", "Rain fell.", "No trip today.")]
