import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import attn_jax as aj
from attn_jax.auditing import leaks
from attn_jax.models import keeping, probing
from attn_jax.models.cache import Inputs, OwnState
from tests.auditing import parts
from tests.helpers import ROOT, tiny

CAUSAL = ("task.kind=causal_lm", "model.encoder_layers=0", "model.max_length=32")
long = pytest.mark.long


def causal(*keys):
    return tiny(*CAUSAL, *keys)


def failures(config):
    return {check.name: check.detail for check in aj.audit(config).checks if not check.passed}


def leaks_of(*keys):
    return leaks.leaks(probing.moved_stack(probing.plain(causal(*keys).model), True, False), 32)


@pytest.mark.parametrize(
    ("key", "check", "says"),
    [
        (
            "model.attention=same_padding",
            "causality",
            r"position \d+ depends on the later one at position \d+",
        ),
        ("model.attention=unmasked", "causality", "without its mask"),
        ("model.attention=behind_a_gate", "causality", "later one"),
        (
            "model.attention=never_reset",
            "isolation",
            r"position 0 depends on position \d+ of another text",
        ),
        ("model.attention=by_position", "isolation", "at.key_index"),
        ("model.attention=sigmoid", "isolation", "row's length"),
        ("model.norm=of_the_batch", "isolation", "another row of the batch"),
    ],
)
def test_a_leak_is_named_with_its_part_its_layer_and_its_cause(key, check, says):
    assert re.search(rf"{key}, at decoder\.layers\.0\.self_attention.*{says}", leaks_of(key)[check])


def test_a_gate_that_is_nearly_closed_hides_nothing():
    assert "causality" in leaks_of("model.attention=behind_a_gate", "model.options.start=1e-6")


def test_a_variable_that_a_part_reads_is_read_again():
    ahead = [0]

    @aj.models.register_feed_forward("of_a_cell")
    class OfACell(aj.models.Part):
        def __call__(self, x, context):
            return jnp.roll(x, -ahead[0], axis=1)

    assert leaks_of("model.feed_forward=of_a_cell") == {}
    ahead[0] = 1
    assert "causality" in leaks_of("model.feed_forward=of_a_cell")


@long
def test_a_part_that_only_runs_in_float32_passes():
    @aj.models.register_attention("scanned")
    class Scanned(aj.models.Mixer):
        def mix(self, x, context):
            def step(state, given):
                return 2 * (np.float32(0.5) * state * (given[1] > 0)[:, None] + given[0],)

            return jax.lax.scan(step, 0 * x[:, 0], (x.swapaxes(0, 1), context.positions.T))[
                1
            ].swapaxes(0, 1)

    assert failures(causal("model.attention=scanned")) == {}


@pytest.mark.parametrize(
    ("draw", "cure"),
    [
        (
            lambda rngs: nnx.Param(np.float32(np.random.default_rng().normal(size=16))),
            "with a seed",
        ),
        (lambda rngs: nnx.Dropout(0.1, rngs=rngs), r"context\.key"),
    ],
)
def test_randomness_that_the_seed_does_not_fix_is_refused(draw, cure, tmp_path):
    @aj.models.register_feed_forward("drawn")
    class Drawn(aj.models.Part):
        def __init__(self, config, **options):
            super().__init__(config, **options)
            self.drawn = draw(options["rngs"])

        def __call__(self, x, context):
            return x * self.drawn

    with pytest.raises(aj.UserError, match=cure):
        aj.train(causal("model.feed_forward=drawn"), tmp_path)


def test_an_array_of_the_row_is_indexed_by_the_keys_index():
    assert leaks_of("model.attention=by_key_index") == {}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=long) for seed in range(1, 8))])
