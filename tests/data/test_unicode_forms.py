import unicodedata

import pytest

from attn_jax.data.tokenizers import train_tokenizer
from attn_jax.data.tokenizers.unicode_forms import as_known
from tests.helpers import generated

TEXTS = [f"Die {n} Bären hören schöne Töne" for n in range(20)]


def decomposed(texts):
    return [unicodedata.normalize("NFD", text) for text in texts]


def unbreakable(texts):
    return [text.replace(" ", "\xa0") for text in texts]


def hyphenated(texts):
    return [text.replace("ren", "\xadren") for text in texts]


@pytest.mark.parametrize(
    ("trained", "given"),
    [(list, decomposed), (decomposed, list), (list, unbreakable), (list, hyphenated)],
)
def test_a_form_that_the_vocabulary_lacks_becomes_the_one_that_it_has(trained, given):
    tokenizer = train_tokenizer(trained(TEXTS), 340)
    assert as_known(tokenizer, ["Plain.", *given(TEXTS)]) == ["Plain.", *trained(TEXTS)]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
@pytest.mark.parametrize("form", [list, decomposed, unbreakable, hyphenated])
def test_a_form_that_the_vocabulary_has_stays(form, kind):
    texts = form(TEXTS)
    assert as_known(train_tokenizer(texts, 340, kind=kind), texts) == texts


def test_a_token_that_training_hardly_saw_is_not_enough():
    texts = [source for source, _ in generated("train", 300)]
    odd = [text.replace(" ", "\xa0", 1) for text in texts]
    tokenizer = train_tokenizer([*texts, *["10\xa0km"] * 5], 450)
    assert "\xa0" in tokenizer.pieces(range(tokenizer.size))
    assert tokenizer.encode(as_known(tokenizer, odd)) == tokenizer.encode(texts)
    assert as_known(train_tokenizer(odd, 700), odd, target=True) == odd


def test_accents_that_the_vocabulary_lacks_in_any_form_stay():
    tokenizer = train_tokenizer(["a resume, a cafe"] * 9, 300)
    assert as_known(tokenizer, ["a résumé, a café"]) == ["a résumé, a café"]


def test_a_model_gives_the_same_for_any_form(translator):
    sources, references = zip(*generated("test", 12), strict=True)
    assert decomposed(references) != list(references)
    odd = translator.evaluate(unbreakable(sources), decomposed(references), beam=1)
    assert odd == translator.evaluate(sources, references, beam=1)
