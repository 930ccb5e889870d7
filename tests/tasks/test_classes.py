"""Class weights, each class's scores, and labels that a model never learned."""

import collections

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import special

import attn_jax as aj
from attn_jax.tasks.encoder.base import text_logits
from attn_jax.tasks.mixture import Mixture
from attn_jax.viz import Confusion
from tests.helpers import generated, tiny, transformers, write_lines
from tests.pretrained.oracle import sklearn
from tests.pretrained.test_families import TEXTS, saved

long = pytest.mark.long
LABELS = ["rare"] * 2 + ["<b>some</b>"] * 6 + ["many"] * 12


def skewed(folder, *keys):
    texts = [english for english, _ in generated("train", 20)]
    path = write_lines(folder / "a.tsv", ["text\tlabel", *map("{}\t{}".format, texts, LABELS)])
    mixture = Mixture(
        tiny("task.kind=classification", "data.corpus=none", f"data.path={path}", *keys)
    )
    return mixture.prepared(mixture.make_tokenizer()), texts, path


@pytest.mark.parametrize(
    ("setting", "weights"),
    [
        ("balanced", [20 / 18, 20 / 36, 20 / 6]),
        pytest.param("rare:5,many:0.5", [1, 0.5, 5], marks=long),
    ],
)
def test_the_loss_is_the_mean_that_the_weights_give(tmp_path, setting, weights):
    mixture = skewed(tmp_path, f"task.class_weights={setting}")[0]
    (task,), model = mixture.tasks.values(), nnx.jit(mixture.build_model)(jax.random.key(0))
    batch = task.batch(np.arange(task.rows_per_epoch()))
    logits, (total, weight) = jax.jit(
        lambda: (
            text_logits(model, batch.tokens, name=task.name),
            task.losses(model, batch, None)["classification"],
        )
    )()
    classes, by_name = (
        batch.labels[batch.labels > 0] - 1,
        dict(zip(sorted(set(LABELS)), weights, strict=True)),
    )
    each = -special.log_softmax(logits[batch.labels > 0], axis=1)[np.arange(20), classes]
    assert total / weight == pytest.approx(
        np.average(each, weights=[by_name[task.settings.labels[n]] for n in classes])
    )


@pytest.mark.parametrize(
    ("setting", "words"), [("rar:2", "no label is 'rar'.*rare"), ("2,1", "as in spam:10")]
)
def test_weights_that_cannot_be_read_get_the_cure(tmp_path, setting, words):
    with pytest.raises(aj.UserError, match=words):
        skewed(tmp_path, f"task.class_weights={setting}")


@long
def test_each_classs_scores_and_the_confusion_are_those_of_scikit_learn(tmp_path, command):
    mixture, texts, path = skewed(tmp_path, "task.class_weights=balanced")
    model = aj.load(run := aj.train(mixture.config, tmp_path / "run"))
    scores, guesses = model.evaluate_file(path), model.predict(texts)
    names = sorted(set(LABELS))
    expected = sklearn.precision_recall_fscore_support(
        LABELS, guesses, labels=names, zero_division=0
    )
    assert_allclose(
        [[scores[f"{each}_{name}"] for name in names] for each in ("precision", "recall", "f1")],
        expected[:3],
    )
    counted = {(a, b): n for a, row in scores["confusion"].items() for b, n in row.items()}
    assert counted == collections.Counter(zip(LABELS, guesses, strict=True))
    assert (
        str(scores["confusion"])
        in command("evaluate", run.folder, "--data", path, "--out", tmp_path / "a.png")[0]
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_confusion_matrix_shows_the_worst_labels_as_text(tmp_path):
    found = Confusion({f"<i>{n}": {f"<i>{n}": 9} for n in range(30)} | {"$a$": {"<i>29": 3}})
    assert str(found).splitlines()[-1].split() == ["$a$", *"0" * 18, "3", "0"]
    found.save(tmp_path / "a.html")
    assert "<i>" not in (tmp_path / "a.html").read_text()


def assert_as_the_pipeline(name, texts, labels):
    peer, ours, largest = (
        transformers.pipeline("zero-shot-classification", str(name)),
        aj.load(name),
        0,
    )
    for own in (labels, labels[:1]):
        for found, expected in zip(ours.classify(texts, labels=own), peer(texts, own), strict=True):
            difference = np.subtract(
                [found.probabilities[n] for n in expected["labels"]], expected["scores"]
            )
            largest = max(largest, abs(difference).max())
    print(largest)
    assert largest < 1e-4
    return ours


@pytest.mark.parametrize("family", ["bart", pytest.param("roberta", marks=long)])
def test_zero_shot_probabilities_are_those_of_transformers(tmp_path, family):
    saved(tmp_path / "nli", f"{family}-classification")
    ours = assert_as_the_pipeline(tmp_path / "nli", TEXTS[:3], ["a dog", "red"])
    with pytest.raises(aj.UserError, match="where a label goes"):
        ours.classify("A dog.", labels=["a"], hypothesis="It is.")


@long
def test_bart_large_mnli_classifies_by_new_labels():
    texts = ["The team won the cup after extra time.", "Shares fell as the bank raised its rate."]
    found = assert_as_the_pipeline(
        "facebook/bart-large-mnli", texts, ["sport", "finance", "cooking"]
    )
    assert [each.label for each in found.classify(texts, labels=["finance", "sport"])] == [
        "sport",
        "finance",
    ]
