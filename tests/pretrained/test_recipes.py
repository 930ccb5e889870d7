"""Recipes for embedding, from and to the folders of sentence-transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import attn_jax as aj
from tests.helpers import torch
from tests.pretrained.oracle import sentence_transformers
from tests.pretrained.test_families import TEXTS, saved

FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
PROMPTS = {"prompts": {"query": "The ", "document": "A dog "}, "default_prompt_name": "document"}


def with_recipe(folder, modules=("Pooling", "Dense", "Normalize"), case="bert-classification"):
    """All six poolings without the prompt, a dense layer, and a limit of 12 tokens."""
    peer, tokenizer = saved(folder, case)
    if case.endswith("classification"):
        peer.base_model.save_pretrained(folder)
    rng, kinds = np.random.default_rng(0), ["Transformer", *modules]
    dense = {
        "linear.weight": np.float32(rng.normal(0, 0.05, (5, 96))),
        "linear.bias": np.float32(rng.normal(size=5)),
    }
    files = {
        "modules.json": [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{kind}" * bool(n),
                "type": f"sentence_transformers.models.{kind}",
            }
            for n, kind in enumerate(kinds)
        ],
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": False},
        "config_sentence_transformers.json": PROMPTS,
        "1_Pooling/config.json": {f"pooling_mode_{flag}": True for flag in FLAGS}
        | {"word_embedding_dimension": 16, "include_prompt": False},
        "2_Dense/config.json": {
            "in_features": 96,
            "out_features": 5,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    safetensors.numpy.save_file(dense, folder / "2_Dense" / "model.safetensors")
    return peer, tokenizer, dense


def test_every_step_of_a_recipe_is_followed_and_kept(tmp_path):
    peer, tokenizer, dense = with_recipe(tmp_path / "theirs")
    ours, expected = aj.load(tmp_path / "theirs"), []
    skipped = len(tokenizer("The ")["input_ids"]) - 1
    for text in TEXTS:
        batch = tokenizer(f"The {text}", truncation=True, max_length=12, return_tensors="pt")
        x = peer.bert(**batch).last_hidden_state[0, skipped:]
        places = torch.arange(len(x)) + skipped + 1.0
        pooled = [
            x[0],
            x.max(0).values,
            x.mean(0),
            x.sum(0) / len(x) ** 0.5,
            places @ x / places.sum(),
            x[-1],
        ]
        vector = np.tanh(dense["linear.weight"] @ torch.cat(pooled).numpy() + dense["linear.bias"])
        expected.append(vector / np.linalg.norm(vector))
    assert_allclose(ours.embed(TEXTS, pooling="model", prompt="query"), expected, atol=1e-5)
    for format in ("attn-jax", "huggingface"):
        ours.save(tmp_path / format, format=format)
        again = aj.load(tmp_path / format)
        assert again.config.embed == ours.config.embed
        assert_allclose(again.embed(TEXTS, pooling="model", prompt="query"), expected, atol=1e-5)

    assert np.array_equal(ours.embed(TEXTS), ours.embed(TEXTS, pooling="model"))
    assert ours.embed(TEXTS, pooling="mean").shape == (4, 16)
    with pytest.raises(aj.UserError, match=r"no prompt named 'querry'\. Did you mean query"):
        ours.embed(TEXTS, pooling="model", prompt="querry")


def test_a_recipe_that_we_cannot_follow_is_refused_by_embed(tmp_path):
    with_recipe(tmp_path / "theirs", ("Pooling", "LSTM"))
    aj.load(tmp_path / "theirs").save(tmp_path / "ours")
    for model in (aj.load(tmp_path / "theirs"), aj.load(tmp_path / "ours")):
        with pytest.raises(aj.UserError, match="Its modules are Transformer, Pooling, LSTM"):
            model.embed(TEXTS)
    assert model.embed(TEXTS, pooling="mean").shape == (4, 16)


def test_a_recipe_leaves_the_models_own_head(tmp_path):
    with_recipe(tmp_path, case="bert-masked_lm")
    assert sorted(aj.load(tmp_path).tasks) == ["contrastive", "masked_lm"]


@pytest.mark.long
@pytest.mark.parametrize("start", ["bert-classification", "modernbert-classification", None])
def test_a_trained_model_opens_in_sentence_transformers_and_comes_back(tmp_path, start):
    keys = [
        "task.kind=contrastive",
        "train.steps=3",
        "optimizer.learning_rate=0.01",
        "data.row_length=32",
    ]
    if start:
        with_recipe(tmp_path / "theirs", case=start)
        keys.append(f"init={tmp_path / 'theirs'}")
    else:
        keys += [
            "tokenizer.size=300",
            "embed.pooling=max,first",
            "embed.dense=8,4",
            "embed.lower_case=true",
        ]
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    ours = aj.load(
        aj.train(aj.load_config("fine-tune", *keys), tmp_path / "run", data={"train": pairs})
    )
    ours.save(tmp_path / "ours", format="huggingface")
    peer = sentence_transformers.SentenceTransformer(str(tmp_path / "ours"))
    peer.save(str(tmp_path / "again"))
    for prompt in (None, "query") if start else (None,):
        expected = peer.encode(TEXTS, prompt_name=prompt)
        for model in (ours, aj.load(tmp_path / "again")):
            assert_allclose(model.embed(TEXTS, pooling="model", prompt=prompt), expected, atol=1e-5)
