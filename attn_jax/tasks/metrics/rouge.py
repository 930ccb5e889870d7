"""ROUGE-1, -2 and -L, as Google's `rouge-score` computes them."""

import importlib.metadata
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from attn_jax.data.tokenizers.unicode_forms import canonical
from attn_jax.tasks.metrics.bleu import UNSPACED

_KINDS = ("rouge1", "rouge2", "rougeL")
_ENGLISH = 0.998  # the least share of ASCII among the references' letters


class _Words:
    """The library's own tokenizer drops every letter outside ASCII."""

    def tokenize(self, text: str) -> list[str]:
        kept = (c if unicodedata.category(c)[0] in "LMN" else " " for c in text.casefold())
        return UNSPACED.sub(r" \g<0> ", "".join(kept)).split()


def corpus_scores(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Mean F-measures, out of 100. Each output counts against the reference that it is best for."""
    from rouge_score import rouge_scorer, tokenizers  # slow to import

    outputs = list(map(canonical, outputs))
    references = [list(map(canonical, own)) for own in references]
    letters = [c for own in references for text in own for c in text if c.isalpha()]
    english = sum(map(str.isascii, letters)) >= _ENGLISH * len(letters)
    words = tokenizers.DefaultTokenizer(use_stemmer=True) if english else _Words()
    scorer = rouge_scorer.RougeScorer(_KINDS, tokenizer=words)
    each = [scorer.score_multi(own, text) for own, text in zip(references, outputs, strict=True)]
    counts = {len(own) for own in references}
    signature = (
        f"nrefs:{min(counts) if len(counts) == 1 else 'var'}|best|"
        f"{'tok:default|stem:porter' if english else 'tok:unicode|stem:no'}|"
        f"rouge-score:{importlib.metadata.version('rouge-score')}"
    )
    means = {kind: 100 * float(np.mean([one[kind].fmeasure for one in each])) for kind in _KINDS}
    return means | {"signature": signature}
