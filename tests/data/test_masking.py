import numpy as np
import pytest

from attn_jax.data.batching.masking import IS_NEXT, MaskedText
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers import train_tokenizer
from tests.helpers import generated

TOKENIZER = train_tokenizer([text for pair in generated("train", 200) for text in pair], 600)


@pytest.fixture(scope="module")
def text():
    """Tokens count upwards through 10 documents of 50, so a pair shows whether it is consecutive."""
    lines = [
        line
        for start in range(50, 550, 50)
        for line in (*np.arange(start, start + 50).reshape(5, 10), [])
    ]
    return MaskedText(Sequences.of(lines), TOKENIZER, 32, paired=True, seed=0)


def batch(text, numbers):
    rows = text.fill(text.packing.rows(numbers), numbers)
    original = rows.ids.copy()
    np.put_along_axis(original, rows.places, rows.labels, axis=1)
    return rows, original


def test_the_rates_are_berts_and_special_tokens_are_never_chosen(text):
    rows, original = batch(text, np.arange(6000))
    special = list(TOKENIZER.special)
    shown, labels = (
        np.take_along_axis(rows.ids, rows.places, 1)[rows.counted],
        rows.labels[rows.counted],
    )
    assert len(labels) / (~np.isin(original, special)).sum() == pytest.approx(0.15, abs=0.003)
    assert (shown == TOKENIZER.mask).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.01)
    assert not np.isin(labels, special).any()
    assert not np.isin(shown[shown != TOKENIZER.mask], special).any()
    assert (rows.ids != original).sum() == (shown != labels).sum()


def test_half_the_pairs_are_consecutive_and_labelled_so(text):
    rows, original = batch(text, np.arange(1500))
    assert rows.next_labels[rows.next_counted].mean() == pytest.approx(0.5, abs=0.04)
    for row, place in zip(*np.nonzero(rows.next_counted), strict=True):
        own = rows.segments[row] == place + 1
        first, second = (original[row, own & (rows.types[row] == kind)] for kind in (0, 1))
        assert (first[0], first[-1], second[-1]) == (TOKENIZER.start, TOKENIZER.end, TOKENIZER.end)
        if rows.next_labels[row, place] == IS_NEXT:
            assert second[0] == first[-2] + 1
        else:
            assert second[0] // 50 != first[-2] // 50


def test_masks_are_fresh_each_epoch_and_the_same_on_every_host(text):
    numbers = np.arange(len(text.packing))
    first, second = (
        set(rows.labels[rows.counted])
        for rows, _ in (batch(text, numbers), batch(text, numbers + len(numbers)))
    )
    assert len(first & second) < len(first) / 2
    assert (batch(text, numbers)[0].ids[3:5] == batch(text, numbers[3:5])[0].ids).all()
