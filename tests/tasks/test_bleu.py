import importlib.util
import unicodedata

import pytest
import sacrebleu

import attn_jax as aj
from attn_jax.tasks.metrics import rouge
from attn_jax.tasks.metrics.bleu import corpus_scores, paired_bootstrap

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
def test_without_its_extra_bleu_is_of_characters_and_is_named_so(tokenizer, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (output, reference), extra = PAIRS[tokenizer], rf"\.\[{tokenizer[:2]}\]"
    scores = corpus_scores([output], [reference])
    assert "bleu" not in scores
    assert (
        scores["char_bleu"] == sacrebleu.corpus_bleu([output], [[reference]], tokenize="char").score
    )
    with pytest.raises(aj.UserError, match=extra):
        corpus_scores([output], [reference], tokenize=tokenizer)


def test_a_sentence_that_only_looks_the_same_scores_100():
    plain = "Die Bären hören schöne Töne."
    for other in (unicodedata.normalize("NFD", plain), plain.replace("ren", "\xadren")):
        for output, reference in ((plain, other), (other, plain)):
            scores = corpus_scores([output], [reference]) | rouge.corpus_scores(
                [output], [[reference]]
            )
            assert [scores[name] for name in ("bleu", "chrf", "rouge2")] == pytest.approx([100] * 3)
        assert paired_bootstrap([plain], [other], [plain]) == 1
