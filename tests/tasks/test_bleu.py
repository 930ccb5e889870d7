import importlib.util

import pytest
import sacrebleu

import attn_jax as aj
from attn_jax.tasks.bleu import corpus_scores

PAIRS = {
    "ja-mecab": ("私は毎朝公園で犬と走ります。", "私は毎朝公園で猫と走ります。"),
    "ko-mecab": ("나는 매일 아침 공원에서 개와 달립니다.", "나는 매일 아침 공원에서 개를 봅니다."),
    "char": ("ฉันวิ่งกับสุนัขในสวนทุกเช้า", "ฉันวิ่งกับแมวในสวนทุกเช้า"),
}


@pytest.mark.parametrize("tokenizer", PAIRS)
def test_japanese_korean_and_thai_get_their_own_tokenizer(tokenizer):
    if module := {"ja-mecab": "MeCab", "ko-mecab": "mecab_ko"}.get(tokenizer):
        pytest.importorskip(module, reason=f"needs the {tokenizer[:2]} extra")
    output, reference = PAIRS[tokenizer]
    scores = corpus_scores([output], [reference])
    assert f"tok:{tokenizer}" in scores["signature"]
    assert (
        scores["bleu"] == sacrebleu.corpus_bleu([output], [[reference]], tokenize=tokenizer).score
    )
    assert scores["bleu"] > 30


@pytest.mark.parametrize("tokenizer", ["ja-mecab", "ko-mecab"])
def test_without_its_extra_the_message_names_it(tokenizer, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (output, reference), extra = PAIRS[tokenizer], rf"\.\[{tokenizer[:2]}\]"
    with pytest.warns(UserWarning, match=extra):
        assert "tok:char" in corpus_scores([output], [reference])["signature"]
    with pytest.raises(aj.UserError, match=extra):
        corpus_scores([output], [reference], tokenize=tokenizer)
