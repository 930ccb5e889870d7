"""The rules of a search, against `generate` of Transformers, and embeddings against theirs."""

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config.schema import replace_keys
from tests.pretrained.test_generative_families import (
    PROMPTS,
    peer_continuation,
    saved_causal,
    saved_multilingual,
)

pytestmark = pytest.mark.long


def published(name):
    try:
        return aj.load(name)
    except aj.UserError:
        pytest.skip(f"needs {name}")


def searching(beam):
    return {"num_beams": beam, "early_stopping": "never"} if beam > 1 else {}


@pytest.mark.parametrize("beam", [1, 3])
def test_no_ngram_of_a_prompt_is_repeated(tmp_path, beam):
    peer, tokenizer = saved_causal(tmp_path, "llama")
    settings = {"max_new_tokens": 12, **searching(beam)}
    prompts = [text + peer_continuation(peer, tokenizer, text, **settings) for text in PROMPTS]
    ours = aj.load(tmp_path)
    for size in (1, 2):
        ours.config = replace_keys(ours.config, "decode", no_repeat_ngram=size)
        assert ours.generate(prompts, max_length=12, beam=beam) == [
            peer_continuation(peer, tokenizer, text, no_repeat_ngram_size=size, **settings)
            for text in prompts
        ]


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("causal", [True, False])
def test_each_end_token_ends_a_search_after_the_least_length(tmp_path, causal, beam):
    peer, tokenizer = (
        saved_causal(tmp_path, "gpt2") if causal else saved_multilingual(tmp_path, "mt5")
    )
    ours = aj.load(tmp_path)

    def written(text, **settings):
        batch = tokenizer(text, return_tensors="pt")
        ids = peer.generate(**batch, max_new_tokens=10, **settings)[0].tolist()
        return ids[batch["input_ids"].shape[1] if causal else 1 :]

    ends = (
        *{token for text in PROMPTS for token in written(text)[:5:4]},
        *range(4, 80),
        ours.tokenizer.end,
    )
    ours.config = replace_keys(ours.config, "decode", end_tokens=ends, min_length=3)
    expected = [
        written(text, eos_token_id=list(ends), min_new_tokens=3, **searching(beam))
        for text in PROMPTS
    ]
    assert any(len(ids) < 10 for ids in expected)
    texts = [
        ours.tokenizer.decode([token for token in ids if token not in ends]) for ids in expected
    ]
    assert ours.generate(PROMPTS, max_length=10, beam=beam) == texts


def test_sentinels_stay_in_the_output_of_a_prompt_that_has_one():
    model = published("google-t5/t5-small")
    prompt = "The <extra_id_0> walks in <extra_id_1> park"
    (kept,) = model.generate(prompt, max_length=8)
    assert kept.startswith("<extra_id_0>")
    assert "<extra_id_1>" in kept
    assert "<" not in model.generate(prompt, max_length=8, keep_special=False)[0]


def test_a_title_and_an_abstract_are_embedded_as_sentence_transformers_does():
    peer, name = (
        pytest.importorskip("sentence_transformers"),
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    texts = ["Cats[SEP]They purr.", "Cats purr. " * 200]
    found = published(name).embed(texts)
    expected = peer.SentenceTransformer(name, device="cpu").encode(texts)
    np.testing.assert_allclose(found, expected, atol=1e-4)
