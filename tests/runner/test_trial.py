"""Each outcome of the TPU kernel's trial. Here the kernel runs in Pallas's interpreter."""

import json

import jax
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.ops.backends import pallas, reference
from attn_jax.runner import trial
from tests.helpers import losses_of, on_cpu_only, tiny

pytestmark = on_cpu_only
SMALLEST = ("model.encoder_layers=0", "train.steps=2", "model.backend=pallas")


def timed(monkeypatch, ours, theirs):
    times = iter([ours, theirs])
    monkeypatch.setattr(trial, "_seconds", lambda function: next(times))


def failing(problem):
    raise NotImplementedError("Mosaic has no such layout")


def with_wrong_gradient(problem):
    doubled = 2 * problem.q - jax.lax.stop_gradient(problem.q)
    return reference.attend(problem.replace(q=doubled))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (failing, "fails (NotImplementedError: Mosaic has no such layout)"),
        (with_wrong_gradient, "differs from the reference"),
        pytest.param(reference.attend, "takes 2.00 of the next best", marks=pytest.mark.long),
    ],
)
def test_a_kernel_that_fails_differs_or_is_slower_is_left_out(
    kernel, words, monkeypatch, tmp_path, capfd
):
    timed(monkeypatch, 2, 1)
    monkeypatch.setattr(pallas, "attend", kernel)
    aj.train(tiny(*SMALLEST), tmp_path)
    errors = capfd.readouterr().err
    assert words in errors
    assert "Attention: reference." in errors


@pytest.mark.long
def test_a_kernel_that_is_right_and_faster_trains_and_is_kept_on_resuming(
    monkeypatch, tmp_path, capfd
):
    timed(monkeypatch, 1, 2)
    settings = (*SMALLEST, "model.attention_dropout=0.2")
    aj.train(tiny(*settings, "model.backend=reference"), tmp_path / "plain")
    aj.train(tiny(*settings), run := tmp_path / "run")
    assert_allclose(losses_of(run), losses_of(tmp_path / "plain"), rtol=1e-5)
    assert json.loads((run / "attention.json").read_text())["backend"] == "pallas"
    capfd.readouterr()
    aj.train(tiny(*settings, "train.steps=3"), run)
    errors = capfd.readouterr().err
    assert "Attention: pallas." in errors
    assert "Trying" not in errors
