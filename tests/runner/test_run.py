import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

import attn_jax as aj
from attn_jax.models import named_weights
from attn_jax.planning.chips import CHIPS, Chip
from attn_jax.runner.lock import locked
from attn_jax.tasks import Loss, register_task
from attn_jax.tasks.encoder_decoder.translation import Translation
from attn_jax.training.checkpoints import saved_steps
from tests.helpers import (
    TINY,
    assert_same_weights,
    finish,
    log_of,
    losses_of,
    start,
    tiny,
    write_corpus,
    write_lines,
)


@pytest.fixture
def copied_run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "moved ü")


def steps_in(run):
    return saved_steps(epath.Path(run) / "checkpoints")


def test_the_folder_explains_itself(tiny_run):
    log = log_of(tiny_run)
    assert [line["step"] for line in log] == [2, 4, 6, 8, 10, 12]
    assert 0.9 * 12 * 256 < log[-1]["target_tokens"] <= 12 * 256
    assert 0 < log[0]["seconds"] < log[-1]["seconds"]
    assert json.loads((tiny_run / "run.json").read_text())["versions"]["jax"] == jax.__version__
    assert steps_in(tiny_run) == [12]


def test_training_learns_and_validates(trained_run):
    log = log_of(trained_run)
    assert [line["step"] for line in log if "val_bleu" in line] == [200, 400]
    assert log[-1]["val_bleu"] > 50


def test_a_finished_run_is_left_alone_and_can_be_extended(copied_run, tiny_run):
    aj.train(tiny("optimizer.learning_rate=0.5", "train.average=3", "train.steps=9"), copied_run)
    assert_same_weights(copied_run, tiny_run)
    assert (copied_run / "config.toml").read_text() == (tiny_run / "config.toml").read_text()
    aj.train(tiny("optimizer.learning_rate=0.5", "decode.beam=2"), copied_run)
    stored = aj.load_config(copied_run / "config.toml")
    assert (stored.optimizer.learning_rate, stored.decode.beam) == (0.006, 2)
    run = aj.train(tiny("train.steps=14"), copied_run)
    assert [line["step"] for line in run.metrics] == [2, 4, 6, 8, 10, 12, 14]


def test_another_shape_or_seed_is_refused_with_the_difference(copied_run):
    with pytest.raises(
        aj.UserError, match=r"model.d_ff was 32 and is now 64; train.seed was 0 and is now 1"
    ):
        aj.train(tiny("model.d_ff=64", "train.seed=1"), copied_run)


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    aj.train(tiny(f"data.path={write_corpus(tmp_path / 'a')}"), tmp_path / "run")
    aj.train(tiny(f"data.path={write_corpus(tmp_path / 'b')}"), tmp_path / "run")
    with pytest.raises(aj.UserError, match=r"data .* has changed"):
        aj.train(tiny(f"data.path={write_corpus(tmp_path / 'b', train=299)}"), tmp_path / "run")


def test_a_second_run_and_a_foreign_folder_are_refused(tmp_path):
    with locked(epath.Path(tmp_path)), pytest.raises(aj.UserError, match="Another run"):
        aj.train(tiny(), tmp_path)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(aj.UserError, match="not a run"):
        aj.train(tiny(), tmp_path)


@pytest.mark.long
def test_unusable_pairs_are_counted_and_minutes_end_a_run(tmp_path, capsys):
    write_lines(tmp_path / "train.en", ["a b", " ", "a " * 99, "c"])
    write_lines(tmp_path / "train.de", ["c d", "e", "f", ""])
    keys = (f"data.path={tmp_path}", "data.too_long=skip", "train.minutes=0.005")
    run = aj.train(tiny(*keys), tmp_path / "run")
    assert "2 with an empty side and 1 longer than data.row_length=32" in capsys.readouterr().err
    assert run.metrics[-1]["seconds"] >= 0.3
    assert run.metrics[-1]["learning_rate"] == 0


@register_task("poisoned")
class Poisoned(Translation):
    """Its loss is NaN from step 7 on."""

    def batch(self, rows):
        return super().batch(rows), np.float32(np.where(rows >= 6 * 8, np.nan, 0))

    def blank(self):
        return super().blank(), np.zeros(1, np.float32)

    def losses(self, model, batch, key):
        total, weight = super().losses(model, batch[0], key)["translation"]
        return {"loss": Loss(total * (1 + jnp.sum(batch[1])), weight)}


@pytest.mark.long
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(aj.UserError, match="NaN or infinite at step 7"):
        aj.train(tiny("task.kind=poisoned"), tmp_path)
    assert steps_in(tmp_path) == [4]
    assert all(np.isfinite(weight).all() for weight in jax.tree.leaves(aj.load(tmp_path).model))


def test_patience_stops_the_run_and_the_best_is_kept(tmp_path, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 1.5])
    monkeypatch.setattr(
        Translation, "evaluate", lambda *_, **__: {"bleu": 0.0, "loss": next(losses)}
    )
    config = tiny("train.validate_every=2", "train.patience=2", "train.checkpoint_every=100")
    assert aj.train(config, tmp_path).step == aj.train(config, tmp_path).step == 8
    assert steps_in(tmp_path) == [4, 8]
    final, best, last = (
        aj.load(tmp_path, checkpoint=c).model.embedding.table[...] for c in (None, 4, "last")
    )
    assert (final == best).all()
    assert (final != last).any()


def test_the_final_model_is_the_mean_of_the_last_checkpoints(trained_run):
    final, *parts = (
        named_weights(aj.load(trained_run, checkpoint=c).model) for c in (None, 200, 400)
    )
    jax.tree.map(
        lambda mean, a, b: np.testing.assert_allclose(mean, (a + b) / 2, atol=1e-7), final, *parts
    )
    with pytest.raises(aj.UserError, match="keeps 2"):
        aj.load(trained_run, average=3)


