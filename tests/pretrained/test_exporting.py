"""Models trained here from scratch, in Transformers."""

import pytest

import attn_jax as aj
from tests.helpers import generated, tiny
from tests.pretrained.oracle import assert_same_logits, open_peer, peer_outputs

TEXTS = [source for source, _ in generated("test", 30)]


@pytest.mark.parametrize("beam", [1, 4])
def test_a_trained_model_gives_the_same_translations(translator, tmp_path, beam):
    translator.save(tmp_path, format="huggingface")
    expected = peer_outputs(
        *open_peer(tmp_path, "translation"), TEXTS, num_beams=beam, max_length=60
    )
    assert translator.translate(TEXTS, beam=beam) == expected
    assert aj.load(tmp_path).translate(TEXTS, beam=beam, max_length=59) == expected


@pytest.mark.long
def test_the_papers_architecture_becomes_marian(tmp_path):
    pytest.importorskip("transformers")
    ours = aj.load(
        aj.train(tiny("model.pre_norm=false", "tokenizer.kind=unigram"), tmp_path / "run")
    )
    ours.save(tmp_path / "out", format="huggingface")
    peer, tokenizer = open_peer(tmp_path / "out", "translation")
    assert peer.config.model_type == "marian"
    assert_same_logits(ours, peer, tokenizer, [*TEXTS, "Zebras,  你好!"], 1e-4)


@pytest.mark.long
def test_our_bert_becomes_bert(tmp_path, encoder_data):
    pytest.importorskip("transformers")
    small = (
        "model.encoder_layers=1",
        "model.d_model=16",
        "train.steps=2",
        "train.validate_every=0",
    )
    ours = aj.load(
        aj.train(
            aj.load_config("bert-tiny", *small, f"data.path={encoder_data / 'text'}"),
            tmp_path / "run",
        )
    )
    ours.save(tmp_path / "out", format="huggingface")
    assert_same_logits(ours, *open_peer(tmp_path / "out", "masked_lm"), TEXTS, 1e-4)


@pytest.mark.long
def test_a_model_of_no_family_is_refused_with_the_reason(tmp_path):
    ours = aj.load(aj.train(tiny("model.positions=rotary", "train.steps=1"), tmp_path / "run"))
    with pytest.raises(aj.UserError, match=r"pegasus, needs model\.positions=sinusoidal"):
        ours.save(tmp_path / "out", format="huggingface")
    assert not (tmp_path / "out").exists()
