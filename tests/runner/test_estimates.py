import json

import jax
import jax.numpy as jnp
import pytest

import attn_jax as aj
from attn_jax.ops.backends.pallas import gpu
from attn_jax.parallel.compiling import compiler_options
from attn_jax.planning import cards, slices
from attn_jax.planning.chips import CHIPS, Chip
from attn_jax.planning.compiled import compiled_work
from attn_jax.planning.estimating import estimate
from attn_jax.planning.roofline import PARTS, Exchange, Network, Work, seconds_by_part
from attn_jax.planning.traced import traced_work
from attn_jax.runner.planning import without_data
from attn_jax.runner.run import make_program
from attn_jax.tasks.mixture import Mixture
from tests.helpers import TINY, needs_cuda, on_cpu_only, tiny

CHIP = Chip(flops=1e12, memory=2**30, bandwidth=1e9, float32_flops=1e11, link=1e8, network=1e6)
TWO_LAYERS = ("model.encoder_layers=2", "model.decoder_layers=2", "train.batch_tokens=8192")
GIGABYTES_OF_TWO_LAYERS = {"0.10.2": 12.0, "0.12.1": 11.7}
WIDE = ("model.d_model=128", "data.row_length=128", "train.batch_tokens=2048", "model.dtype=auto")


@pytest.fixture
def no_compilers(monkeypatch):
    for module in (cards, slices):
        monkeypatch.setattr(module, "has_compiler", lambda: False)


def priced(*items, islands=1, float32=False):
    network = Network(islands=islands, devices=8, outermost=8)
    return seconds_by_part(items, CHIP, network, float32=float32)


def test_a_kernel_takes_the_longest_of_its_arithmetic_its_traffic_and_its_launch():
    found = priced(Work("attention", 8e12, 8e8), Work("rest", 8e9, 8e8, times=3), Work("optimizer"))
    assert (found["attention"], found["rest"]) == pytest.approx((10, 3))
    assert found["optimizer"] > 0
    assert priced(Work("rest", 8e12), float32=True)["rest"] == pytest.approx(100)


def test_a_sum_goes_twice_round_the_ring_and_is_slower_between_hosts():
    gather, total = (priced(Exchange(kind, 8e8, 8)) for kind in ("all-gather", "all-reduce"))
    assert (gather["collectives"], total["collectives"]) == pytest.approx((8.75, 17.5), rel=1e-3)
    across = priced(Exchange("all-gather", 8e8, 8), islands=2)
    assert across["collectives"] == pytest.approx(7.5 + 125, rel=1e-3)


def layers(x, weights):
    with jax.named_scope("feed_forward"):
        return jax.lax.scan(lambda x, w: (jnp.tanh(2 * (x @ w) + 1), None), x, weights)[0]


@pytest.mark.parametrize("source", ["traced", pytest.param("compiled", marks=on_cpu_only)])
def test_a_loop_counts_each_turn_and_elementwise_steps_count_once(source):
    traced = jax.jit(layers).trace(jnp.ones((64, 64)), jnp.ones((10, 64, 64)))
    if source == "traced":
        work = traced_work(traced.jaxpr.jaxpr, lambda *_: 1, 1)
    else:
        work = compiled_work(traced.lower().compile().as_text(), 1)
    assert sum(w.times * w.flops for w in work if w.part == "feed_forward") == 10 * 2 * 64**3
    # A turn's product takes three arrays and the rest two. Its weights may be cut out first.
    assert 5 <= sum(w.times * w.moved for w in work) / (10 * 4 * 64**2) < 8


def test_a_tpus_products_kernels_and_collectives_are_read():
    text = """
%product (a: bf16[512,128], b: bf16[128,256]) -> bf16[512,256] {
  %a = bf16[512,128]{1,0:T(8,128)(2,1)} parameter(0)
  %b = bf16[128,256]{1,0:T(8,128)(2,1)} parameter(1)
  ROOT %c = bf16[512,256]{1,0:T(8,128)(2,1)} convolution(%a, %b), dim_labels=bf_io->bf
}
ENTRY %main (x: bf16[512,128], w: bf16[128,256]) -> f32[8] {
  %x = bf16[512,128]{1,0} parameter(0)
  %w = bf16[128,256]{1,0} parameter(1)
  %y = bf16[512,256]{1,0} fusion(%x, %w), calls=%product, metadata={op_name="vocabulary/dot"}
  %k = (f32[8]{0:T(256)}, f32[2]{0:T(128)}) custom-call(%x), custom_call_target="tpu_custom_call"
  ROOT %all = bf16[2048,256]{1,0} all-gather(%y), replica_groups=[2,4]<=[8], dimensions={0}
}"""
    assert compiled_work(text, 8) == [
        Work("vocabulary", 2 * 512 * 128 * 256, 2 * (512 * 128 + 128 * 256 + 512 * 256)),
        Work("rest", 0, 40 + 2 * 512 * 128, opaque=True),
        Exchange("all-gather", 2 * 2048 * 256, 4),
    ]