def test_a_leak_that_is_planted_at_random_is_found(seed):
    random = np.random.default_rng(seed)
    kinds = (
        parts.fading.Fading,
        parts.gated_output.GatedOutput,
        parts.convolved_keys.ConvolvedKeys,
    )
    layer, feature, strength = random.integers(3), random.integers(16), 10 ** random.uniform(-2, 0)
    reader, source = sorted(random.choice(32, 2, replace=False).tolist())

    @aj.models.register_attention("planted")
    class Planted(kinds[seed % 3]):
        def mix(self, x, context):
            leak = jnp.zeros_like(x).at[:, reader, feature].set(strength * x[:, source, feature])
            return super().mix(x, context) + leak * (self.layer == layer)

    found = failures(causal("model.attention=planted", "model.decoder_layers=3"))["causality"]
    assert f"model.attention=planted, at decoder.layers.{layer}.self_attention" in found
    earlier, later = map(int, re.findall(r"position (\d+)", found))
    # Above the first layer, the tokens between the two reach the source, and so the reader too.
    assert later - earlier == source - reader or (layer and 0 < later - earlier < source - reader)


def test_a_softmax_over_no_keys_is_found():
    found = failures(causal("model.attention=own_softmax"))
    assert re.search(r"own_softmax, at decoder\.layers\.0.*NaN.*padding", found["finiteness"])


def test_a_step_that_is_not_its_mix_is_refused_and_never_used():
    config = causal("model.attention=late_step")
    assert "its own step is not its mix" in failures(config)["decoding"]
    assert keeping.find(config.model, False).keeps["self_attention", parts.LateStep] is Inputs


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("fading", OwnState),
        ("shifted_keys", Inputs),
        ("sigmoid", Inputs),
        pytest.param("value_residual", aj.models.KeysAndValues, marks=long),
        pytest.param("gated_output", aj.models.KeysAndValues, marks=long),
    ],
)
def test_what_a_part_keeps_in_decoding_is_found_and_not_claimed(name, kept):
    found = keeping.find(causal(f"model.attention={name}").model, False)
    assert found.decodes
    assert [each for each in found.keeps.values() if each] == [kept]


@pytest.mark.long
def test_idle_weights_float32_and_slow_decoding_are_only_reported():
    found = aj.audit(causal("model.attention=stepless"))
    details = {check.name: check.detail for check in found.checks}
    assert found.passed
    assert details["gradients"].endswith("reaches decoder.layers.0.self_attention.unused.")
    assert "float32" in details["precision"]
    assert "it has no step" in details["decoding"]
    assert "no faster" in details["memory"]


@long
def test_memory_that_grows_with_the_square_is_reported():
    assert "power 2.0" in aj.audit(causal("model.attention=sigmoid")).checks[-1].detail


@long
@pytest.mark.parametrize("key", parts.EXAMPLES)
def test_each_example_passes_in_an_encoder_and_a_decoder(key):
    assert failures(tiny(key, "model.decoder_layers=2", "model.max_length=64")) == {}


def test_the_examples_are_short():
    assert [len(file.read_text().splitlines()) <= 40 for file in ROOT.glob("examples/*.py")] == [
        True
    ] * 6


@long
@pytest.mark.parametrize("preset", aj.config.loading.presets())
def test_every_preset_passes(preset):
    assert failures(aj.load_config(preset)) == {}


def test_a_run_and_a_sweep_are_refused_before_they_spend_anything(tmp_path, command):
    keys = ("model.attention=unmasked", "model.encoder_layers=0", "task.kind=causal_lm")
    with pytest.raises(aj.UserError, match=r"later one.*model\.allow_failing=causality,isolation"):
        aj.train(causal(*keys, "data.path=never-read"), tmp_path / "run")
    assert not (tmp_path / "run" / "config.toml").exists()
    study = tmp_path / "study.toml"
    study.write_text(aj.config.loading.dumps(causal(*keys)) + "[variants.a]")
    assert "later one" in command("sweep", study, "--out", tmp_path / "out", status=2)[1]
    (tmp_path / "one.toml").write_text(aj.config.loading.dumps(causal(*keys)))
    out, _ = command("audit", tmp_path / "one.toml", "--json", status=1)
    assert [each["passed"] for each in json.loads(out)["checks"][:3]] == [False, False, True]
