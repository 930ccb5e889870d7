import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.models import Linear, Tokens, named_weights
from attn_jax.models.heads import pool
from attn_jax.tasks import Loss, Task, register_task
from attn_jax.tasks.encoder.classification import Classification
from attn_jax.tasks.mixture import Mixture
from attn_jax.training.gradients import batch_gradient
from tests.helpers import assert_same_weights, generated, log_of, losses_of, tiny, write_lines


def test_a_multi_task_run_improves_every_task(multi_task_run):
    first, *_, last = log = log_of(multi_task_run)
    parts = {
        "german/translation_loss": 1,
        "words/masked_lm_loss": 1,
        "clauses/classification_loss": 0.5,
    }
    for name in parts:
        assert last[name] < 0.8 * first[name]
    parts["words/next_sentence_loss"] = 1
    assert last["loss"] == pytest.approx(sum(weight * last[name] for name, weight in parts.items()))
    middle = next(line for line in log if line["step"] == 80)
    assert last["german/val_loss"] < middle["german/val_loss"]
    assert last["words/val_loss"] < middle["words/val_loss"]
    assert last["clauses/val_accuracy"] > 0.9


@pytest.mark.long
def test_a_multi_task_run_resumes_exactly(multi_task_run, multi_task_config, tmp_path):
    folder = shutil.copytree(multi_task_run, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints" / "160")
    aj.train(multi_task_config, folder)
    assert_same_weights(folder, multi_task_run)
    assert losses_of(folder) == losses_of(multi_task_run)


def test_a_batch_with_no_chosen_token_has_loss_zero(encoder_data):
    mixture = Mixture(
        tiny(
            "task.kind=masked_lm", "task.next_sentence=false", f"data.path={encoder_data / 'text'}"
        )
    )
    mixture = mixture.prepared(mixture.make_tokenizer())
    rows = mixture.tasks["masked_lm"].batch(np.arange(2))
    batch = jax.tree.map(
        lambda a: a[None], {"masked_lm": rows._replace(counted=rows.counted & False)}
    )

    def gradient(key):
        return batch_gradient(mixture.objective(), mixture.random_weights(key), {}, batch, key)

    assert all((leaf == 0).all() for leaf in jax.tree.leaves(jax.jit(gradient)(jax.random.key(0))))


def test_pooling_keeps_packed_texts_apart():
    x, segments = jnp.arange(5.0).reshape(1, 5, 1), jnp.array([[1, 1, 2, 2, 0]])
    tokens = aj.models.Tokens(segments, segments, jnp.array([[0, 1, 0, 1, 0]]))
    assert pool(x, tokens, 2).ravel().tolist() == [0.5, 2.5]
    assert pool(x, tokens, 2, "first").ravel().tolist() == [0, 2]
    assert pool(x, tokens, 2, query=jnp.array([50.0])).ravel().tolist() == [1, 3]


def test_accuracy_and_f1_are_those_of_the_predictions(multi_task_run, tmp_path):
    model, texts = aj.load(multi_task_run), [source for source, _ in generated("test", 40)]
    truth = ["simple" if index % 3 else "complex" for index in range(40)]
    rows = [f"{text}\t{label.upper()}" for text, label in zip(texts, truth, strict=True)]
    scores = model.evaluate_file(write_lines(tmp_path / "a.tsv", rows), task="clauses")
    pairs = [
        (guess.label, label) for guess, label in zip(model.classify(texts), truth, strict=True)
    ]
    hits = pairs.count(("simple", "simple"))
    precision, recall = (
        hits / sum(guess == "simple" for guess, _ in pairs),
        hits / truth.count("simple"),
    )
    assert scores["accuracy"] == sum(guess == label for guess, label in pairs) / 40
    assert scores["f1_simple"] == pytest.approx(2 * precision * recall / (precision + recall))
    assert "f1" not in scores
    with pytest.raises(aj.UserError, match="takes no beam"):
        model.evaluate_file(tmp_path / "a.tsv", task="clauses", beam=2)
    with pytest.raises(aj.UserError, match="label 'odd'"):
        model.evaluate_file(write_lines(tmp_path / "b.tsv", ["A dog sleeps.\todd"]), task="clauses")


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        (("+1", "-1"), "+1"),
        (("0", "1"), "1"),
        (("negative", "positive"), "positive"),
        (("spam", "valid"), None),
        (("1", "2"), None),
    ],
)
def test_each_f1_names_its_label(multi_task_run, tmp_path, labels, positive):
    model, texts = aj.load(multi_task_run), [source for source, _ in generated("test", 40)]
    tasks = dict(model.config.tasks)
    tasks["clauses"] = dataclasses.replace(tasks["clauses"], labels=labels)
    model.config = dataclasses.replace(model.config, tasks=tasks)
    truth, guesses = [labels[n % 3 > 0] for n in range(40)], model.predict(texts, task="clauses")
    path = write_lines(tmp_path / "a.tsv", map("\t".join, zip(texts, truth, strict=True)))
    scores = model.evaluate_file(path, task="clauses")
    expected = {}
    for label in labels:
        hits = sum(a == b == label for a, b in zip(truth, guesses, strict=True))
        expected[label] = pytest.approx(2 * hits / (truth + guesses).count(label))
    assert {label: scores[f"f1_{label}"] for label in labels} == expected
    assert scores[f"f1_{labels[0]}"] != scores[f"f1_{labels[1]}"]
    assert scores.get("f1") == expected.get(positive)


