"""What a researcher brings: rows in memory, an optimizer, a logger and a task."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pandas
import pytest

import attn_jax as aj
from attn_jax.data.files import memory
from attn_jax.models import named_weights
from attn_jax.runner import budget
from attn_jax.tasks.mixture import Mixture
from tests.helpers import (
    TINY,
    assert_same_weights,
    finish,
    generated,
    log_of,
    losses_of,
    start,
    tiny,
    write_lines,
)
from tests.runner import own_task

PAIRS = {"train": generated("train", 300), "validation": generated("val", 11)}
KEEP_TWO = "train.average=2"  # checkpoints, so that the last can be taken away


class Indexed:
    """As little as a dataset may offer."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)]


def first_batch(config, data=None):
    mixture = Mixture(config if data is None else aj.runner.run._with_rows(config, data))
    mixture = mixture.prepared(mixture.make_tokenizer())
    return jax.tree.leaves([task.batch(np.arange(40)) for task in mixture.tasks.values()])


@pytest.mark.long
def test_rows_in_memory_train_and_resume_as_the_same_rows_in_files(corpus, tmp_path):
    aj.train(tiny(f"data.path={corpus}", KEEP_TWO), tmp_path / "files")
    aj.train(tiny(KEEP_TWO), memory := tmp_path / "memory", data=PAIRS)
    assert losses_of(memory) == losses_of(tmp_path / "files")
    shutil.rmtree(memory / "checkpoints" / "12")
    aj.train(tiny(KEEP_TWO), memory, data=PAIRS)
    assert_same_weights(memory, tmp_path / "files")
    with pytest.raises(aj.UserError, match="data"):
        aj.train(tiny("train.steps=20"), memory, data={"train": PAIRS["train"][::-1]})


@pytest.mark.parametrize(
    "shape",
    [
        lambda pairs: pandas.DataFrame(pairs, columns=["en", "de"])[["de", "en"]],
        lambda pairs: pandas.DataFrame(pairs),
        lambda pairs: Indexed([{"translation": {"de": de, "en": en}} for en, de in pairs]),
        lambda pairs: dict(zip(["en", "de"], zip(*pairs, strict=True), strict=True)),
        np.array,
    ],
)
def test_any_sequence_of_pairs_gives_the_files_batches(corpus, shape):
    given = first_batch(tiny(), {"train": shape(PAIRS["train"])})
    np.testing.assert_equal(given, first_batch(tiny(f"data.path={corpus}")))


def test_every_task_of_a_mixture_takes_rows(multi_task_config, encoder_data):
    lines = {
        s: (encoder_data / "text" / f"{s}.txt").read_text().splitlines() for s in ("train", "val")
    }
    labelled = (encoder_data / "labels" / "train.tsv").read_text().split("\n")[:-1]
    frame = pandas.DataFrame([row.split("\t") for row in labelled], columns=["text", "label"])
    data = {"german": PAIRS, "words": lines, "clauses": {"train": frame}}
    np.testing.assert_equal(first_batch(multi_task_config, data), first_batch(multi_task_config))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PAIRS["train"], "must name its splits"),
        ({"training rows": []}, 'no "train"'),
        ({"train": {("a", "b")}}, "not a set"),
        ({"train": [("a", "b"), 3]}, r"data\['train'\]\[1\]"),
    ],
)
def test_what_is_no_rows_is_refused(data, message):
    with pytest.raises(aj.UserError, match=message):
        memory.stored(data, tiny().data)


@pytest.mark.long
def test_an_optimizer_of_ones_own_makes_the_steps(tmp_path):
    def after(rate):
        run = aj.train(tiny("train.steps=1"), tmp_path / str(rate), optimizer=optax.sign_sgd(rate))
        return named_weights(aj.load(run).model)["embedding.table"]

    # Any schedule, clipping or decay on top would change the size of the step.
    assert np.abs(after(0.25) - after(0.75)).max() == pytest.approx(0.5, abs=1e-6)


@pytest.mark.long
def test_it_resumes_exactly_and_another_that_does_not_fit_is_refused(tmp_path):
    aj.train(tiny(KEEP_TWO), whole := tmp_path / "whole", optimizer=optax.lion(1e-3))
    shutil.rmtree((cut := shutil.copytree(whole, tmp_path / "cut")) / "checkpoints" / "12")
    for other in (optax.adam(1e-3), None):
        with pytest.raises(aj.UserError, match="optimizer"):
            aj.train(tiny(KEEP_TWO), cut, optimizer=other)
    aj.train(tiny(KEEP_TWO), cut, optimizer=optax.lion(1e-3))
    assert_same_weights(cut, whole)
    assert aj.load(cut, checkpoint=8).translate(["A dog."])


