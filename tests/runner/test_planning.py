import importlib.util
import json

import pytest

import attn_jax as aj
from tests.helpers import TINY, finish, start, tiny

# Only one process at a time can load libtpu.
pytestmark = pytest.mark.xdist_group("libtpu")
needs_libtpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs libtpu")


def planned(*arguments, status=0):
    return json.loads(finish(start("plan", *arguments, "--json"), status)[0])


def test_the_plan_counts_the_flops_of_the_step():
    plan = aj.runner.plan(tiny("train.microbatches=2"))
    tokens, d, d_ff, vocab, length = 256, 16, 32, 700, 32
    per_token = 3 * (4 * d * d + 2 * length * d) + 2 * 2 * d * d_ff + vocab * d
    assert plan.flops_per_step == pytest.approx(6 * tokens * per_token, rel=0.02)
    assert plan.fits
    assert plan.bytes_per_device > 12 * plan.parameters


@pytest.mark.parametrize("preset", ["bert-tiny", "fine-tune"])
def test_encoder_tasks_are_planned_without_data(preset):
    assert aj.runner.plan(aj.load_config(preset, "model.encoder_layers=0")).fits


@needs_libtpu
def test_a_multi_host_slice_compiles_with_splash_on_packed_rows():
    mesh = ("mesh.fsdp=4", "mesh.tensor=2")
    plan = planned(
        "demo", *TINY, "--tpu", "v5e-16", *mesh, "model.d_model=128", "data.row_length=512"
    )
    assert (plan["devices"], plan["fits"], plan["attention"]) == (16, True, ["splash"])
    assert plan["collectives"]["all-gather"] > 0
    assert 12 * plan["parameters"] / 8 < plan["bytes_per_device"] < plan["capacity"]


@needs_libtpu
def test_a_model_that_is_too_large_for_a_chip_exits_with_1():
    sizes = (
        "tokenizer.size=6000000",
        "model.d_model=256",
        "model.encoder_layers=0",
        "model.tie=none",
    )
    plan = planned("demo", *TINY, "--tpu", "v5e-1", *sizes, status=1)
    assert not plan["fits"]
    assert plan["bytes_per_device"] > plan["capacity"]


def test_a_batch_that_does_not_fit_gets_a_remedy_that_does(monkeypatch):
    monkeypatch.setattr("attn_jax.runner.planning._capacity", lambda mesh: 8_000_000)
    # As on an accelerator, which takes a batch whole.
    monkeypatch.setattr("attn_jax.tasks.translation.Translation.separable", False)
    large = ("train.batch_tokens=8192",)
    plan = aj.runner.plan(tiny(*large))
    assert not plan.fits
    assert aj.runner.plan(tiny(*large, *plan.suggestion.split())).fits


def test_an_unknown_slice_gets_the_known_ones(command):
    assert "v5e-{1,4,8,16" in command("plan", "demo", *TINY, "--tpu", "v5e-3", status=2)[1]
