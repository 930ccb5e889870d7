import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attn_jax.decoding import Beam, Greedy, Rules, Sampling, search
from attn_jax.decoding.loop import one_token
from attn_jax.decoding.progress import begin
from attn_jax.ops.fast.folded import logsumexp, top_k

VOCAB, END, LENGTH = 3, 0, 4
RULES = Rules(start=0, end=END)


def tree_search(tables, strategy, rules=RULES, **options):
    """Over a model that has other logits for every prefix, and for every sentence."""

    def step(state, tokens):
        state = state * VOCAB + tokens
        return jnp.asarray(tables)[jnp.arange(len(tables))[:, None], state], state

    state = jnp.ones((len(tables), strategy.width), int)
    return search(step, state, strategy, rules, length=LENGTH, **options)


def random_tables(count):
    logits = 2 * np.random.default_rng(0).normal(size=(count, 2 * VOCAB**LENGTH, VOCAB))
    return np.asarray(jax.nn.log_softmax(logits))


def brute_force(table, alpha, limit, ends=frozenset({END})):
    scored = []
    for length in range(1, limit + 1):
        for tokens in itertools.product(range(VOCAB), repeat=length):
            if ends.isdisjoint(tokens[:-1]) and (tokens[-1] in ends or length == limit):
                state, total = VOCAB, 0.0
                for token in tokens:
                    total, state = total + table[state, token], state * VOCAB + token
                scored.append((total / ((5 + length) / 6) ** alpha, list(tokens)))
    return sorted(scored, reverse=True)


def outputs(found, row):
    return [t[:n].tolist() for t, n in zip(found.tokens[row], found.lengths[row], strict=True)]


@pytest.mark.parametrize("alpha", [-1.0, 0.0, 0.6, 3.0])
@pytest.mark.parametrize("n", [1, 3])
def test_a_beam_that_holds_everything_finds_what_brute_force_finds(alpha, n):
    tables, limits = random_tables(30), np.resize([4, 4, 3, 2], 30)
    found = jax.device_get(tree_search(tables, Beam(31, alpha=alpha, outputs=n), limits=limits))
    for row, table in enumerate(tables):
        scores, tokens = zip(*brute_force(table, alpha, limits[row])[:n], strict=True)
        assert outputs(found, row) == list(tokens)
        assert_allclose(found.scores[row], scores, rtol=1e-4, atol=1e-6)


def test_a_beam_ends_at_each_of_several_end_tokens():
    tables = random_tables(30)
    found = jax.device_get(tree_search(tables, Beam(9, outputs=3), Rules(start=0, end=(0, 2))))
    for row, table in enumerate(tables):
        best = brute_force(table, 0.6, LENGTH, {0, 2})[:3]
        assert outputs(found, row) == [tokens for _, tokens in best]


@pytest.mark.parametrize("strategy", [Greedy(), Beam(2), Sampling(top_k=1)])
def test_every_end_token_waits_for_the_least_length(strategy):
    rules = Rules(start=0, end=(0, 1), min_length=2)
    found = constant_search([0.3, 0.6, 0.1], strategy, rules, key=jax.random.key(0))
    assert outputs(found, 0) == [[2, 2, 1]]


@pytest.mark.parametrize("strategy", [Greedy(), Beam(2)])
def test_logits_of_nan_at_any_step_give_a_score_of_nan_to_their_sentence_alone(strategy):
    tables = random_tables(3).copy()
    tables[0], tables[1, VOCAB**3 :] = np.nan, np.nan
    found = tree_search(tables, strategy, Rules(start=0, end=END, min_length=3))
    assert np.isnan(found.scores[:, 0]).tolist() == [True, True, False]


def test_greedy_takes_the_likeliest_token():
    tables = random_tables(10)
    found = jax.device_get(tree_search(tables, Greedy()))
    for row, table in enumerate(tables):
        state, tokens, total = VOCAB, [], 0
        while len(tokens) < LENGTH and END not in tokens:
            tokens.append(int(table[state].argmax()))
            total, state = total + table[state].max(), state * VOCAB + tokens[-1]
        assert outputs(found, row) == [tokens]
        assert found.scores[row, 0] == pytest.approx(total, abs=1e-5)


