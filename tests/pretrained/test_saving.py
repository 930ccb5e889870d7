"""What an export holds, and what a run of adapters keeps of its base."""

import dataclasses
import json
import shutil
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece

import attn_jax as aj
from attn_jax.config.schema import replace_keys
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.models import named_weights
from tests.helpers import generated, tiny, transformers, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:Transformers' length")
SCORING = {"columns": ("a", "b"), "label": "stars", "prefix": "say: ", "too_long": "cut"}


def assert_no_path(folder, private):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if private.name.encode() in path.read_bytes()]


@pytest.mark.parametrize("format", ["attn-jax", "huggingface"])
def test_an_export_has_no_path_and_all_that_scoring_needs(tiny_run, tmp_path, format):
    model, private = aj.load(tiny_run), tmp_path / "private-folder"
    sentencepiece.SentencePieceTrainer.train(
        input=write_lines(private / "a.txt", [text for text, _ in generated("train", 40)]),
        model_prefix=private / "own",
        vocab_size=60,
        minloglevel=2,
    )
    model.tokenizer = load_tokenizer(private / "own.model")
    places = dict.fromkeys(("path", "tfds", "train", "validation", "test"), str(private))
    config = replace_keys(model.config, "data", **places, **SCORING)
    config = replace_keys(config, "tokenizer", path=str(private), vectors=str(private))
    model.config = dataclasses.replace(config, init=str(private))
    model.save(tmp_path / "out", format=format)
    assert_no_path(tmp_path / "out", private)
    again = aj.load(tmp_path / "out")
    assert {key: getattr(again.config.data, key) for key in SCORING} == SCORING
    assert again.tokenizer.encode(["The dog"]) == model.tokenizer.encode(["The dog"])
    if format == "huggingface":
        assert transformers.AutoConfig.from_pretrained(tmp_path / "out").prefix == "say: "
    else:
        assert "optimizer" not in tomllib.loads((tmp_path / "out" / "config.toml").read_text())


def test_the_task_is_asked_for_where_a_format_holds_one(multi_task_run, tmp_path):
    model = aj.load(multi_task_run)
    for format in ("huggingface", "stablehlo"):
        with pytest.raises(aj.UserError, match=r"--task or task=: .*german"):
            model.save(tmp_path / "out", format=format)
    model.save(tmp_path / "out", format="huggingface", task="german")
    assert list(aj.load(tmp_path / "out").tasks) == ["translation"]


def test_adapters_keep_a_local_base_and_do_not_name_it(tiny_run, tmp_path):
    base = shutil.copytree(tiny_run, tmp_path / "private-folder")
    keys = (f"init={base}", "lora.rank=2", "train.steps=1", "train.validate_every=0")
    run = aj.train(tiny(*keys), tmp_path / "run")
    before = jax.device_get(named_weights(aj.load(run).model))
    shutil.rmtree(base)
    model = aj.load((tmp_path / "run").rename(tmp_path / "moved"))
    np.testing.assert_equal(jax.device_get(named_weights(model.model)), before)
    model.save(tmp_path / "peft", format="peft")
    assert_no_path(tmp_path / "peft", base)
    assert json.loads((tmp_path / "peft" / "adapter_config.json").read_text())["r"] == 2


def test_a_weight_with_no_axes_keeps_its_shape(tiny_run, tmp_path, monkeypatch):
    model, translation = aj.load(tiny_run), aj.tasks.base.KINDS["translation"]
    monkeypatch.setattr(translation, "head", lambda *_: aj.models.weight(jnp.float32(0)))
    shutil.copytree(tiny_run, tmp_path / "old")
    tensors = jax.device_get(named_weights(model.model)) | {"heads.translation": np.float32([3])}
    safetensors.numpy.save_file(tensors, tmp_path / "old" / "model.safetensors")
    aj.load(tmp_path / "old").save(tmp_path / "new")
    stored = safetensors.numpy.load_file(tmp_path / "new" / "model.safetensors")[
        "heads.translation"
    ]
    assert (stored.shape, stored) == ((), 3)
    assert named_weights(aj.load(tmp_path / "new").model)["heads.translation"].shape == ()