def test_a_score_that_is_nan_is_an_error(multi_task_run, tmp_path):
    register_task("nan")(type("NaN", (Task,), {"evaluate": lambda *_, **__: {"loss": np.nan}}))
    mixture, predictor = Mixture(tiny("task.kind=nan")), aj.load(multi_task_run).predictor
    with pytest.raises(aj.UserError, match="loss is NaN"):
        mixture.evaluate(mixture.tasks["nan"], predictor)
    with pytest.raises(aj.UserError, match="loss is NaN"):
        mixture.evaluate_file(mixture.tasks["nan"], predictor, tmp_path)


def test_masked_lm_scores_a_text_of_one_word_and_reads_a_long_one_around_its_mask(
    multi_task_run, tmp_path
):
    model = aj.load(multi_task_run)
    assert model.evaluate_file(write_lines(tmp_path / "a.txt", ["the"]), task="words")["loss"] > 0
    text = "the " * 2000 + "[MASK] sleeps."
    with pytest.raises(aj.UserError, match="Text 1 has 2,0"):
        model.fill_mask(text)
    cutting = dataclasses.replace(model.predictor, cuts=True)
    assert len(model.tasks["words"].fill_mask(cutting, text, 3)) == 3


@pytest.mark.long
def test_pre_training_on_one_file_then_fine_tuning_on_pairs(tmp_path, encoder_data):
    small = (
        "model.encoder_layers=1",
        "model.d_model=16",
        "model.d_ff=16",
        "train.steps=2",
        "train.batch_tokens=256",
    )
    bert = aj.train(
        aj.load_config("bert-tiny", *small, f"data.path={encoder_data / 'text' / 'train.txt'}"),
        tmp_path / "bert",
    )
    assert bert.metrics[-1]["val_mask_unigram_loss"] < bert.metrics[-1]["val_mask_loss"]
    rows = [
        f'{{"premise": "{en}", "hypothesis": "{de}", "label": {n % 3}}}'
        for n, (en, de) in enumerate(generated("val"))
    ]
    settings = (
        f"init={bert.folder}",
        f"data.path={write_lines(tmp_path / 'a.jsonl', rows)}",
        "train.steps=1",
    )
    tuned = aj.load(
        aj.train(
            aj.load_config("fine-tune", *settings, "train.freeze=heads.*.pooler"),
            tmp_path / "tuned",
        )
    )
    assert list(tuned.classify([("A dog.", "Ein Hund.")])[0].probabilities) == ["0", "1", "2"]
    pooler = named_weights(aj.load(bert).model)["heads.masked_lm.next_sentence.pooler.kernel"]
    assert (named_weights(tuned.model)["heads.classification.pooler.kernel"] == pooler).all()


@register_task("parity")
class Parity(Task):
    """Whether each token's id is odd."""

    def head(self, rngs):
        return Linear(self.config.model.d_model, 2, rngs=rngs)

    def batch(self, rows):
        ids = np.stack([np.random.default_rng(row).integers(10, 20, 8) for row in rows])
        return Tokens(ids, np.ones_like(ids), np.broadcast_to(np.arange(8), ids.shape))

    def losses(self, model, batch, key):
        each = aj.ops.cross_entropy(
            model.heads[self.name](model.encode(batch, key=key)), batch.ids % 2
        )
        return {"parity": Loss((each * batch.segments).sum(), batch.segments.sum())}


@pytest.mark.long
def test_a_task_of_ones_own_trains_beside_a_built_in_one_and_can_be_planned(tmp_path):
    config = tiny(
        "tasks.odd.kind=parity",
        "tasks.german.kind=translation",
        "train.steps=60",
        "train.microbatches=3",
    )
    config = dataclasses.replace(
        config, optimizer=dataclasses.replace(config.optimizer, learning_rate=0.02)
    )
    run = aj.train(config, tmp_path)
    assert run.metrics[-1]["odd/parity_loss"] < 0.2 < run.metrics[0]["odd/parity_loss"]
    assert aj.runner.plan(config).parameters == aj.models.count_parameters(aj.load(run).model)


def test_predict_reads_a_line_with_a_tab_as_classify_does(multi_task_run, command, monkeypatch):
    read = []
    monkeypatch.setattr(Classification, "predict", lambda _, __, texts: read.extend(texts) or texts)
    command("predict", multi_task_run, "--task", "clauses", "A dog.\tA cat.")
    assert read == [("A dog.", "A cat.")]
