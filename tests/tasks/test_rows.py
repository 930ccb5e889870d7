"""Rows fit the data, and a key that no task reads is refused."""

import json

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.tasks import Task, register_task
from attn_jax.tasks.encoder.classification import Classification
from attn_jax.tasks.mixture import Mixture
from tests.helpers import ROOT, tiny, write_lines

ROWS = {
    "translation": lambda text, n: {"en": text, "de": "Der Hund schläft."},
    "classification": lambda text, n: {"text": text, "label": "ab"[n % 2]},
    "regression": lambda text, n: {"text": text, "score": n / 3},
    "multi_label": lambda text, n: {"text": text, "labels": ["a", "b"][: n % 3]},
    "contrastive": lambda text, n: {"query": text, "answer": f"cat {n}"},
    "answering": lambda text, n: {"question": text, "context": "The cat.", "answers": ["cat"]},
}


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(ROOT / "tests/promises/format-1/export")


def words(count):
    return " ".join(["the"] * count)


def write(path, kind, longest):
    texts = [words(2 + n % 3) for n in range(7)] + [words(longest)]
    return write_lines(path, (json.dumps(ROWS[kind](text, n)) for n, text in enumerate(texts)))


def prepared(tokenizer, kind, path, *keys):
    keys = ("model.max_length=200", "train.batch_tokens=1024", "train.validate_every=1", *keys)
    return Mixture(tiny(f"task.kind={kind}", f"data.path={path}", *keys)).prepared(tokenizer)


def longest_run(mixture, tokenizer, side=0):
    """How often one training example has the word that the long ones repeat."""
    (task,) = mixture.tasks.values()
    tokens, ((word,),) = (
        task.batch(np.arange(task.rows_per_epoch()))[side],
        tokenizer.encode(["the"]),
    )
    ids, segments = (array.reshape(-1, array.shape[-1]) for array in tokens[:2])
    return max(
        np.bincount(own[row == word], minlength=2)[1:].max()
        for row, own in zip(ids, segments, strict=True)
    )


@pytest.mark.parametrize("kind", ROWS)
def test_rows_grow_to_hold_the_longest_example(tokenizer, tmp_path, kind):
    mixture = prepared(tokenizer, kind, write(tmp_path / "a.jsonl", kind, 50))
    assert longest_run(mixture, tokenizer) == 50
    assert mixture.config.data.row_length == (128 if kind == "answering" else 64)
    assert Mixture(mixture.config).prepared(tokenizer).config == mixture.config


@pytest.mark.parametrize("kind", ROWS)
def test_past_the_models_limit_the_user_must_choose(tokenizer, tmp_path, kind):
    path = write(tmp_path / "a.jsonl", kind, 250)
    with pytest.raises(aj.UserError, match=r"(number|line) 8.*data\.too_long=cut"):
        prepared(tokenizer, kind, path)
    cut, skipped = (prepared(tokenizer, kind, path, f"data.too_long={x}") for x in ("cut", "skip"))
    assert cut.config.data.row_length == skipped.config.data.row_length == 32
    assert 4 == longest_run(skipped, tokenizer) < longest_run(cut, tokenizer) < 32
    assert (cut.tasks[kind].cuts, skipped.tasks[kind].cuts) == (True, False)
    stored = prepared(tokenizer, kind, path, "data.edition=1")
    as_before = skipped if kind == "translation" else cut
    assert longest_run(stored, tokenizer) == longest_run(as_before, tokenizer)


@pytest.mark.parametrize("kind", ROWS)
def test_a_validation_example_over_the_limit_is_found_before_training(tokenizer, tmp_path, kind):
    write(tmp_path / "train.jsonl", kind, 5)
    write(tmp_path / "val.jsonl", kind, 250)
    with pytest.raises(aj.UserError, match=r"val\.jsonl has 1 .*number 8.*data\.too_long"):
        prepared(tokenizer, kind, tmp_path)
    assert prepared(tokenizer, kind, tmp_path, "data.too_long=skip").validated == [kind]


