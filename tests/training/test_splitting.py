"""The update that accelerators split over `data`, on virtual devices that are told to do the same."""

import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.pretrained.folder import read_tensors
from tests.helpers import TINY, finish, losses_of, needs_cuda, start

SCHEDULE = ("optimizer.schedule=constant", "optimizer.warmup_steps=1")
AS_AN_ACCELERATOR = """
import dataclasses, jax
jax.config.update("jax_enable_compilation_cache", False)
from attn_jax.ops import device
from attn_jax.training import splitting
splitting.WORTH_SHARING = 64
fields = {"splits_update": %s, "shares_host_memory": False, "cache_tokens": None}
device._PLATFORMS["cpu"] = dataclasses.replace(device._PLATFORMS["cpu"], **fields)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        (("mesh.fsdp=2", "optimizer.clip_norm=0.5", "train.microbatches=2"), 1e-5),
        (("model.dtype=bfloat16", "model.scan=true", "model.decoder_layers=2"), 2e-3),
    ],
)
def test_a_split_update_gives_the_same_losses_and_resumes_without(tmp_path, keys, tolerance):
    def train(name, splits, *more):
        words = ("train", "demo", "--out", tmp_path / name, *TINY, *SCHEDULE, *keys)
        finish(start(*words, *more, devices=4, before=AS_AN_ACCELERATOR % splits))

    train("whole", False, "train.steps=8")
    train("split", True, "train.steps=4", "train.validate_every=4")
    train("split", False, "train.steps=8", "train.validate_every=0")
    assert_allclose(losses_of(tmp_path / "split"), losses_of(tmp_path / "whole"), rtol=tolerance)
    split, whole = (
        read_tensors(tmp_path / name / "model.safetensors") for name in ("split", "whole")
    )
    assert {name: each.shape for name, each in split.items()} == {
        n: w.shape for n, w in whole.items()
    }


@pytest.mark.long
@pytest.mark.parametrize("keys", [(), ("mesh.fsdp=8",)])
def test_each_of_eight_chips_updates_about_an_eighth(keys):
    one, eight = (
        aj.runner.plan(aj.load_config("big", *own), tpu=name)
        for name, own in (("v6e-1", ()), ("v6e-8", keys))
    )
    assert eight.state_bytes_per_device < 0.13 * one.state_bytes_per_device
    assert (
        eight.estimated_seconds_by_part["optimizer"]
        < 0.25 * one.estimated_seconds_by_part["optimizer"]
    )
    assert keys or eight.estimated_seconds_per_step < 0.0265


@needs_cuda
@pytest.mark.long
def test_compiled_for_gpus_it_gathers_and_scatters_in_place_of_an_all_reduce():
    small = ("model.encoder_layers=1", "model.decoder_layers=1", "model.backend=reference")
    plan = aj.runner.plan(aj.load_config("big", *small), gpu="h100-8")
    found = dict(plan.collectives)
    assert found.pop("collective-permute", 0) <= 1  # a few rows, where the vocabulary is padded
    assert found.keys() - {"all-reduce"} == {"all-gather", "reduce-scatter"}
