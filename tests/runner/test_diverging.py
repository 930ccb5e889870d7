"""NaN is never saved, never the best, and never costs the checkpoint before it."""

import math

import jax
import jax.numpy as jnp
import optax
import pytest
from etils import epath

import attn_jax as aj
from attn_jax.tasks.encoder_decoder.translation import Translation
from attn_jax.training import checkpoints
from attn_jax.training.ledger import Ledger
from attn_jax.training.step import State
from tests.helpers import log_of, tiny


def steps_in(run):
    return checkpoints.saved_steps(epath.Path(run) / "checkpoints")


def sgd_with(rate):
    """Its update at step 8, where a checkpoint is due, has this rate."""
    return optax.sgd(lambda count: jnp.where(count == 7, rate, 0.01))


def test_an_update_that_makes_the_weights_nan_is_never_saved(tmp_path):
    with pytest.raises(aj.UserError, match="weights NaN or infinite at step 8"):
        aj.train(tiny("train.steps=8"), tmp_path, optimizer=sgd_with(math.nan))
    assert steps_in(tmp_path) == [4]
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.long
def test_a_retry_goes_on_from_before_a_checkpoint_that_diverged(tmp_path):
    for steps in (8, 12):  # the last checkpoint, and one on the way
        with pytest.raises(aj.UserError, match="NaN or infinite at step 9"):
            aj.train(tiny(f"train.steps={steps}"), tmp_path, optimizer=sgd_with(1e35))
        assert steps_in(tmp_path) == [4]
    assert aj.train(tiny(), tmp_path, optimizer=sgd_with(0.01)).step == 12
    assert steps_in(tmp_path) == [12]
    assert [line["step"] for line in log_of(tmp_path)] == [2, 4, 6, 8, 10, 12]


def test_a_validation_of_nan_is_never_the_best_nor_a_result(tmp_path, monkeypatch, capsys):
    losses = iter([math.nan, math.nan, math.nan, 2.0, 3.0])
    monkeypatch.setattr(
        Translation, "evaluate", lambda *_, **__: {"bleu": 0.0, "loss": next(losses)}
    )
    keys = ("train.validate_every=4", "train.checkpoint_every=100")
    with pytest.raises(aj.UserError, match="No validation of this run gave a number"):
        aj.train(tiny(*keys, "train.steps=8"), tmp_path)
    assert not steps_in(tmp_path)
    aj.train(tiny(*keys), tmp_path)
    assert "is that of step 8" in capsys.readouterr().err
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_the_loss_breaks_a_tie():
    ledger = Ledger()
    for ledger.step, score, loss in [(1, 0, 0.7), (2, 0, 0.5), (3, 0, 0.6), (4, -1, 0.1)]:
        ledger.note_score(score, loss)
    assert (ledger.best_step, ledger.stale) == (2, 2)


def test_a_weight_with_no_axes_keeps_its_shape_in_a_checkpoint(tmp_path):
    state = State({"gate": jnp.float32(0.5)}, {"gate": jnp.float32(2)})
    writer = checkpoints.CheckpointWriter(folder := epath.Path(tmp_path), Ledger())
    writer.save(state, Ledger(step=1))
    writer.close()
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((), a.dtype, sharding=a.sharding), state)
    read = checkpoints.read_state(folder, 1, shapes)
    assert [each.tolist() for each in jax.tree.leaves(read)] == [0.5, 2.0]
