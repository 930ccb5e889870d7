"""The heads that Olsson et al. (2022) and Wang et al. (2022) describe."""

import itertools

import huggingface_hub
import pytest

import attn_jax as aj

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("real models")]
# Which heads come second to fourth depends on the names, so a handful is too few.
NAMES = """Mary John Tom James Dan Martin Amy Michael Jessica Matthew Ashley Jennifer Joshua Amanda
Daniel David Robert Joseph Andrew Ryan Brandon Jason Justin Sarah"""


@pytest.fixture(scope="module")
def gpt2():
    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json")
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    return aj.load("openai-community/gpt2")


def test_its_induction_and_previous_token_heads(gpt2):
    assert set(gpt2.head_scores("induction").top(5)) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert gpt2.head_scores("previous").top(1) == [(4, 11)]


def test_its_name_movers(gpt2):
    names = list(itertools.pairwise(f" {name}" for name in NAMES.split()))
    names += [pair[::-1] for pair in names]
    texts = [
        f"When{first} and{second} went to the store,{giver} gave a drink to"
        for wanted, giver in names
        for first, second in ((wanted, giver), (giver, wanted))
    ]
    measure = gpt2.logit_difference(*zip(*(pair for pair in names for _ in range(2)), strict=True))
    shares = gpt2.head_shares(texts, measure)
    assert set(shares.top(3)) == {(9, 9), (9, 6), (10, 0)}
    whole = float(measure(gpt2.run(texts).logits[:, -1]).mean())
    assert shares.sum() + sum(shares.rest.values()) == pytest.approx(whole, abs=1e-3)
