"""The noise has the papers' rates and lengths, and loses nothing."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attn_jax.data.batching.noising import corrupt_spans, infill
from attn_jax.data.batching.sampling import Turns, shuffled, window_starts

SENTINELS, MASK = range(-1, -700, -1), -1
noises = given(st.integers(1, 600), st.floats(0.01, 0.89), st.floats(1, 20), st.integers(0, 2**32))


def spans_in(target):
    edges = np.flatnonzero(target < 0)
    return {target[a]: target[a + 1 : b].tolist() for a, b in itertools.pairwise(edges)}


@noises
def test_source_and_target_together_give_back_the_text(length, rate, mean, seed):
    text = np.arange(length)
    source, target, hidden = corrupt_spans(text, SENTINELS, rate, mean, [seed])
    spans = spans_in(target)
    assert [t for token in source for t in spans.get(token, [token])] == text.tolist()
    assert target[target < 0].tolist() == list(SENTINELS[: len(spans) + 1])
    assert all(spans.values())
    assert not ((source[1:] < 0) & (source[:-1] < 0)).any()
    assert (hidden == (target >= 0)).all()


def test_t5s_noise_hides_15_percent_in_spans_of_3_anywhere():
    noised = [corrupt_spans(np.arange(568), SENTINELS, 0.15, 3, [n]) for n in range(600)]
    lengths = [len(span) for each in noised for span in spans_in(each.target).values()]
    assert sum(lengths) / (600 * 568) == pytest.approx(0.15, abs=0.001)
    assert np.mean(lengths) == pytest.approx(3, abs=0.05)
    assert {len(each.source) for each in noised} == {511}  # with the end token, T5's 512
    places = np.bincount(np.concatenate([each.target[each.hidden] for each in noised])) / 600
    assert places.min() > 0.02
    assert places.max() < 0.22


@noises
def test_infilling_leaves_the_rest_of_the_text_in_order(length, rate, mean, seed):
    text = np.arange(length)
    source, target, hidden = infill(text, MASK, rate, mean, [seed])
    assert (target == text).all()
    assert source[source != MASK].tolist() == text[~hidden].tolist()
    assert len(source) <= length
    assert abs(hidden.sum() - rate * length) < 1
    edged = np.array([-1, *np.where(source == MASK, -9, source), length])
    for a, b in itertools.pairwise(edged):  # whatever is missing has a mask in its place
        assert b == a + 1 or (a == -9) != (b == -9)


def test_barts_noise_hides_30_percent_in_spans_of_poissons_lengths():
    lengths = []
    for seed in range(300):
        source = np.array([-1, *infill(np.arange(510), -9, 0.3, 3, [seed]).source, 510])
        masks = np.flatnonzero(source == -9)
        lengths += (source[masks + 1] - source[masks - 1] - 1).tolist()
    assert sum(lengths) / (300 * 510) == pytest.approx(0.3, abs=0.002)
    poisson = [math.exp(-3) * 3**k / math.factorial(k) for k in range(8)]
    np.testing.assert_allclose(np.bincount(lengths)[:8] / len(lengths), poisson, atol=0.01)


def test_sentences_are_shuffled_whole():
    text, ends = np.arange(40), np.arange(40) % 5 == 4
    orders = set()
    for seed in range(20):
        source = infill(text, MASK, 0.001, 3, [seed], ends_sentence=ends).source
        if MASK not in source:
            assert sorted(source.reshape(8, 5).tolist()) == text.reshape(8, 5).tolist()
            orders.add(tuple(source))
    assert len(orders) > 15


@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_shuffle_takes_each_once(count, seed):
    assert sorted(shuffled(np.arange(count), count, [seed])) == list(range(count))


def test_each_epoch_covers_the_text_in_an_order_of_its_own():
    starts = window_starts(np.arange(300), 1595, 16, 0).reshape(3, 100)
    for epoch in starts:
        assert len({*((epoch[:, None] + np.arange(16)) % 1595).ravel()}) == 1595
    assert abs(np.corrcoef([*starts, np.arange(100)]) - np.eye(4)).max() < 0.35
    assert window_starts(np.array([123]), 1595, 16, 0) == starts[1, 23]


def test_sources_take_turns_in_their_shares_and_skip_no_row():
    sources, numbers = Turns([0.7, 0.25, 0.05]).of(np.arange(5000))
    np.testing.assert_allclose(np.bincount(sources[:200]) / 200, [0.7, 0.25, 0.05], atol=0.01)
    for source in range(3):
        assert (own := numbers[sources == source].tolist()) == list(range(len(own)))
