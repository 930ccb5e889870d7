"""What a run keeps of how its files were read: their columns, their classes and their tokens."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config.loading import dumps, loads
from attn_jax.data.files.splits import Split
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.parallel import make_mesh
from attn_jax.pipelines import Pipeline
from attn_jax.runner import record
from attn_jax.tasks import register_task
from attn_jax.tasks.base import KINDS
from attn_jax.tasks.encoder.tagging import _entity_scores
from attn_jax.tasks.mixture import Mixture
from tests.helpers import ROOT, generated, tiny, write_lines
from tests.tasks import test_rows

TEXTS = [en.replace(",", "") for en, _ in generated("val", 12)]
ROWS = test_rows.ROWS | {
    "tagging": lambda text, n: {"tokens": [text, "Ann"], "tags": ["O", "B-PER"]},
    "masked_lm": lambda text, n: {"text": text},
    "causal_lm": lambda text, n: {"text": text},
    "denoising": lambda text, n: {"text": text},
}


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(ROOT / "tests/promises/format-1/export")


def prepared(tokenizer, kind, path, *keys):
    config = tiny(f"task.kind={kind}", f"data.path={path}", "train.validate_every=1", *keys)
    return Mixture(config).prepared(tokenizer)


def untrained(tokenizer, *arguments):
    mixture = prepared(tokenizer, *arguments)
    mesh = make_mesh(mixture.config.mesh, mixture.config.model)
    weights = jax.jit(mixture.random_weights)(jax.random.key(0))
    return Pipeline(mixture, mixture.predictor(weights, tokenizer, mesh))


def table(path, **columns):
    rows = zip(*columns.values(), strict=False)
    return write_lines(path, [",".join(columns), *(",".join(map(str, row)) for row in rows)])


def write_splits(folder, kind):
    for split, start in (("train", ""), ("val", "So ")):
        rows = (json.dumps(ROWS[kind](start + text, n)) for n, text in enumerate(TEXTS))
        write_lines(folder / f"{split}.jsonl", rows)
    return folder


@pytest.mark.long
def test_an_export_reads_a_file_by_the_names_of_training(tmp_path):
    topic, stars = [1, 1, 2, 2] * 3, [1, 2, 2] * 4
    data = table(tmp_path / "data" / "a.csv", text=TEXTS, topic=topic, stars=stars)
    keys = ("task.kind=classification", f"data.path={data}", "data.label=3", "train.steps=1")
    aj.load(aj.train(tiny(*keys), tmp_path / "run")).save(tmp_path / "export")
    shutil.rmtree(data.parent)
    reordered = table(tmp_path / "b.csv", text=TEXTS, stars=stars, topic=topic)
    for model in (aj.load(tmp_path / "run"), aj.load(tmp_path / "export")):
        found = [each.probabilities for each in model.classify(TEXTS)]
        for truth, options in ((stars, {}), (topic, {"label": "topic"})):
            loss = -np.mean([np.log(own[str(n)]) for own, n in zip(found, truth, strict=True)])
            assert model.evaluate_file(reordered, **options)["loss"] == pytest.approx(loss, 1e-5)


def test_validation_with_other_columns_is_refused(tokenizer, tmp_path):
    table(tmp_path / "train.csv", text=TEXTS, price=np.arange(12) / 4)
    table(tmp_path / "val.csv", text=TEXTS, year=range(2000, 2012))
    with pytest.raises(aj.UserError, match=r"val\.csv has no price"):
        prepared(tokenizer, "regression", tmp_path)


def test_a_model_of_pairs_is_not_scored_on_single_texts(tokenizer, tmp_path):
    labels = ["yes", "no"] * 6
    pairs = table(tmp_path / "a.csv", premise=TEXTS, hypothesis=TEXTS[::-1], label=labels)
    model = untrained(tokenizer, "classification", pairs)
    pairs.unlink()
    with pytest.raises(aj.UserError, match="trained on"):
        model.evaluate_file(table(tmp_path / "b.csv", text=TEXTS, label=labels))


def test_numbers_stand_for_named_classes_only_as_the_user_says(tokenizer, tmp_path):
    names, numbers = ["neg", "pos", "pos"] * 4, [1, 0, 0] * 4
    named = table(tmp_path / "a.csv", text=TEXTS, label=names)
    numbered = table(tmp_path / "b.csv", text=TEXTS, label=numbers)
    model = untrained(tokenizer, "classification", named)
    with pytest.raises(aj.UserError, match="--classes"):
        model.evaluate_file(numbered)
    assert model.evaluate_file(numbered, classes=["pos", "neg"]) == model.evaluate_file(named)
    told = prepared(tokenizer, "classification", numbered, "task.labels=pos,neg")
    assert told.config.data.classes == ("pos", "neg")


@pytest.mark.parametrize("too_long", ["cut", "skip"])
def test_a_model_cuts_a_text_only_if_its_training_did(tokenizer, tmp_path, too_long):
    test_rows.write(tmp_path / "train.jsonl", "classification", 5)
    test_rows.write(tmp_path / "val.jsonl", "classification", 90)
    keys = (f"data.too_long={too_long}", "model.max_length=32")
    model, texts = untrained(tokenizer, "classification", tmp_path, *keys), [test_rows.words(90)]
    assert model.evaluate_split()["sentences"] == 8
    if too_long == "cut":
        assert model.classify(texts) == model.classify([test_rows.words(30)])
    else:
        with pytest.raises(aj.UserError, match="Text 1 has 92 tokens"):
            model.classify(texts)


@pytest.mark.parametrize("kind", ROWS)
def test_a_second_start_parses_nothing(tokenizer, tmp_path, monkeypatch, kind):
    first = prepared(tokenizer, kind, write_splits(tmp_path, kind))

    def refuse(*_):
        raise AssertionError("a file is parsed")

    monkeypatch.setattr(Split, "__iter__", refuse)
    for again in (prepared(tokenizer, kind, tmp_path), Mixture(first.config).prepared(tokenizer)):
        assert (again.config, again.fingerprints) == (first.config, first.fingerprints)
    write_lines(tmp_path / "val.jsonl", [json.dumps(ROWS[kind](str(tmp_path), 1))] * 2)
    with pytest.raises(AssertionError, match="is parsed"):
        prepared(tokenizer, kind, tmp_path)


@pytest.mark.parametrize("kind", ["translation", "classification", "masked_lm", "causal_lm"])
def test_a_subclass_that_changes_the_texts_gets_its_own_tokens(tokenizer, tmp_path, kind):
    spelling = [str.upper]

    @register_task("respelled")
    class Respelled(KINDS[kind]):
        def open(self, split):
            plain = super().open(split)
            return dataclasses.replace(
                plain, read=lambda: ((spelling[0](text), *rest) for text, *rest in plain)
            )

    def rows(name, folder):
        return jax.tree.map(
            np.ndarray.tolist, prepared(tokenizer, name, folder).tasks[name].batch(np.arange(2))
        )

    plain = rows(kind, write_splits(tmp_path / "plain", kind))
    for spelling[0] in (str.upper, str.lower):
        folder = tmp_path / spelling[0].__name__
        for split, start in (("train", ""), ("val", "So ")):
            respelled = (ROWS[kind](spelling[0](start + text), n) for n, text in enumerate(TEXTS))
            write_lines(folder / f"{split}.jsonl", map(json.dumps, respelled))
        assert rows("respelled", tmp_path / "plain") == rows(kind, folder) != plain


@pytest.mark.parametrize(
    ("kind", "header", "row", "keys", "message"),
    [
        ("contrastive", "premise,hypothesis,label", ["entailment", "contradiction"], [], "label"),
        ("causal_lm", "prompt,completion,system", TEXTS[:2], [], "system"),
        ("causal_lm", "prompt,completion,id", [1, 2], ["data.columns=prompt"], "completion"),
        ("denoising", "prompt,completion,id", [1, 2], [], "completion"),
    ],
)
def test_a_column_that_the_task_would_need_is_never_unused(
    tokenizer, tmp_path, kind, header, row, keys, message
):
    columns = dict(zip(header.split(","), (TEXTS, TEXTS[::-1], row * 6), strict=True))
    with pytest.raises(aj.UserError, match=message):
        prepared(tokenizer, kind, table(tmp_path / "a.csv", **columns), *keys)


@pytest.mark.parametrize(
    ("truth", "guess", "expected"),
    [
        ("B-LOC M-LOC E-LOC", "B-LOC I-LOC I-LOC", {"f1": 1, "f1_LOC": 1}),
        ("B-LOC M-LOC E-LOC", "B-LOC O E-LOC", {"f1": 0, "f1_LOC": 0}),
        ("PER-B PER-I O", "PER-B O O", {"f1": 0, "f1_PER": 0}),
        ("PER-B PER-I O", "PER-B PER-I O", {"f1": 1, "f1_PER": 1}),
    ],
)
def test_an_entity_is_one_in_every_scheme(truth, guess, expected):
    scores = _entity_scores([truth.split()], [guess.split()])
    assert {name: scores[name] for name in scores if name.startswith("f1")} == expected


@pytest.mark.parametrize("edition", [1, 2])
def test_tasks_that_share_their_data_keys_resume_with_what_each_found(tokenizer, tmp_path, edition):
    path = table(tmp_path / "a.csv", text=TEXTS, label=[0, 1] * 6)
    keys = ("tasks.a.kind=classification", "tasks.b.kind=regression", f"data.path={path}")
    stored = (
        tiny(*keys, "data.edition=1")
        if edition == 1
        else Mixture(tiny(*keys)).prepared(tokenizer).config
    )
    stored = loads(
        dumps(Mixture(stored).with_model(vocab_size=tokenizer.size).config).encode(), "run"
    )
    moved = shutil.move(path, tmp_path / "b.csv")
    again = Mixture(record.resumed(tiny(*keys, f"data.path={moved}"), stored)).prepared(tokenizer)
    changes = record.changes(stored, again.config, tmp_path, prepared=True)
    assert all("data.path" in change for change in changes)
    assert [task.data.found_labels for task in again.tasks.values()] == [("label",)] * 2