def constant_search(probabilities, strategy, rules, rows=1, length=6, **options):
    def step(state, tokens):
        return jnp.broadcast_to(
            jnp.log(jnp.array(probabilities)), (*tokens.shape, len(probabilities))
        ), state

    return search(
        step, jnp.zeros((rows, strategy.width)), strategy, rules, length=length, **options
    )


@pytest.mark.parametrize("strategy", [Greedy(), Beam(3), Sampling(top_k=1)])
def test_an_eager_end_token_leaves_no_output_blank(strategy):
    found = constant_search(
        [0.9, 0.09, 0.01], strategy, Rules(start=0, end=0, blank=(0, 1)), key=jax.random.key(0)
    )
    assert 2 in outputs(found, 0)[0]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"banned": (1,)}, [2, 2, 2, 2, 2, 2]),
        ({"no_repeat_ngram": 2}, [1, 1, 2, 1, 0]),
        ({"first": 3, "last": 0}, [3, 1, 1, 1, 1, 0]),
        ({"banned": (1, 2), "min_length": 2}, [3, 3, 0]),
    ],
)
def test_rules(rules, expected):
    found = constant_search([0.2, 0.4, 0.3, 0.1], Greedy(), Rules(start=0, end=0, **rules))
    assert outputs(found, 0) == [expected]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 4, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 9, 4]),
        ({"top_k": 2}, [0, 4, 3, 0]),
        ({"top_p": 0.75}, [0, 4, 3, 2]),
    ],
)
def test_samples_follow_their_distribution(settings, expected):
    found = constant_search(
        [0.1, 0.4, 0.3, 0.2], Sampling(**settings), RULES, 8000, 1, key=jax.random.key(0)
    )
    shares = np.bincount(found.tokens.ravel(), minlength=4) / 8000
    assert_allclose(shares, np.array(expected) / sum(expected), atol=0.02)
    assert (shares == 0).tolist() == [count == 0 for count in expected]


@pytest.mark.parametrize("k", [1, 8])
def test_the_cheap_top_k_finds_a_winner_in_any_place(k):
    x = np.float32(np.random.default_rng(0).uniform(size=(2100, 2100)) + np.eye(2100))
    np.testing.assert_array_equal(top_k(x, k)[0], jax.lax.top_k(x, k)[0])


@pytest.mark.parametrize("k", [1, 8])
def test_the_cheap_top_k_is_exact(k):
    x = np.float32(np.random.default_rng(0).normal(size=(3, 2, 5003)))
    x[0, 0, -5:] += 10
    x[1, 0, 4700:4705] += 10  # where the last two strips overlap
    jax.tree.map(np.testing.assert_array_equal, top_k(x, k), tuple(jax.lax.top_k(x, k)))


@pytest.mark.parametrize("size", [257, 512, 5003])
def test_the_cheap_logsumexp_counts_each_logit_once(size):
    x = np.float32(np.random.default_rng(0).normal(size=(3, size)))
    x[1], x[2] = x[1] + 500, -np.inf
    np.testing.assert_allclose(logsumexp(x), jax.nn.logsumexp(x, axis=-1), rtol=1e-6)


def test_a_narrow_beam_stops_long_before_its_limit_under_a_strong_length_penalty():
    def step(count, tokens):  # three tokens, and then the end is nearly sure
        logits = jnp.array([jnp.where(count[0, 0] < 3, -9.0, 4.0), 0.0, -0.1])
        return jnp.broadcast_to(logits, (1, 2, 3)), count + 1

    count, beam = jnp.zeros((1, 2)), Beam(2, alpha=1, offset=0)
    progress = begin(
        jnp.array([99]), jnp.zeros((1, 2), jnp.uint32), start=0, length=99, beams=2, outputs=1
    )
    further = jax.jit(lambda count, progress: one_token(step, count, progress, beam, RULES))
    while not progress.done:
        count, progress = further(count, progress)
    assert outputs(progress.found, 0) == [[1, 1, 1, END]]
    assert progress.step == 4