def test_rows_stop_at_a_length_that_the_mesh_divides(tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", "classification", 150)
    assert prepared(tokenizer, "classification", path).config.data.row_length == 200
    split = prepared(tokenizer, "classification", path, "mesh.sequence=16")
    assert split.config.data.row_length == 192


def test_rows_of_targets_grow_by_themselves(tokenizer, tmp_path):
    path = write_lines(tmp_path / "a.tsv", [f"{words(100)}\t{words(20)}", "a dog\tein Hund"])
    mixture = prepared(tokenizer, "translation", path, "data.target_length=8")
    assert (mixture.config.data.row_length, mixture.config.data.target_length) == (128, 32)
    assert longest_run(mixture, tokenizer, side=1) == 20


def test_a_recipe_cuts_at_its_own_length(tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", "contrastive", 250)
    mixture = prepared(tokenizer, "contrastive", path, "embed.max_length=60")
    assert (mixture.config.data.row_length, longest_run(mixture, tokenizer)) == (64, 58)


def test_a_contrastive_batch_of_one_pair_is_refused(tokenizer, tmp_path):
    path = write_lines(tmp_path / "a.tsv", (f"{words(40 + n)}\tcat {n}" for n in range(8)))
    with pytest.raises(aj.UserError, match=r"under two pairs.*train\.batch_tokens"):
        prepared(tokenizer, "contrastive", path, "train.batch_tokens=64")


def test_each_of_several_tasks_stores_its_own_rows(tokenizer, tmp_path):
    path = write(tmp_path / "a.jsonl", "classification", 50)
    keys = ("tasks.a.kind=translation", "tasks.b.kind=classification", f"tasks.b.data.path={path}")
    stored = Mixture(Mixture(tiny(*keys, "data.row_length=16")).prepared(tokenizer).config)
    assert stored.tasks["b"].data.row_length == 64
    assert stored.tasks["a"].data.row_length > stored.config.data.row_length == 16


@pytest.mark.parametrize(
    ("text", "splits"), [("A dog runs.", True), ("It runs. It sleeps.", False)]
)
def test_a_run_stores_whether_it_learns_from_sentences(tokenizer, tmp_path, text, splits):
    path = write_lines(tmp_path / "a.tsv", [f"{text}\tEin Hund läuft."] * 3)
    assert prepared(tokenizer, "translation", path).config.decode.split_sentences is splits


@pytest.mark.parametrize(
    "keys",
    [
        "task.kind=classification task.label_smoothing=0.1",
        "task.kind=regression data.prefix=x",
        "task.kind=tagging task.pooling=mean",
        "task.kind=masked_lm decode.beam=2",
        "task.kind=causal_lm data.target_length=8",
        "task.kind=span_corruption task.shuffle_sentences=false",
        "task.kind=translation embed.normalize=false",
        "tasks.a.kind=translation task.consistency=1",
        "tasks.a.kind=translation tasks.b.kind=tagging tasks.b.consistency=1",
        "tasks.a.kind=regression tasks.b.kind=tagging data.pairs=en-de",
    ],
)
def test_a_key_that_no_task_reads_is_refused(keys):
    *others, last = keys.split()
    Mixture(tiny(*others)).check()
    with pytest.raises(aj.UserError, match=last.partition("=")[0]):
        Mixture(tiny(*others, last)).check()


def test_a_preset_a_stored_config_and_a_task_of_ones_own_may_have_any_key(tmp_path):
    register_task("any_keys")(type("Own", (Task,), {}))
    register_task("smoothed")(type("Smoothed", (Classification,), {}))
    for kind in ("any_keys", "smoothed"):
        Mixture(tiny(f"task.kind={kind}", "task.label_smoothing=0.2")).check()
    Mixture(config := aj.load_config("base", "task.kind=classification")).check()
    (path := tmp_path / "config.toml").write_text(aj.config.loading.dumps(config))
    Mixture(aj.load_config(path)).check()


@pytest.mark.long
def test_a_run_that_cuts_ends_well_though_a_test_source_is_over_the_limit(tmp_path):
    for more, (split, article) in enumerate((("train", "Der"), ("test", "Ein"))):
        write_lines(tmp_path / f"{split}.en", [words(60 + more), words(3 + more)])
        write_lines(tmp_path / f"{split}.de", [f"{article} Hund.", f"{article} Mann."])
    keys = ("data.test=test", "data.too_long=cut", "model.max_length=32", "train.steps=1")
    run = aj.train(tiny(f"data.path={tmp_path}", *keys), tmp_path / "run")
    assert (run.test["sentences"], len(run.examples)) == (2, 2)
