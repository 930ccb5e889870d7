"""Activations, patches and shares, against hooks on tiny random models in Transformers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from tests.helpers import first_and_long, torch
from tests.pretrained.test_families import TEXTS, saved
from tests.pretrained.test_generative_families import saved_causal

# Our name, and a module of Transformers' with whether it is that one's input.
GPT2, LLAMA, BERT = "transformer.h.1", "model.layers.1", "bert.encoder.layer.1"
T5_DECODER = "decoder.block.0.layer"
PLACES = {
    "gpt2": {
        "decoder.layers.1.input": (GPT2, True),
        "decoder.layers.1.self_attention.heads": (f"{GPT2}.attn.c_proj", True),
        "decoder.layers.1.self_attention.output": (f"{GPT2}.attn.c_proj", False),
        "decoder.layers.1.feed_forward.hidden": (f"{GPT2}.mlp.c_proj", True),
        "decoder.layers.0.output": (GPT2, True),
    },
    "llama": {
        "decoder.layers.1.self_attention.queries": (f"{LLAMA}.self_attn.q_proj", False),
        "decoder.layers.1.self_attention.keys": (f"{LLAMA}.self_attn.k_proj", False),
        "decoder.layers.1.self_attention.values": (f"{LLAMA}.self_attn.v_proj", False),
        "decoder.layers.1.self_attention.heads": (f"{LLAMA}.self_attn.o_proj", True),
        "decoder.layers.1.feed_forward.hidden": (f"{LLAMA}.mlp.down_proj", True),
        "decoder.layers.1.feed_forward.output": (f"{LLAMA}.mlp", False),
    },
    "bert": {
        "encoder.layers.1.self_attention.keys": (f"{BERT}.attention.self.key", False),
        "encoder.layers.1.self_attention.heads": (f"{BERT}.attention.output.dense", True),
        "encoder.layers.1.feed_forward.hidden": (f"{BERT}.intermediate", False),
        "encoder.layers.1.output": (f"{BERT}.output", False),
    },
    "t5": {
        "encoder.layers.0.self_attention.heads": ("encoder.block.0.layer.0.SelfAttention.o", True),
        "decoder.layers.0.cross_attention.values": (f"{T5_DECODER}.1.EncDecAttention.v", False),
        "decoder.layers.0.cross_attention.heads": (f"{T5_DECODER}.1.EncDecAttention.o", True),
        "decoder.layers.0.feed_forward.hidden": (f"{T5_DECODER}.2.DenseReluDense.wo", True),
    },
}


@pytest.fixture(scope="module", params=first_and_long(["llama", "t5", "gpt2", "bert"]))
def case(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("hooks"), request.param
    kinds = {"bert": "bert-masked_lm", "t5": "t5-translation"}
    peer, tokenizer = (
        saved(folder, kinds[family]) if family in kinds else saved_causal(folder, family)
    )
    targets = TEXTS[1] if family == "t5" else None
    batch = tokenizer(TEXTS[0], text_target=targets, return_tensors="pt")
    return aj.load(folder), peer, batch, targets, PLACES[family]


def last(peer):
    """Only a model that writes is measured at its last token unasked."""
    return {"position": -1} if peer.config.model_type == "bert" else {}


def hooked(peer, batch, place, change):
    module, is_input = peer.get_submodule(place[0]), place[1]
    hook = (
        module.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:]))
        if is_input
        else module.register_forward_hook(lambda _, given, result: change(result))
    )
    with hook:
        return peer(**batch).logits.numpy()


def test_activations_and_patched_logits_equal_those_of_hooks(case):
    model, peer, batch, targets, places = case
    ran = model.run(TEXTS[0], targets, read=places)
    assert ran.activations.keys() == places.keys()
    for name, place in places.items():
        seen, ours = [], np.asarray(ran.activations[name])
        logits = hooked(peer, batch, place, lambda x, seen=seen: seen.append(x) or x)
        assert_allclose(ours.reshape(seen[0].shape), seen[0], atol=1e-4, err_msg=name)
        expected = hooked(peer, batch, place, lambda x: x.roll(1, dims=1))
        assert abs(expected - logits).max() > 0.01
        for patch in (np.roll(ours, 1, axis=1), lambda x: np.roll(x, 1, axis=1)):
            assert_allclose(
                model.run(TEXTS[0], targets, patch={name: patch}).logits, expected, atol=1e-4
            )
    assert_allclose(ran.logits, logits, atol=1e-4)


def test_patching_every_value_with_itself_changes_nothing(case):
    model, _, _, targets, _ = case
    ran = model.run(TEXTS[0], targets, read="*")
    assert (model.run(TEXTS[0], targets, patch=ran.activations).logits == ran.logits).all()


def test_patch_heads_equals_a_loop_of_hooks(case):
    model, peer, batch, targets, places = case
    name = [name for name in places if name.endswith("heads")][-1]
    other = {**batch, "input_ids": batch["input_ids"].roll(1, dims=1)}
    kind, layer = "cross" if "cross" in name else None, int(name.split(".")[2])
    ids = batch["input_ids"][0].numpy(), other["input_ids"][0].numpy()
    found = model.patch_heads(
        *ids, lambda logits: logits[7] - logits[9], targets=targets, kind=kind, **last(peer)
    )

    clean = []
    hooked(peer, batch, places[name], lambda x: clean.append(x) or x)
    for head in range(found.shape[1]):
        chosen = torch.arange(clean[0].shape[-1]) // (clean[0].shape[-1] // found.shape[1]) == head
        logits = hooked(peer, other, places[name], lambda x, c=chosen: clean[0].where(c, x))[0, -1]
        assert found[layer, head] == pytest.approx(logits[7] - logits[9], abs=1e-4)
    assert np.ptp(found) > 1e-3


def test_the_shares_add_up_to_the_logit_and_the_last_lens_is_the_model(case):
    model, peer, batch, targets, _ = case
    logits = peer(**batch).logits[0].numpy()
    shares = model.head_shares(TEXTS[0], lambda logits: logits[7], targets=targets, **last(peer))
    assert shares.sum() + sum(shares.rest.values()) == pytest.approx(logits[-1, 7], abs=1e-4)
    assert abs(shares).min() > 0
    assert_allclose(model.logit_lens(TEXTS[0], targets)[-1], logits, atol=1e-4)


def test_a_heads_share_is_its_output_through_the_final_norm_and_the_embedding(tmp_path):
    peer, tokenizer = saved_causal(tmp_path, "llama")
    batch, seen, body = tokenizer(TEXTS[0], return_tensors="pt"), [], peer.model
    for place in ("model.layers.0.self_attn.o_proj", "model.norm"):
        hooked(peer, batch, (place, True), lambda x: seen.append(x[0, -1]) or x)
    written = (body.layers[0].self_attn.o_proj.weight * seen[0]).reshape(16, 4, 6).sum(-1)
    scale = body.norm.weight * (seen[1].square().mean() + body.norm.variance_epsilon).rsqrt()
    found = aj.load(tmp_path).head_shares(TEXTS[0], lambda logits: logits[7])
    assert_allclose(found[0], (peer.lm_head.weight[7] * scale) @ written, atol=1e-5)