def assert_is_sound(plan):
    by_part = plan["estimated_seconds_by_part"]
    arithmetic = plan["flops_per_step"] / plan["devices"] / CHIPS[plan["device"]].flops
    assert tuple(by_part) == PARTS
    assert min(by_part.values()) > 0
    assert plan["estimated_seconds_per_step"] == pytest.approx(sum(by_part.values()))
    assert plan["estimated_seconds_per_step"] > max(arithmetic, plan["seconds_per_step"])
    assert plan["estimated_share_of_peak"] == pytest.approx(arithmetic / sum(by_part.values()))


@pytest.mark.usefixtures("no_compilers")
def test_gpus_are_planned_without_their_compiler(command):
    plan = json.loads(command("plan", "demo", *TINY, *WIDE, "--gpu", "h100-8", "--json")[0])
    assert_is_sound(plan)
    kernel = "pallas" if jax.__version_info__ >= gpu.OLDEST_JAX else "cudnn"
    assert (plan["devices"], plan["compiled"], plan["attention"]) == (8, False, [kernel])
    assert plan["estimated_hours"] == pytest.approx(12 * plan["estimated_seconds_per_step"] / 3600)


@pytest.mark.long
@pytest.mark.usefixtures("no_compilers")
def test_a_plan_says_that_it_estimates_and_names_empty_rows(command):
    out, errors = command("plan", "demo", *TINY, "--tpu", "v5e-16")
    assert "is an estimate" in out
    assert "8 of a step's 16 rows are empty" in errors


@pytest.mark.long
@pytest.mark.parametrize("target", [("--tpu", "v5e-16"), ("--gpu", "h100-8")])
@pytest.mark.parametrize("preset", ["base", "big", "bert-base"])
def test_the_presets_have_estimates_and_no_empty_rows(command, preset, target):
    out, errors = command("plan", preset, *target, "--json")
    assert_is_sound(json.loads(out))
    assert "empty" not in errors


@pytest.mark.parametrize("name", ["h100-12", "h100-0", "gtx-2", "h100-2048", ""])
def test_unknown_gpus_get_the_known_ones(command, name):
    assert "a100, h100" in command("plan", "demo", "--gpu", name, status=2)[1]


def test_a_cuda_plugin_that_did_not_start_gets_its_cure(monkeypatch):
    def refuse(*arguments, **options):
        raise NotImplementedError("topology not implemented for cuda")

    monkeypatch.setattr(cards, "has_compiler", lambda: True)
    monkeypatch.setattr(cards.topologies, "get_topology_desc", refuse)
    with pytest.raises(aj.UserError, match="JAX_PLATFORMS=cpu"):
        aj.runner.plan(tiny(), gpu="h100-1")


def test_a_plan_has_one_target():
    with pytest.raises(aj.UserError, match="only one"):
        aj.runner.plan(tiny(), tpu="v5e-8", gpu="h100-8")


def on_an_h100(*overrides):
    mixture, card = (
        Mixture(without_data(aj.load_config("base", *overrides))),
        cards.Cards("h100", 1),
    )
    program = make_program(mixture, card.mesh(mixture.config.mesh, mixture.config.model))
    with card.as_if_attached():
        as_users_compile = {"xla_gpu_deterministic_ops": False, "xla_backend_optimization_level": 3}
        return program, program.lowered[0].compile(
            compiler_options(program.mesh) | as_users_compile
        )


@needs_cuda
@pytest.mark.long
def test_a_step_moves_no_more_than_it_did_and_its_trace_says_much_the_same():
    if jax.__version__ not in GIGABYTES_OF_TWO_LAYERS:
        pytest.skip(f"no figure is recorded for jax {jax.__version__}")
    program, step = on_an_h100(*TWO_LAYERS)
    compiled, traced = estimate(program, step), estimate(program, None)
    assert compiled.compiled
    assert 0.8 < compiled.moved / 1e9 / GIGABYTES_OF_TWO_LAYERS[jax.__version__] <= 1.05
    assert traced.seconds == pytest.approx(compiled.seconds, rel=0.3)


@needs_cuda
@pytest.mark.long
@pytest.mark.parametrize("name", ["a100-2", "h200-16", "b200-8"])
def test_each_card_compiles_a_sharded_step(name):
    plan = aj.runner.plan(tiny(*WIDE, "mesh.fsdp=2"), gpu=name)
    assert (plan.compiled, plan.fits, plan.attention) == (
        True,
        True,
        ["cudnn" if jax.__version_info__ < gpu.OLDEST_JAX else "pallas"],
    )
    assert plan.collectives["all-gather"] > 0
    assert_is_sound(vars(plan))
