import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.decoding import Beam, Rules, search
from attn_jax.models import Tokens
from attn_jax.models.ensemble import Ensemble
from tests.helpers import generated, small_model

SOURCES = [source for source, _ in generated("test", 12)]


def test_the_search_finds_what_is_likeliest_under_the_mean_of_unlike_models():
    members = [small_model(vocab_size=4), small_model(vocab_size=4, d_model=8, decoder_layers=1)]
    ensemble, source = Ensemble(members), Tokens.padded([[1, 2, 3]])

    @jax.jit
    def best(ensemble):
        cache = ensemble.start_from(ensemble.encode(source), source.segments != 0, 3, beams=27)
        return search(
            ensemble.step, cache, Beam(27, alpha=0), Rules(start=0, end=3, min_length=3), length=3
        )

    outputs = np.array(list(itertools.product(range(3), repeat=3)))
    inputs = (
        Tokens.padded([[1, 2, 3]] * 27),
        Tokens.padded(np.pad(outputs[:, :2], [(0, 0), (1, 0)])),
    )
    mean = np.mean([jax.nn.softmax(jax.jit(lambda m: m(*inputs))(m)) for m in members], axis=0)
    scores = np.log(np.take_along_axis(mean, outputs[..., None], -1)).sum(axis=(1, 2))
    found = best(ensemble)
    assert found.tokens[0, 0].tolist() == outputs[scores.argmax()].tolist()
    assert_allclose(found.scores[0, 0], scores.max(), rtol=1e-5)


@pytest.mark.long
def test_an_ensemble_of_runs(translator, trained_run, tiny_run, command):
    out, _ = command(
        "translate", trained_run, "--beam", 1, trained_run, stdin="\n".join(SOURCES).encode()
    )
    assert out.splitlines() == translator.translate(SOURCES, beam=1)

    both = aj.load([trained_run, tiny_run])
    strong, weak, mixed = (
        m.score(SOURCES[:1], [""])[0] for m in (translator, aj.load(tiny_run), both)
    )
    assert mixed == pytest.approx(np.logaddexp(strong, weak) - np.log(2), abs=1e-4)
    with pytest.raises(aj.UserError, match="An ensemble cannot be looked into"):
        both.attention("A dog.")


def test_another_vocabulary_is_refused(trained_run, multi_task_run):
    with pytest.raises(aj.UserError, match=r"another vocabulary.*tokenizer\.path"):
        aj.load([trained_run, multi_task_run])
