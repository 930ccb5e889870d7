import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.data.examples.glossary import Glossary, read_glossary
from attn_jax.decoding import Rules
from attn_jax.decoding.constrained import Constrained
from attn_jax.decoding.loop import one_token
from attn_jax.decoding.progress import begin
from tests.helpers import generated, write_lines

SOURCES = [source for source, _ in generated("test", 12)]
END, JOINING, LIMIT = 0, 3, 6


def holds(output, term):
    """As a whole word, where it first occurs."""
    ends = [n + len(term) for n in range(len(output)) if output[n : n + len(term)] == term]
    return bool(ends) and output[ends[0] : ends[0] + 1] != (JOINING,)


@jax.jit(static_argnums=(0, 3))
def constrained(width, follows, terms, afterthought=0.0):
    rows = len(terms)
    progress = begin(
        jnp.full(rows, LIMIT),
        jnp.zeros((rows, 2), jnp.uint32),
        start=1,
        length=LIMIT,
        beams=width,
        outputs=1,
        terms=terms,
    )
    beam = Constrained(width, alpha=0.0, joining=(JOINING,), afterthought=afterthought)

    def further(_, progress):
        return one_token(
            lambda _, ids: (follows[ids], ()), (), progress, beam, Rules(start=1, end=END)
        )[1]

    return jax.lax.fori_loop(0, LIMIT, further, progress).found


@pytest.mark.parametrize("width", [2, 200])
def test_terms_are_written_whenever_they_fit_and_a_wide_beam_finds_the_best_way(width):
    rng = np.random.default_rng(0)
    follows = np.log(rng.dirichlet(np.ones(4), 4)).astype(np.float32)
    cases = [[(2,)], [(1, 1, 2)], [(1, 2), (2, 2)], [(2,), (2, 3)], [(1, 3, 3), (2, 3, 3)]]
    cases.append([(1, 3, 3), (2, 3, 3), (2, 2)])  # too many for the limit
    terms = np.full((len(cases), 3, 3), -1, np.int32)
    for row, own in enumerate(cases):
        for number, term in enumerate(own):
            terms[row, number, : len(term)] = term
    found = jax.device_get(constrained(width, follows, terms))
    outputs = [
        (*body, END)[:LIMIT]
        for n in range(LIMIT + 1)
        for body in itertools.product((1, 2, 3), repeat=n)
    ]
    for row, own in enumerate(cases[:-1]):
        assert all(
            holds(tuple(found.tokens[row, 0, : found.lengths[row, 0]]), term) for term in own
        )
        valid = (output for output in outputs if all(holds(output, term) for term in own))
        best = max(follows[(1, *output[:-1]), output].sum() for output in valid)
        assert found.scores[row, 0] == pytest.approx(best, abs=1e-5) or width == 2
    assert found.scores[-1, 0] == -np.inf


def test_a_term_is_not_tacked_on_where_the_sentence_would_have_ended():
    # After the start, 1, comes 3 and then the end. The term, 2, is a little likelier late than early.
    follows = np.log(
        [[0.25] * 4, [1e-6, 1e-6, 0.01, 0.99], [0.6, 1e-6, 1e-6, 0.4], [0.97, 1e-6, 0.03, 1e-6]]
    )
    for afterthought, expected in (0.0, [3, 2, END]), (30.0, [2, END]):
        found = constrained(2, np.float32(follows), np.int32([[[2]]]), afterthought)
        assert found.tokens[0, 0, : found.lengths[0, 0]].tolist() == expected


def test_each_term_that_applies_is_a_word_of_the_output_and_other_lines_are_unchanged(translator):
    word = SOURCES[0].split()[1]
    glossary = {word: "Vierbeiner", " ".join(SOURCES[1].split()[:3]): "großes Tier"}
    plain, bound = translator.translate(SOURCES), translator.translate(SOURCES, glossary=glossary)
    kinds = set()
    for source, before, after in zip(SOURCES, plain, bound, strict=True):
        terms = Glossary(glossary).applying(source)
        assert all(re.search(rf"\b{term}\b", after) for term in terms)
        assert terms or after == before
        kinds.update(terms or [None])
    assert kinds == {"Vierbeiner", "großes Tier", None}


@pytest.mark.long
def test_room_is_made_for_a_term(translator):
    glossary = {"dog": "Donaudampfschifffahrt"}
    found = translator.translate(["", "A dog."], glossary=glossary, max_length=3, beam=1)
    assert "Donaudampfschifffahrt" in found[1]
    many = {f"w{n}": f"W{n}" for n in range(33)}
    with pytest.raises(aj.UserError, match="Text 2 has 33 of the glossary's terms"):
        translator.translate(["", " ".join(many)], glossary=many)
    with pytest.raises(aj.UserError, match="cannot go with sampling"):
        translator.translate(["A dog."], glossary=glossary, top_k=3)


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("Dog, DOG and dog's", ["Hund"]),
        ("dogs, underdog, us", []),
        ("a hot  dog in the US", ["Hotdog", "USA"]),
        ("C++ or C", ["Cpp"]),
        ("我的狗很大", ["chien"]),
        ("cafe\u0301", ["Café"]),
    ],
)
def test_a_term_applies_as_a_whole_word(text, terms):
    entries = {
        "dog": "Hund",
        "hot dog": "Hotdog",
        "US": "USA",
        "C++": "Cpp",
        "狗": "chien",
        "café": "Café",
    }
    assert Glossary(entries).applying(text) == terms


@pytest.mark.parametrize(
    "lines",
    [
        ["source\tQuelle", "hot dog\tHotdog"],
        ["Our terms", "", "Term;Translation", "source;Quelle", "hot dog ; Hotdog", "source;Quelle"],
        ["Deutsch,English", "Quelle,source", "Hotdog,hot dog"],
        ["note,TARGET,Source", "x,Quelle,source", ",Hotdog,hot dog"],
    ],
)
def test_a_glossary_as_people_save_it(tmp_path, lines):
    path = write_lines(tmp_path / "terms.csv", lines)
    assert read_glossary(path, "en", "de") == {"source": "Quelle", "hot dog": "Hotdog"}


def test_the_command_names_a_bad_line(command, trained_run, tmp_path):
    for last, fault in (
        ("dog\tKöter", "line 3, gives dog as Köter"),
        ("ox\t", "line 3"),
    ):
        path = write_lines(tmp_path / "terms.tsv", ["dog\tHund", "cat\tKatze", last])
        assert fault in command("translate", trained_run, "--glossary", path, status=2)[1]
    write_lines(path, ["dog\tVierbeiner"])
    assert "Vierbeiner" in command("translate", trained_run, "--glossary", path, stdin=b"A dog.")[0]


@pytest.mark.parametrize(
    ("term", "text"), [("パン", "ﾊﾟﾝを"), ("ガス", "カ\u3099スを"), ("น้ำ", "ดื่มน้ำเย็น")]
)
def test_a_term_applies_however_its_accents_are_spelled(term, text):
    assert Glossary({term: "found"}).applying(text) == ["found"]
