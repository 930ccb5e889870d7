"""Real taggers, answerers, rerankers, embedders and causal models, against their own libraries."""

from copy import deepcopy

import huggingface_hub
import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data.examples import QUESTIONS, TAGGED
from attn_jax.data.examples.spans import locate
from attn_jax.data.files.text import read_lines
from attn_jax.tasks.metrics.measures import answer_scores
from tests.helpers import shared, torch, transformers
from tests.pretrained.oracle import masked_lm_logits, open_peer, sentence_transformers, tokens_of
from tests.pretrained.test_generative_families import assert_same_causal

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("real models")]
NER, SQUAD = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"
RERANKER, MINI = "cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
XLMR, MODERN = "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"


def load(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    return aj.load(name)


def questions():
    return list(QUESTIONS.open_file(shared("xquad") / "xquad.en.json.gz", DataConfig()))


def paragraphs():
    return list(dict.fromkeys(each.context for each in questions()))


def tweets():
    return [
        " ".join(each[0]) for each in TAGGED.open_file(shared("wnut17") / "dev.conll", DataConfig())
    ]


def test_entities_are_those_of_the_pipeline():
    ours, texts = load(NER), tweets()[:400] + paragraphs()[:30]
    peer = transformers.pipeline("ner", NER, aggregation_strategy="first")
    found = [entity for entities in ours.tag(texts) for entity in entities]
    expected = [entity for entities in peer(texts) for entity in entities]
    assert [e[1:4] for e in found] == [(e["entity_group"], e["start"], e["end"]) for e in expected]
    assert_allclose([e.probability for e in found], [e["score"] for e in expected], atol=1e-3)
    print(f"{len(found)} entities in {len(texts)} texts")


def peer_answer(peer, tokenizer, question, context):
    """As Transformers' `run_qa.py` finds it; its pipeline for questions is gone since version 5."""
    windows = {
        "max_length": 384,
        "stride": 128,
        "return_overflowing_tokens": True,
        "truncation": "only_second",
    }
    batch = tokenizer(question, context, padding=True, return_tensors="pt", **windows)
    found, spans = peer(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]), []
    for row, window in enumerate(batch.encodings):
        starts, ends = found.start_logits[row], found.end_logits[row]
        spans += [
            (float(starts[a] + ends[b]), context[window.offsets[a][0] : window.offsets[b][1]])
            for a in torch.topk(starts, 20).indices.tolist()
            for b in torch.topk(ends, 20).indices.tolist()
            if window.sequence_ids[a] == window.sequence_ids[b] == 1 and 0 <= b - a < 30
        ]
    return max(spans)[1]


def test_answers_score_as_with_transformers():
    scores = load(SQUAD).evaluate_file(shared("xquad") / "xquad.en.json.gz")
    peer = open_peer(SQUAD, "answering")
    each = [answer_scores(peer_answer(*peer, *one[:2]), one.answers) for one in questions()]
    exact, f1 = 100 * np.mean(each, axis=0)
    print(scores, f"Transformers: {exact:.2f} exact, {f1:.2f} F1")
    assert scores["f1"] == pytest.approx(f1, abs=0.5)


def test_a_reranker_gives_its_logits():
    ours, (peer, tokenizer) = load(RERANKER), open_peer(RERANKER, "regression")
    pairs = [
        (each.question, other.context)
        for each in questions()[:200:8]
        for other in (each, questions()[0])
    ]
    expected = peer(**tokenizer(pairs, padding=True, return_tensors="pt")).logits[:, 0].numpy()
    assert_allclose(found := ours.predict(pairs), expected, rtol=0, atol=1e-3)
    print(f"largest difference {abs(found - expected).max():.1e}")


@pytest.mark.parametrize("name", [XLMR, MODERN])
def test_the_newer_families_give_the_same_logits(name):
    ours, (peer, tokenizer) = load(name), open_peer(name, "masked_lm")
    german, exact = list(read_lines(shared("multi30k") / "val.de.gz"))[:10], deepcopy(peer).double()
    gaps, own_errors = [], []
    # The paragraphs pass the window.
    for texts in (tweets()[:10] + german + ["你好，世界！  Größe "], paragraphs()[:2]):
        framed = list(map(ours.tokenizer.encoder_frame.around, ours.tokenizer.encode(texts)))
        assert framed == tokenizer(texts)["input_ids"]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        valid = batch["attention_mask"].numpy() == 1
        expected, truth = (model(**batch).logits[valid].numpy() for model in (peer, exact))
        gaps.extend(abs(masked_lm_logits(ours.model, tokens_of(batch))[valid] - expected).max(1))
        own_errors.extend(abs(expected - truth).max(1))
    # At a rare token ModernBERT magnifies rounding, so that Transformers misses its own float64.
    gaps, own_errors = np.array(gaps), np.array(own_errors)
    over = gaps > 1e-3
    print(f"{(~over).sum()} tokens differ by {gaps[~over].max():.1e} at most")
    print(f"the others by {gaps[over]}, and Transformers from itself by {own_errors[over]}")
    assert over.mean() < 0.01
    assert (gaps < 10 * own_errors)[over].all()


@pytest.mark.parametrize("name", [MINI, "intfloat/e5-small-v2"])
def test_vectors_are_those_of_sentence_transformers(name):
    texts = [*tweets()[:200], *paragraphs()[:20], " ".join(paragraphs()[:8]), "", " a "]
    found = load(name).embed(texts)  # whose recipe cuts the long one
    expected = sentence_transformers.SentenceTransformer(name).encode(texts)
    assert_allclose(found, expected, atol=1e-4)
    print(f"1 - lowest cosine {1 - (np.float64(found) * expected).sum(axis=1).min():.1e}")


@pytest.mark.parametrize("name", [NER, MINI, XLMR, MODERN])
def test_words_lie_where_the_tokenizers_library_says(name):
    ours, peer = load(name).tokenizer, transformers.AutoTokenizer.from_pretrained(name)
    texts = tweets() + paragraphs()
    for text, found in zip(texts, locate(ours, texts), strict=True):
        expected = peer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert found.ids == expected["input_ids"]
        for word in found.words:
            (start, _), (_, end) = (expected["offset_mapping"][at] for at in word[:2])
            assert text[start:end].strip().strip("\ufe0f") == text[word.start : word.end].strip(
                "\ufe0f"
            )


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_causal_model_gives_the_same_logits_and_greedy_text(name):
    ours, (peer, tokenizer) = load(name), open_peer(name, "causal_lm")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [
        text[:n].rpartition(" ")[0]
        for text, n in zip(paragraphs(), (90, 20, 300, 140), strict=False)
    ]
    prompts += [tweets()[0], "def fibonacci(n):\n", "In 1984, 你好"]
    print(f"largest difference {assert_same_causal(ours, peer, tokenizer, prompts, 1e-3, 30):.1e}")
