"""The road from a run to CTranslate2 gives our own greedy text."""

import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import attn_jax as aj
from tests.helpers import ROOT, generated, tiny


@pytest.mark.long
@pytest.mark.parametrize("pre_norm", ["true", "false"])
def test_ctranslate2_writes_our_greedy_text(tmp_path, pre_norm):
    ctranslate2 = pytest.importorskip("ctranslate2", reason='needs it: pip install ".[benchmarks]"')
    keys = (
        "model.d_model=32",
        "train.steps=150",
        "train.checkpoint_every=150",
        f"model.pre_norm={pre_norm}",
    )
    model, texts = (
        aj.load(aj.train(tiny(*keys), tmp_path / "run")),
        [en for en, _ in generated("val", 40)],
    )
    model.save(tmp_path / "hf", format="huggingface")
    script = ROOT / "experiments" / "to_ctranslate2.py"
    subprocess.run([sys.executable, script, tmp_path / "hf", tmp_path / "ct2"], check=True)

    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "ct2" / "tokenizer.json"))
    translator = ctranslate2.Translator(str(tmp_path / "ct2"), compute_type="float32")
    sources = [each.tokens for each in tokenizer.encode_batch(texts)]
    found = translator.translate_batch(sources, beam_size=1, max_decoding_length=30)
    theirs = tokenizer.decode_batch(
        [list(map(tokenizer.token_to_id, each.hypotheses[0])) for each in found]
    )
    assert len(set(theirs)) > 5
    assert np.equal(theirs, model.translate(texts, beam=1, max_length=30)).mean() >= 0.97
