"""BLEU and chrF, as sacreBLEU computes them."""

import re
from collections.abc import Sequence
from typing import Any

from attn_jax.errors import UserError, suggestion

_HAN, _KANA = re.compile("[\u3400-\u9fff]"), re.compile("[\u3040-\u30ff]")
TOKENIZERS = ("13a", "none", "intl", "zh", "char")


def corpus_scores(
    outputs: Sequence[str],
    references: Sequence[str],
    *,
    tokenize: str | None = None,
    chrf: bool = True,
) -> dict[str, Any]:
    """Cased BLEU with its signature, and chrF. The references' script chooses the tokenizer."""
    import sacrebleu  # slow to import, and translating does without

    bleu = _metric(references, tokenize)
    scores: dict[str, Any] = {"bleu": bleu.corpus_score(outputs, [references]).score}
    if chrf:
        scores["chrf"] = sacrebleu.CHRF().corpus_score(outputs, [references]).score
    return scores | {"signature": str(bleu.get_signature())}


def paired_bootstrap(
    baseline: Sequence[str],
    outputs: Sequence[str],
    references: Sequence[str],
    *,
    tokenize: str | None = None,
) -> float:
    """The p-value of their difference in BLEU, from 1,000 resamples of the sentences (Koehn, 2004)."""
    from sacrebleu.significance import PairedTest

    if list(baseline) == list(outputs):
        return 1.0  # sacreBLEU counts only strictly larger differences, and would say 0.001
    systems, metrics = [("a", baseline), ("b", outputs)], {"BLEU": _metric(references, tokenize)}
    results: Any = PairedTest(systems, metrics, [references], test_type="bs")()[1]
    return float(results["BLEU"][1].p_value)


def _metric(references: Sequence[str], tokenize: str | None) -> Any:
    import sacrebleu

    if tokenize not in (None, *TOKENIZERS):
        raise UserError(
            f"Unknown BLEU tokenizer {tokenize}. {suggestion(str(tokenize), TOKENIZERS)}"
        )
    return sacrebleu.BLEU(tokenize=tokenize or _tokenizer_for(references), force=True)


def _tokenizer_for(references: Sequence[str]) -> str:
    text = "".join("".join(references).split())
    han, kana = len(_HAN.findall(text)), len(_KANA.findall(text))
    if 4 * (han + kana) <= len(text):
        return "13a"
    return "char" if 10 * kana > han else "zh"  # sacreBLEU's Japanese tokenizer needs MeCab
