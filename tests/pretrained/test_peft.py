"""Adapters that PEFT wrote give its logits."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from tests.helpers import torch, transformers
from tests.pretrained.test_families import TEXTS, saved
from tests.pretrained.test_generative_families import SHORT, peft, saved_causal

long = pytest.mark.long


def adapted(folder, base, **settings):
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=6, **settings))
    torch.manual_seed(1)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "alpha_pattern": {"c_proj": 3}}),
        pytest.param(
            "llama",
            {"use_dora": True, "use_rslora": True, "target_modules": "all-linear"},
            marks=long,
        ),
        pytest.param("gpt2", {"target_modules": ["wte", "c_fc"], "bias": "all"}, marks=long),
        pytest.param(
            "gpt2", {"target_modules": ["lm_head"], "rank_pattern": {"lm_head": 3}}, marks=long
        ),
    ],
)
def test_a_causal_models_adapters(tmp_path, family, settings):
    _, tokenizer = saved_causal(tmp_path / "base", family)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    ids = tokenizer(TEXTS[0], return_tensors="pt")["input_ids"]
    before = base(ids).logits.detach()
    expected = adapted(tmp_path / "adapters", base, task_type="CAUSAL_LM", **settings)(ids).logits
    assert abs(expected - before).max() > 0.1
    assert_allclose(aj.load(tmp_path / "adapters").run(TEXTS[0]).logits, expected, atol=1e-4)


@long
def test_a_classifier_on_a_base_with_another_head_loads_and_starts_a_run(tmp_path, encoder_data):
    _, tokenizer = saved(tmp_path / "base", "roberta-masked_lm")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3
    )
    peer = adapted(tmp_path / "adapters", base, task_type="SEQ_CLS")
    expected = peer(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(-1)
    found = aj.load(tmp_path / "adapters").classify(TEXTS)
    assert_allclose([list(each.probabilities.values()) for each in found], expected, atol=1e-4)
    keys = (
        f"init={tmp_path / 'adapters'}",
        f"data.path={encoder_data / 'labels'}",
        "data.too_long=cut",
    )
    run = aj.train(aj.load_config("fine-tune", *keys, *SHORT, "lora.rank=2"), tmp_path / "run")
    assert np.isfinite(aj.load(run).classify("A dog.")[0].probability)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type=IA3.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({}, "name no base model"),
        (
            {"base_model_name_or_path": "runs/gone"},
            "runs/gone does not exist.*Set base_model_name_or_path",
        ),
    ],
)
def test_adapters_that_cannot_be_read_get_the_cure(tmp_path, settings, words):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | settings))
    with pytest.raises(aj.UserError, match=words):
        aj.load(tmp_path)
