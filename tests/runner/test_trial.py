"""Each outcome of a kernel's trial. A CPU holds it, and other functions stand in for the kernel."""

import dataclasses
import json
import signal

import jax
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.ops import device
from attn_jax.ops.backends import blockwise, pallas, reference
from attn_jax.runner import trial
from attn_jax.training import program
from tests.helpers import TINY, finish, losses_of, on_cpu_only, start, tiny

pytestmark = on_cpu_only
long = pytest.mark.long
SMALLEST = ("model.encoder_layers=0", "train.steps=2")
REFERENCE, BLOCKWISE = reference.attend, blockwise.attend


@pytest.fixture
def train(monkeypatch, tmp_path, capfd):
    """Returns what the run said. The kernel takes `seconds`, and every other back end one."""
    on_trial = dataclasses.replace(device._PLATFORMS["cpu"], kernel_on_trial="pallas")
    monkeypatch.setitem(device._PLATFORMS, "cpu", on_trial)

    def train(kernel, *settings, seconds=0.5):
        times = [seconds] * (kernel is not failing)
        monkeypatch.setattr(trial, "_seconds", lambda step: times.pop() if times else 1)
        monkeypatch.setattr(pallas, "attend", kernel)
        capfd.readouterr()
        aj.train(tiny(*SMALLEST, *settings), tmp_path / "run")
        return capfd.readouterr().err

    return train


def failing(problem):
    raise NotImplementedError("Mosaic has no such layout")


def with_wrong_gradient(problem):
    return REFERENCE(problem.replace(q=2 * problem.q - jax.lax.stop_gradient(problem.q)))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (failing, "fails (NotImplementedError: Mosaic has no such layout)"),
        pytest.param(with_wrong_gradient, "differs from float32", marks=long),
        pytest.param(BLOCKWISE, "takes 2.00 of the next best", marks=long),
    ],
)
def test_a_kernel_that_fails_differs_or_is_slower_is_left_out(kernel, words, train):
    said = train(kernel, seconds=2)
    assert words in said
    assert "Attention: reference." in said


@long
@pytest.mark.parametrize(
    ("kernel", "words"), [(failing, "fails"), (with_wrong_gradient, "differs")]
)
def test_a_kernel_that_was_named_and_cannot_be_used_stops_the_run(kernel, words, train):
    with pytest.raises(aj.UserError, match=f"kernel {words}.*set model.backend=auto"):
        train(kernel, "model.backend=pallas")


@long
def test_a_kernel_that_was_named_is_used_though_it_is_slower(train):
    assert "Attention: pallas." in train(BLOCKWISE, "model.backend=pallas", seconds=2)


@long
@pytest.mark.parametrize(
    ("kernel", "taken"), [(BLOCKWISE, "pallas"), (with_wrong_gradient, "reference")]
)
def test_in_bfloat16_rounding_is_forgiven_and_a_wrong_gradient_is_not(kernel, taken, train):
    assert f"Attention: {taken}." in train(kernel, "model.dtype=bfloat16")


@long
@pytest.mark.parametrize(("kernel", "taken"), [(BLOCKWISE, "pallas"), (failing, "blockwise")])
def test_the_choice_is_among_those_that_fit(kernel, taken, train, monkeypatch):
    def check_fits(self, step=None):
        if step and "reference" in self.lowered[1]:
            raise aj.UserError("This run needs too much memory.")

    monkeypatch.setattr(program.Program, "check_fits", check_fits)
    assert f"Attention: {taken}." in train(kernel)


@long
def test_where_float32_does_not_fit_the_judge_is_in_the_runs_precision(train, monkeypatch):
    def check_fits(self, step=None):
        if step and self.activations == "float32":
            raise aj.UserError("This run needs too much memory.")

    monkeypatch.setattr(program.Program, "check_fits", check_fits)
    assert "differs from bfloat16" in train(with_wrong_gradient, "model.dtype=bfloat16")
    assert "Attention: pallas." in train(
        BLOCKWISE, "model.dtype=bfloat16", "model.backend=pallas", "train.steps=3"
    )


@long
def test_a_rival_that_gives_nan_neither_wins_nor_excuses_a_wrong_kernel(train, monkeypatch):
    monkeypatch.setattr(reference, "attend", lambda p: REFERENCE(p.replace(q=p.q * float("nan"))))
    said = train(with_wrong_gradient)
    assert "differs from float32" in said
    assert "Attention: blockwise." in said


@long
def test_a_trial_is_held_again_after_a_change_of_precision_and_until_it_ends(train, monkeypatch):
    def interrupted(*arguments, **options):
        raise InterruptedError

    train(BLOCKWISE)
    changed = "model.dtype=bfloat16", "train.steps=3"
    with monkeypatch.context() as patches:
        patches.setattr(trial, "_decided", interrupted)
        with pytest.raises(InterruptedError):
            train(failing, *changed)
    assert "kernel fails" in train(failing, *changed)


@long
def test_where_nothing_works_the_run_says_so(train, monkeypatch):
    monkeypatch.setattr(
        program.Program, "check_fits", lambda self, step=None: step and failing(step)
    )
    with pytest.raises(aj.UserError, match="the step without it fails too"):
        train(failing)


@long
def test_the_real_kernel_wins_compiles_once_and_is_kept_on_resuming(train, tmp_path, monkeypatch):
    dropout, compiled, real = "model.attention_dropout=0.2", [], jax.stages.Lowered.compile
    aj.train(tiny(*SMALLEST, dropout, "model.backend=reference"), tmp_path / "plain")

    def counting(lowered, *options):
        compiled.extend(["step"] * ("train_step" in lowered.as_text()[:200]))
        return real(lowered, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", counting)
    train(kernel := pallas.attend, dropout)
    assert len(compiled) == 2  # in float32, the rival is the judge too
    assert_allclose(losses_of(tmp_path / "run"), losses_of(tmp_path / "plain"), rtol=1e-5)
    assert json.loads((tmp_path / "run" / "attention.json").read_text())["backend"] == "pallas"
    said = train(kernel, dropout, "train.steps=3")
    assert "Attention: pallas." in said
    assert "Trying" not in said


ABORTING = """
import dataclasses, os, resource
from attn_jax.ops import device
from attn_jax.ops.backends import pallas
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
device._PLATFORMS["cpu"] = dataclasses.replace(device._PLATFORMS["cpu"], kernel_on_trial="pallas")
pallas.attend = lambda problem: os.abort()
"""


@long
def test_after_a_compiler_has_aborted_the_process_the_next_start_goes_without_the_kernel(tmp_path):
    words = ("train", "demo", "--out", tmp_path / "run", *TINY, *SMALLEST)
    finish(start(*words, before=ABORTING), -signal.SIGABRT)
    for steps in (2, 3):
        said = finish(start(*words, f"train.steps={steps}", before=ABORTING))[1]
        assert "ended the process when it was last tried" in said
        assert "Attention: reference." in said