@pytest.mark.long
def test_callbacks_get_each_line_and_one_that_raises_stops_the_run_after_a_save(tiny_run, tmp_path):
    def fail(line):
        if line["step"] == 2:
            raise KeyError("no account")

    with pytest.raises(KeyError, match="no account"):
        aj.train(tiny(), tmp_path, callbacks=[fail])
    assert list((tmp_path / "checkpoints").iterdir())
    before, seen = len(log_of(tmp_path)), []
    aj.train(tiny(), tmp_path, callbacks=[seen.append])
    assert seen == log_of(tmp_path)[before:] != []
    assert_same_weights(tmp_path, tiny_run)


def test_an_epoch_sees_each_row_once(corpus):
    config = tiny(f"data.path={corpus}", "train.steps=none", "train.epochs=3")
    mixture = Mixture(config)
    mixture = mixture.prepared(mixture.make_tokenizer())
    seen = mixture.tasks["translation"].batch(np.arange(budget.in_steps(mixture).steps * 256 // 32))
    pairs = jax.tree.leaves(seen)[1].max(axis=-1).sum()
    assert 3 * 300 <= pairs < 3 * 300 + 256 // 4


def test_rows_grow_unless_long_examples_are_to_be_left_out_or_cut(corpus):
    def pairs_in_an_epoch(*settings):
        mixture = Mixture(tiny(f"data.path={corpus}", "data.row_length=10", *settings))
        task = mixture.prepared(mixture.make_tokenizer()).tasks["translation"]
        return jax.tree.leaves(task.batch(np.arange(task.rows_per_epoch())))[1].max(axis=-1).sum()

    assert pairs_in_an_epoch("data.too_long=skip") < pairs_in_an_epoch("data.too_long=cut") == 300
    assert pairs_in_an_epoch() == 300


COUNTING = (
    *("task.kind=word_count", "model.decoder_layers=0", "optimizer.learning_rate=0.05"),
    *("train.steps=40", "train.validate_every=20", "train.checkpoint_every=20"),
)


@pytest.fixture
def texts(tmp_path):
    for split, name in (("train", "train"), ("validation", "val")):
        write_lines(tmp_path / "texts" / f"{name}.txt", [en for en, _ in PAIRS[split]])
    return tmp_path / "texts"


@pytest.mark.long
def test_a_task_in_one_file_trains_sharded_resumes_is_evaluated_reported_and_predicts(
    texts, tmp_path
):
    def command(*arguments, status=0, **options):
        process = start(*arguments, "--import", Path(own_task.__file__), devices=2, **options)
        return finish(process, status)[0]

    settings = (*TINY, *COUNTING, f"data.path={texts}", "mesh.fsdp=2", KEEP_TWO)
    spy = (
        "from attn_jax.training import loop\nrun = loop.Loop.run\n"
        "def spy(self, state):\n"
        "    print(state.weights['heads.word_count.direction'].addressable_shards[0].data.shape)\n"
        "    return run(self, state)\n"
        "loop.Loop.run = spy"
    )
    run = tmp_path / "run"
    assert "(8, 1)" in command("train", "demo", "--out", run, *settings, before=spy)
    shutil.rmtree((cut := shutil.copytree(run, tmp_path / "cut")) / "checkpoints" / "40")
    command("train", "demo", "--out", cut, *settings)
    assert_same_weights(cut, run)

    last, model = log_of(run)[-1], aj.load(run)
    assert last["loss"] < 0.2 * log_of(run)[0]["loss"]
    scored = json.loads(command("evaluate", run, "--split", "val", "--checkpoint", 40, "--json"))
    assert scored["relative_miss"] == pytest.approx(last["val_relative_miss"], rel=1e-3)
    assert scored == pytest.approx(aj.load(run, checkpoint=40).evaluate_split("val"), rel=1e-3)
    sentence = PAIRS["validation"][0][0]
    assert float(command("predict", run, sentence)) == pytest.approx(
        model.predict([sentence])[0], rel=1e-3
    )
    assert "relative_miss" in command("report", run)

    _, errors = finish(start("predict", run, sentence), status=2)
    assert "word_count" in errors
    assert "--import" in errors


@pytest.mark.long
def test_init_keeps_a_head_of_ones_own_or_says_that_it_stays_behind(texts, tmp_path, capfd):
    counting = (*COUNTING, f"data.path={texts}")
    first = aj.train(tiny(*counting, "train.steps=4"), tmp_path / "first")
    again = tiny(*counting, f"init={first.folder}", "train.steps=1", "train.freeze=heads")
    kept, given = (
        named_weights(aj.load(run).model)["heads.word_count.direction"]
        for run in (aj.train(again, tmp_path / "second"), first)
    )
    assert given.any()
    np.testing.assert_array_equal(kept, given)
    capfd.readouterr()
    other = tiny(*counting, f"init={first.folder}", "train.steps=1", "task.kind=masked_lm")
    aj.train(other, tmp_path / "third")
    assert "Left behind" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["absent.py", "absent_module"])
def test_an_import_that_is_not_there_is_refused(command, name):
    assert name in command("plan", "demo", "--import", name, status=2)[1]
