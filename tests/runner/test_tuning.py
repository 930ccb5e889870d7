"""The search, on made-up scores. `test_comparing.py` trains one."""

import dataclasses
import math

import pytest

from attn_jax.config.study import TUNING_SEED
from attn_jax.runner import report, speeds, study_folder, sweep, sweeping, tuning
from attn_jax.storage import as_path

STUDY = """
extends = "recall"
seeds = [0, 1]
model.decoder_layers = 1
[variants.a]
[variants.b]
model.d_ff = 32
[tune]
"""


@pytest.fixture
def searched(tmp_path, monkeypatch):
    def search(tune, goodness, **options):
        def attempt(trial, quietly):
            ran.append(trial)
            state = "failed" if goodness(trial.config) is None else "finished"
            return dataclasses.replace(trial, state=state), 0

        def standing(trial):
            return -math.inf if trial.state == "failed" else goodness(trial.config)

        ran = []
        monkeypatch.setattr(sweeping, "attempt", attempt)
        monkeypatch.setattr(tuning, "_standing", standing)
        monkeypatch.setattr(speeds, "measure", lambda folder: None)
        (tmp_path / "study.toml").write_text(STUDY + tune)
        result = sweep(tmp_path / "study.toml", tmp_path / "out", **options)
        return ran, result, [e.tuning for e in study_folder.read(as_path(result.folder))]

    return search


def test_each_variant_gets_its_own_best_and_an_edge_widens_the_search_or_is_marked(searched):
    def goodness(config):
        best = 0.004 if config.model.d_ff == 32 else 1.0
        return -abs(math.log(config.optimizer.learning_rate / best))

    ran, result, (a, b) = searched("optimizer.learning_rate = [0.001, 0.002, 0.004]", goodness)
    assert (a["values"], a["edge"]) == ({"optimizer.learning_rate": 0.016}, [*a["values"]])
    assert (b["values"], b["edge"]) == ({"optimizer.learning_rate": 0.004}, [])
    assert [trial.seed for trial in ran] == [TUNING_SEED] * 9 + [0, 1, 0, 1]
    rates = [trial.config.optimizer.learning_rate for trial in result.trials]
    assert rates == [0.016, 0.016, 0.004, 0.004]


def test_a_setting_that_fails_loses_and_a_value_that_a_key_cannot_take_is_not_tried(searched):
    def goodness(config):
        return None if config.model.d_ff == 32 or config.model.dropout else 1.0

    ran, result, (a, b) = searched("model.dropout = [0, 0.1]", goodness)
    assert (a["values"], a["edge"], b) == ({"model.dropout": 0}, ["model.dropout"], {})
    assert len(ran) == 6
    assert [trial.state for trial in result.trials] == ["finished"] * 2 + ["failed"] * 2
    assert [row.failed for row in report(result).rows] == [0, 2]


def test_a_shard_takes_whole_variants(searched):
    ran, *_ = searched('model.activation = ["relu", "silu"]', lambda config: 1.0, shard=(1, 2))
    assert [trial.variant[0] for trial in ran] == ["b"] * 4