def test_init_takes_shape_and_weights_and_freezing_holds_them(tmp_path, trained_run, translator):
    settings = (
        f"init={trained_run}",
        "train.freeze=embedding,encoder.layers.0",
        "data.row_length=32",
        "train.steps=2",
    )
    config = aj.load_config("demo", *settings, "train.validate_every=0", "data.test=none")
    run = aj.train(config, tmp_path / "a")
    assert run.metrics[0]["loss"] < 2
    before, after = named_weights(translator.model), named_weights(aj.load(run).model)
    for name in before:
        if name.endswith(("kernel", "table")):
            assert (before[name] == after[name]).all() == name.startswith(
                ("embedding", "encoder.layers.0")
            )
    assert aj.train(config, tmp_path / "a").step == 2
    with pytest.raises(aj.UserError, match=r"model\.d_model=48, not 16"):
        aj.train(tiny(f"init={trained_run}"), tmp_path / "b")


@pytest.mark.long
def test_frozen_word_vectors_end_as_they_began(tmp_path):
    vectors = write_lines(tmp_path / "v.txt", ["dog" + " 0.25" * 16])
    model = aj.load(
        aj.train(tiny(f"tokenizer.vectors={vectors}", "train.freeze=embedding"), tmp_path / "run")
    )
    assert (model.model.embedding.table[...][model.tokenizer.encode(["dog"])[0][0]] == 0.25).all()


@pytest.mark.parametrize("name", ["config.toml", "model.safetensors", "tokenizer/tokenizer.model"])
def test_a_damaged_file_is_named(copied_run, name):
    (copied_run / name).write_bytes(b"\x01\x02[")
    with pytest.raises(aj.UserError, match=r"damaged|not valid"):
        aj.load(copied_run)


def test_a_damaged_or_foreign_checkpoint_is_never_loaded(copied_run, trained_run):
    shutil.copytree(trained_run / "checkpoints" / "200", copied_run / "checkpoints" / "200")
    with pytest.raises(aj.UserError, match=r"not a checkpoint of this model.*has shape"):
        aj.load(copied_run, checkpoint=200)
    for path in (copied_run / "checkpoints" / "12" / "weights").glob("ocdbt.process_0/d/*"):
        path.write_bytes(b"")
    with pytest.raises(aj.UserError, match="is damaged"):
        aj.load(copied_run, checkpoint=12)
    assert losses_of(copied_run)


@pytest.mark.long
def test_a_failed_validation_loses_no_step_and_an_old_best_does_not_outlive_validation(
    tmp_path, monkeypatch
):
    scores = iter([{"bleu": 50.0, "loss": 1.0}])

    def evaluate(*_, **__):
        return next(scores, None) or 1 / 0

    monkeypatch.setattr(Translation, "evaluate", evaluate)
    with pytest.raises(ZeroDivisionError):
        aj.train(tiny("train.validate_every=3"), tmp_path)
    assert max(steps_in(tmp_path)) == 6
    aj.train(tiny(), tmp_path)
    assert steps_in(tmp_path) == [3, 12]
    final, last = (aj.load(tmp_path, checkpoint=c).model.embedding.table[...] for c in (None, 12))
    assert (final == last).all()


@pytest.mark.long
def test_a_profile_is_written_for_perfetto_and_xprof(tmp_path):
    aj.train(tiny("train.profile=3"), tmp_path)
    suffixes = {
        path.name.rpartition(".")[2] for path in tmp_path.glob("tensorboard/plugins/profile/*/*")
    }
    assert {"gz", "pb"} <= suffixes


@pytest.mark.long
def test_a_known_chip_gets_its_utilisation_and_its_estimate_logged(tmp_path, monkeypatch):
    monkeypatch.setitem(CHIPS, jax.devices()[0].device_kind, Chip(1e12, 2**30, 1e9, 1e12, 1))
    first = aj.train(tiny(), tmp_path).metrics[0]
    plan = aj.runner.plan(aj.load_config(tmp_path / "config.toml"))
    flops = 2 * plan.flops_per_step
    assert first["estimated_seconds_per_step"] == pytest.approx(plan.estimated_seconds_per_step)
    assert first["seconds_per_step"] == pytest.approx(first["seconds"] / 2, abs=1e-3)
    assert first["flop_utilisation"] == pytest.approx(flops / first["seconds"] / 1e12, rel=0.1)


@pytest.mark.long
def test_layers_that_lie_stacked_train_resume_and_shard_as_they_do_apart(tmp_path):
    keys = ("model.encoder_layers=3", "optimizer.weight_decay=1", "optimizer.schedule=paper")
    keys += ("optimizer.kind=adam", "optimizer.epsilon=1e-4", "train.validate_every=6")
    aj.train(tiny(*keys), tmp_path / "apart")
    aj.train(tiny(*keys, "train.steps=5"), tmp_path / "both")
    mesh = ("model.scan=true", "mesh.fsdp=2", "mesh.tensor=2")
    finish(
        start(
            "train",
            "demo",
            *TINY,
            *keys,
            *mesh,
            "train.steps=8",
            "--out",
            tmp_path / "both",
            devices=4,
        )
    )
    aj.train(tiny(*keys, "model.scan=true"), tmp_path / "both")
    one, other = (aj.load(tmp_path / name, checkpoint=12).model for name in ("apart", "both"))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5),
        *map(jax.tree.leaves, (one, other)),
    )
