import json
import re

import pytest

import attn_jax as aj
from attn_jax.planning import slices
from attn_jax.runner.planning import without_data
from attn_jax.runner.run import make_program
from attn_jax.tasks.mixture import Mixture
from tests.helpers import TINY, finish, start, tiny

needs_libtpu = pytest.mark.skipif(
    not slices.has_compiler(), reason='needs the TPU compiler: pip install ".[tpu]"'
)
pytestmark = pytest.mark.xdist_group("libtpu")  # only one process at a time can load it


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(slices, "has_compiler", lambda: False)


def lowered_for(name, config):
    mixture = Mixture(without_data(config))
    mesh = slices.Slices.named(name).mesh(config.mesh, config.model)
    lowered, backends = make_program(mixture, mesh).lowered
    return lowered.as_text(), backends


def planned(*arguments, status=0):
    return json.loads(finish(start("plan", *arguments, "--json"), status)[0])


@pytest.mark.long
def test_the_plan_counts_the_flops_of_the_step():
    plan = aj.runner.plan(tiny("train.microbatches=2"))
    tokens, d, d_ff, vocab, length = 256, 16, 32, 700, 32
    per_token = 3 * (4 * d * d + 2 * length * d) + 2 * 2 * d * d_ff + vocab * d
    assert plan.flops_per_step == pytest.approx(6 * tokens * per_token, rel=0.02)
    assert plan.fits
    assert plan.bytes_per_device > 12 * plan.parameters


@pytest.mark.parametrize("preset", ["bert-tiny", "fine-tune"])
@pytest.mark.long
def test_encoder_tasks_are_planned_without_data(preset):
    shallow, deeper = (
        aj.runner.plan(aj.load_config(preset, "model.d_model=16", f"model.encoder_layers={layers}"))
        for layers in (1, 2)
    )
    assert deeper.fits
    assert deeper.parameters - shallow.parameters == 4 * 16 * 17 + 2 * 16 * 512 + 512 + 16 + 4 * 16


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("preset", aj.config.loading.presets())
@pytest.mark.long
def test_the_step_of_each_preset_lowers_for_a_v5e_slice(preset):
    text, backends = lowered_for("v5e-16", aj.load_config(preset))
    assert "mhlo.num_partitions = 16" in text
    assert "bf16" in text
    assert ("tpu_custom_call" in text) == (backends != ["reference"])


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("name", ["v4-32", "v5e-16", "v5p-32", "v6e-16", "tpu7x-16", "2xv5e-8"])
def test_the_kernel_lowers_on_a_mixed_mesh_of_each_generation(name):
    sizes = ("model.d_model=128", "data.row_length=512", "model.dtype=auto")
    text, backends = lowered_for(name, tiny(*sizes, "mesh.fsdp=4", "mesh.tensor=2"))
    assert backends == ["splash"]
    assert "mhlo.num_partitions = 16" in text
    assert "tpu_custom_call" in text


@pytest.mark.usefixtures("no_compiler")
def test_every_product_of_a_float32_step_is_in_float32_on_a_tpu():
    text, _ = lowered_for("v5e-4", tiny("optimizer.kind=muon"))
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 30
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.long
def test_without_a_compiler_the_plan_gives_what_it_can_and_says_what_it_cannot(command):
    plan = json.loads(command("plan", "demo", *TINY, "--tpu", "2xv5e-16", "--json")[0])
    assert (plan["devices"], plan["slices"], plan["mesh"]["data"]) == (32, 2, 32)
    assert (plan["compiled"], plan["fits"], plan["bytes_per_device"]) == (False, None, None)
    assert plan["state_bytes_per_device"] == 12 * plan["parameters"] + 4  # Adam counts its steps
    assert "lowered, but not compiled" in command("plan", "demo", *TINY, "--tpu", "v5e-4")[0]
    # A chip's eighth of this state fits. The whole weights, which a step gathers beside it, do not.
    large = ("tokenizer.size=16000000", "model.d_model=256")
    out, _ = command("plan", "demo", *TINY, *large, "--tpu", "v5e-8", status=1)
    assert "the state does with mesh.data=1 mesh.fsdp=8" in out


@needs_libtpu
def test_a_multi_host_slice_compiles_with_splash_on_packed_rows():
    mesh = ("mesh.fsdp=4", "mesh.tensor=2")
    plan = planned(
        "demo",
        *TINY,
        "--tpu",
        "v5e-16",
        *mesh,
        "model.d_model=128",
        "data.row_length=512",
        "model.backend=splash",
    )
    assert (plan["devices"], plan["fits"], plan["attention"]) == (16, True, ["splash"])
    assert plan["collectives"]["all-gather"] > 0
    assert 12 * plan["parameters"] / 8 < plan["bytes_per_device"] < plan["capacity"]


@needs_libtpu
def test_a_model_that_is_too_large_for_a_chip_exits_with_1():
    sizes = (
        "tokenizer.size=6000000",
        "model.d_model=256",
        "model.tie=none",
    )
    plan = planned("demo", *TINY, "--tpu", "v5e-1", *sizes, status=1)
    assert not plan["fits"]
    assert plan["bytes_per_device"] > plan["capacity"]


@pytest.mark.long
def test_a_batch_that_does_not_fit_gets_a_remedy_that_does(monkeypatch):
    monkeypatch.setattr("attn_jax.runner.planning._capacity", lambda mesh: 8_000_000)
    # As on an accelerator, which takes a batch whole.
    monkeypatch.setattr("attn_jax.tasks.encoder_decoder.translation.Translation.separable", False)
    large = ("train.batch_tokens=8192",)
    plan = aj.runner.plan(tiny(*large))
    assert not plan.fits
    assert aj.runner.plan(tiny(*large, *plan.suggestion.split())).fits


def test_an_unknown_slice_gets_the_known_ones(command):
    assert "v5e-{1,4,8,16" in command("plan", "demo", *TINY, "--tpu", "v5e-3", status=2)[1]


@pytest.mark.usefixtures("no_compiler")
def test_a_plan_for_a_tpu_names_our_kernel_even_with_dropout_and_a_relative_bias():
    config = tiny("model.positions=relative", "model.attention_dropout=0.1", "mesh.tensor=2")
    assert aj.runner.plan(config, tpu="v5e-16").attention == ["pallas"]


@pytest.mark.long
@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("preset", ["base", "big", "bert-base", "t5-base"])
def test_the_presets_lower_with_our_kernel(preset):
    assert aj.runner.plan(aj.load_config(preset), tpu="v5e-16").attention == ["pallas"]


@pytest.mark.long
def test_a_row_too_long_for_a_device_is_split_along_its_length():
    row = ("data.row_length=1024", "train.batch_tokens=1024", "model.backend=reference")
    capacity = "import attn_jax.runner.planning as p\np._capacity = lambda mesh: 25_000_000"
    process = start("plan", "demo", *TINY, *row, "--json", devices=4, before=capacity)
    assert "mesh.sequence=4" in json.loads(finish(process, status=1)[0])["suggestion"]
