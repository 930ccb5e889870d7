"""What the cache keeps, for whom, and when it must not be used."""

import dataclasses
import hashlib
import stat

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data import cache
from attn_jax.data.examples import LABELLED
from attn_jax.data.files import memory, text
from attn_jax.data.files.splits import Split
from attn_jax.tasks.base import task_class
from attn_jax.tasks.encoder.classification import Classification
from tests.data.test_sources import FILES, random_table
from tests.helpers import generated, tiny, write_lines

TEXTS = [source for source, _ in generated("train", 30)]


@pytest.fixture(scope="module")
def tokenizer():
    return aj.data.tokenizers.train_tokenizer(TEXTS, 320)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def first_batch(cls, kind, path, tokenizer):
    task = cls(kind, tiny(f"task.kind={kind}", f"data.path={path}", "data.too_long=cut"))
    return task.prepare(tokenizer), task.batch(np.arange(2))


@pytest.mark.parametrize(
    "kind",
    [
        *("classification", "regression", "multi_label", "tagging", "answering"),
        *("contrastive", "translation", "causal_lm", "masked_lm"),
    ],
)
def test_a_second_start_parses_nothing(tmp_path, tokenizer, monkeypatch, kind):
    FILES["a.csv"](path := tmp_path / "a.csv", random_table(kind, 0)[0])
    first = first_batch(task_class(kind), kind, path, tokenizer)
    monkeypatch.setattr(text, "line_groups", None)
    np.testing.assert_equal(first_batch(task_class(kind), kind, path, tokenizer), first)


def test_a_subclass_that_changes_its_texts_gets_its_own_tokens(tmp_path, tokenizer):
    def labelled(name, suffix):
        return write_lines(tmp_path / name, [f"{t}{suffix}\t{n % 2}" for n, t in enumerate(TEXTS)])

    class Suffixed(Classification):
        def open(self, split):
            plain = super().open(split)
            return dataclasses.replace(plain, read=lambda: ((t + suffix, n) for t, n in plain))

    first_batch(Classification, "classification", path := labelled("a.tsv", ""), tokenizer)
    for suffix in (" So.", " Or not."):
        expected = first_batch(
            Classification, "classification", labelled("b.tsv", suffix), tokenizer
        )
        np.testing.assert_equal(first_batch(Suffixed, "classification", path, tokenizer), expected)


def test_the_key_covers_the_code_of_a_class_without_a_file():
    def digest(body):
        names = {"__name__": "notebook"}
        exec(f"class Mine:\n    def encode(self, text): return {body}", names)
        return cache.code_digest(names["Mine"]())

    assert digest("text.lower()") == digest("text.lower()") != digest("text.upper()")


def test_the_fingerprint_does_not_depend_on_the_blocks(monkeypatch):
    """Stored runs have that of each field's tokens and lengths, a group of records at a time."""
    monkeypatch.setattr(cache, "_GROUP", 8), monkeypatch.setattr(cache, "_BLOCK", 100)

    def encode(records):
        return [[list(text.encode()) for (text,) in records], [[len(t)] for (t,) in records]]

    split, expected = Split("texts", lambda: zip(TEXTS)), hashlib.sha256()
    for start in range(0, len(TEXTS), 8):
        for field in encode(list(split)[start : start + 8]):
            expected.update(np.concatenate([*field, list(map(len, field))]).astype("<i4").tobytes())
    (texts, _), fingerprint = cache.tokenised(split, encode, (), None, dtype="<u2")
    assert fingerprint == expected.hexdigest()
    assert [bytes(texts[n].tolist()).decode() for n in range(len(texts))] == TEXTS


def test_rows_from_memory_leave_nothing_that_others_can_read(folder):
    data = memory.stored({"train": [("My secret.", "a"), ("Another.", "b")]}, DataConfig())
    cache.tokenised(LABELLED.open(data, "train"), lambda rows: [[[1]] * len(rows)], (), None)
    made = list(folder.glob("*/*"))
    assert {path.parent.name for path in made} == {"rows", "facts", "tokens"}
    assert [path for path in made if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == []
