import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer

import attn_jax as aj
from attn_jax.config.schema import replace_keys
from attn_jax.pipelines import stablehlo
from tests.helpers import ROOT, generated
from tests.pretrained.test_generative_families import saved_multilingual

SOURCES = [source for source, _ in generated("test", 5)]
STORED = ROOT / "tests" / "promises" / "format-1"


@pytest.fixture(autouse=True)
def _one_width(monkeypatch):
    monkeypatch.setattr(stablehlo, "_WIDTHS", (64,))


def example(folder, texts):
    """The manual's, in a Python that cannot import this package or Flax."""
    script = ROOT / "experiments" / "run_stablehlo.py"
    code = f"import runpy, sys; sys.modules.update(attn_jax=None, flax=None); runpy.run_path({str(script)!r})"
    done = subprocess.run(
        [sys.executable, "-c", code, folder, *texts], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_jax_alone_translates_as_the_model_does(translator, tmp_path):
    translator.save(tmp_path / "m", format="stablehlo")
    assert example(tmp_path / "m", SOURCES) == translator.translate(SOURCES)
    program = jax.export.deserialize(
        bytearray((tmp_path / "m" / "program-64.stablehlo").read_bytes())
    )
    assert b".py" not in program.mlir_module_serialized


def outputs_of(folder, texts, *fields):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    (width,) = json.loads((folder / "settings.json").read_text())["widths"]
    encoded = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode_batch(
        texts
    )
    rows = np.zeros((len(fields), len(texts), width), np.int32)
    for place, row in np.ndindex(rows.shape[:2]):
        rows[place, row, : len(encoded[row])] = getattr(encoded[row], fields[place])
    program = jax.export.deserialize(
        bytearray((folder / f"program-{width}.stablehlo").read_bytes())
    )
    return jax.device_get(program.call(dict(np.load(folder / "weights.npz")), *rows))


def test_a_classifier_in_bfloat16_takes_any_number_of_texts(tmp_path):
    model = aj.load(STORED / "tasks" / "classifier", weights="bfloat16")
    model.save(tmp_path / "m", format="stablehlo")
    expected = np.array([list(each.probabilities.values()) for each in model.classify(SOURCES)])
    for count in (1, 5):
        logits = outputs_of(tmp_path / "m", SOURCES[:count], "ids", "attention_mask", "type_ids")
        np.testing.assert_allclose(jax.nn.softmax(logits), expected[:count], atol=2e-3)


@pytest.mark.long
def test_the_tokenizer_of_a_program_adds_the_sources_language(tmp_path):
    saved_multilingual(tmp_path / "theirs", "nllb")
    model = aj.load(tmp_path / "theirs")
    model.config = replace_keys(model.config, "data", source="de", target="fr")
    model.config = replace_keys(model.config, "decode", max_length=6)
    model.save(tmp_path / "m", format="stablehlo")
    assert example(tmp_path / "m", SOURCES) == [text.strip() for text in model.generate(SOURCES)]


@pytest.mark.long
def test_a_causal_model_goes_on_from_prompts_of_different_lengths(tmp_path):
    model = aj.load(STORED / "generative" / "base", weights="int8")
    model.save(tmp_path / "m", format="stablehlo")
    prompts = ["The", "A small dog", "Now"]
    assert example(tmp_path / "m", prompts) == [text.strip() for text in model.generate(prompts)]
