"""`check` passes here, and each of its checks fails when what it guards is broken."""

import json
import re

import jax
import pytest

from attn_jax.models import Cache
from attn_jax.ops.backends import blockwise, reference
from attn_jax.planning.chips import CHIPS, Chip
from attn_jax.runner import checking
from attn_jax.runner.checks import Failure, kernels, training
from attn_jax.training import checkpoints, step

pytestmark = pytest.mark.xdist_group("check")


@pytest.fixture(scope="module")
def run():
    return training.SmallRun()


@pytest.fixture
def broken(monkeypatch):
    """Compiled programs would hide a break, and then keep it."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


@pytest.mark.long
def test_all_checks_pass_on_the_devices_at_hand(command, tmp_path, run, monkeypatch):
    monkeypatch.setattr(checking, "SmallRun", lambda: run)
    result = json.loads(command("check", "--out", tmp_path, "--json")[0])
    assert result["passed"]
    assert {check["name"].partition(":")[0] for check in result["checks"]} == {
        *("matrix product", "attention", "steps", "checkpoint", "decoding", "step time")
    }
    assert result["environment"]["jax"] == jax.__version__
    assert not any(tmp_path.iterdir())


def test_a_failure_exits_with_1_and_the_other_checks_still_run(command, monkeypatch):
    checks = [("first", lambda: 1 / 0), ("second", lambda: "fine")]
    monkeypatch.setattr(checking, "_checks", lambda out: checks)
    out, _ = command("check", status=1)
    assert "FAIL  first   ZeroDivisionError" in out
    assert "ok    second  fine" in out


@pytest.mark.long
def test_a_known_chip_gets_its_step_time_beside_the_estimate(run, monkeypatch):
    monkeypatch.setitem(CHIPS, jax.devices()[0].device_kind, Chip(1e11, 1, 1e10, 1e11, 1e9))
    monkeypatch.setattr(training, "_TIMED_TOKENS", 128)
    measured, estimated = map(float, re.findall(r"([\d.]+) ms", run.step_time()))
    assert measured > 0
    assert estimated > 1000 * 6 * 128 * 33e6 / 1e11  # its 33M weights, at the peak rate


def test_a_slow_device_fails(monkeypatch):
    monkeypatch.setitem(CHIPS, jax.devices()[0].device_kind, Chip(1e20, 1, 1, 1, 1))
    with pytest.raises(Failure, match="0% of the peak"):
        kernels.product()


def test_float32_that_is_rounded_fails(broken):
    exact = reference.weighted_sum
    broken(reference, "weighted_sum", lambda w, v: exact(jax.lax.reduce_precision(w, 8, 10), v))
    with pytest.raises(Failure, match="against NumPy"):
        kernels.reference()


def test_a_back_end_with_right_values_and_a_wrong_gradient_fails(broken):
    right = blockwise.attend
    broken(
        blockwise,
        "attend",
        lambda p: (1.01 * right(p)[0] - 0.01 * jax.lax.stop_gradient(right(p)[0]), None),
    )
    with pytest.raises(Failure, match="dq, causal, float32"):
        kernels.backend("blockwise")


@pytest.mark.long
def test_a_step_with_a_wrong_gradient_fails(run, monkeypatch):
    run.steps("data", "float32")
    norm = step.global_norm
    monkeypatch.setattr(step, "global_norm", lambda gradients: 2 * norm(gradients))
    with pytest.raises(Failure, match="gradient"):
        run.steps("data", "auto")  # a program that is not compiled yet


@pytest.mark.long
def test_a_checkpoint_that_comes_back_changed_fails(run, monkeypatch, tmp_path):
    read = checkpoints.read_state
    monkeypatch.setattr(checkpoints, "read_state", lambda *a: jax.tree.map(abs, read(*a)))
    with pytest.raises(Failure, match="came back changed"):
        run.checkpoint(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_cache_that_does_not_follow_its_beams_fails(run, broken):
    broken(
        Cache,
        "reorder",
        lambda self, parents: self.__class__(*self[:3], self.history[:, ::-1], self.steps),
    )
    with pytest.raises(Failure, match="beam search"):
        run.decoding()
