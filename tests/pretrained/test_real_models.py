"""Real weights from Hugging Face. All but t5-small are large, and need `--long`."""

import huggingface_hub
import pytest

import attn_jax as aj
from attn_jax.data.files.text import read_lines
from tests.helpers import shared, transformers, write_lines
from tests.pretrained.oracle import assert_same_logits, open_peer, peer_outputs
from tests.pretrained.test_generative_families import assert_same_tokenizer_settings

pytestmark = pytest.mark.xdist_group("real models")
T5, SST2 = "google-t5/t5-small", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOL, PREFIX = "HuggingFaceTB/SmolLM2-135M-Instruct", "translate English to German: "


@pytest.fixture
def both(request):
    def load(name):
        if name != T5 and not request.config.getoption("--long"):
            pytest.skip("a large download: pass --long")
        try:
            huggingface_hub.hf_hub_download(name, "config.json")
        except OSError:
            pytest.skip("Hugging Face cannot be reached")
        ours = aj.load(name, dtype="float32")
        return ours, *open_peer(name, ours.config.task.kind)

    return load


def sentences():
    return list(read_lines(shared("multi30k") / "val.en.gz"))[:100]


def compare(ours, peer, tokenizer, texts):
    largest = max(
        assert_same_logits(ours, peer, tokenizer, texts[i : i + 50])
        for i in range(0, len(texts), 50)
    )
    print(f"{peer.name_or_path}: largest difference {largest:.1e}")


@pytest.mark.parametrize("name", [T5, "google/flan-t5-small"])
@pytest.mark.long
def test_t5(both, name):
    (ours, peer, tokenizer), texts = both(name), [PREFIX + text for text in sentences()]
    compare(ours, peer, tokenizer, texts)
    assert ours.generate(texts, max_length=50) == peer_outputs(
        peer, tokenizer, texts, max_new_tokens=50
    )
    (plain,), (marked,) = (
        encode(["a </s> <extra_id_0>"])
        for encode in (ours.tokenizer.encode, ours.tokenizer.encode_prompts)
    )
    assert ours.tokenizer.end not in plain
    assert [*marked, ours.tokenizer.end] == tokenizer("a </s> <extra_id_0>")["input_ids"]


def test_bart(both):
    ours, peer, tokenizer = both("facebook/bart-large-cnn")
    texts = [" ".join(sentences()[start : start + 4 + start // 20]) for start in range(0, 100, 10)]
    compare(ours, peer, tokenizer, texts)
    assert ours.generate(texts, beam=1) == peer_outputs(peer, tokenizer, texts, num_beams=1)


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_masked_lm(both, name):
    ours, peer, tokenizer = both(name)
    compare(ours, peer, tokenizer, sentences())
    for text in ("Paris is the [MASK] of France.", "[MASK] is in France.", "She lives in [MASK]."):
        fill = transformers.pipeline("fill-mask", peer, tokenizer=tokenizer)
        (expected,), (guess,) = (
            fill(text.replace("[MASK]", tokenizer.mask_token), top_k=1),
            ours.fill_mask(text, top_k=1),
        )
        assert guess == (expected["token_str"].strip(), pytest.approx(expected["score"], abs=1e-4))


def test_the_sst2_classifier_scores_as_in_transformers(both):
    ours, peer, tokenizer = both(SST2)
    path = shared("sst2") / "dev.tsv"
    texts, labels = zip(*(line.split("\t") for line in read_lines(path)), strict=True)
    compare(ours, peer, tokenizer, list(texts[:100]))
    batches = (
        tokenizer(texts[i : i + 32], padding=True, return_tensors="pt")
        for i in range(0, len(texts), 32)
    )
    guesses = [
        str(guess) for batch in batches for guess in peer(**batch).logits.argmax(-1).tolist()
    ]
    accuracy = sum(guess == label for guess, label in zip(guesses, labels, strict=True)) / len(
        labels
    )
    print(f"accuracy {accuracy:.4f}")
    assert ours.evaluate_file(path, classes=["NEGATIVE", "POSITIVE"])["accuracy"] == accuracy


@pytest.mark.long
def test_t5s_sentinels_are_read_and_kept(both, capsys):
    ours, peer, tokenizer = both(T5)
    source, target = (
        "The <extra_id_0> walks in <extra_id_1> park.",
        "<extra_id_0> dog <extra_id_1> the <extra_id_2>",
    )
    batch = tokenizer(source, text_target=target, return_tensors="pt")
    expected = -peer(**batch).loss.item() * batch["labels"].numel()
    assert ours.score(source, target, special=True) == pytest.approx([expected], abs=1e-3)
    assert ours.score(source, target)[0] < expected - 10
    assert "special=True" in capsys.readouterr().err
    written = peer.generate(**tokenizer(source, return_tensors="pt"), max_new_tokens=12)[0].tolist()
    assert ours.generate(source, max_length=12) == [tokenizer.decode([t for t in written if t > 1])]
    assert "<extra_id" not in ours.generate(source, keep_special=False, max_length=12)[0]


def test_an_export_of_an_instruct_model_has_all_of_its_tokenizer(both, tmp_path):
    ours, *_ = both(SMOL)
    ours.save(tmp_path / "m", format="huggingface")
    assert_same_tokenizer_settings(SMOL, tmp_path / "m")


@pytest.mark.long
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOL, T5, "google/flan-t5-small"])
@pytest.mark.long
def test_int8_is_within_15_percent_of_the_perplexity(both, name, tmp_path):
    whole, narrow = both(name)[0], aj.load(name, weights="int8")
    if "t5" in name:
        german = read_lines(shared("multi30k") / "val.de.gz")
        lines = [f"{PREFIX}{en}\t{de}" for en, de in zip(sentences()[:30], german, strict=False)]
    else:
        lines = list(read_lines(shared("wikitext2") / "valid.txt"))[:30]
    path = write_lines(tmp_path / ("a.tsv" if "t5" in name else "a.txt"), lines)
    before, after = (model.evaluate_file(path)["perplexity"] for model in (whole, narrow))
    print(f"{name}: {before:.2f} and {after:.2f}")
    assert after < 1.15 * before


@pytest.mark.long
def test_a_fine_tune_of_t5_lowers_with_our_tpu_kernel(both, monkeypatch):
    both(T5)
    monkeypatch.setattr("attn_jax.planning.slices.has_compiler", lambda: False)
    config = aj.load_config("base", f"init={T5}")
    assert aj.runner.plan(config, tpu="v5e-16").attention == ["pallas"]
