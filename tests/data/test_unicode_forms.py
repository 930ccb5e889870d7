import unicodedata

import pytest

import attn_jax as aj
from attn_jax.data import train_tokenizer, unicode_forms
from tests.helpers import generated, tiny, write_corpus, write_lines

pytestmark = pytest.mark.filterwarnings("error:.*count as other words")

TEXTS = [f"Die {n} Bären hören schöne Töne" for n in range(20)]


def decomposed(texts):
    return [unicodedata.normalize("NFD", text) for text in texts]


def unbreakable(texts):
    return [text.replace(" ", "\xa0") for text in texts]


def hyphenated(texts):
    return [text.replace("ren", "\xadren") for text in texts]


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (list, decomposed, 'decomposed accents.*normalize."NFC"'),
        (decomposed, list, 'composed accents.*normalize."NFD"'),
        (list, unbreakable, "no-break.*plain spaces"),
        (list, hyphenated, "soft hyphens"),
    ],
)
def test_a_form_that_the_vocabulary_lacks_is_warned_of_once(trained, given, message):
    tokenizer, texts = train_tokenizer(trained(TEXTS), 340), ["Plain.", *given(TEXTS[:2])]
    with pytest.warns(UserWarning, match=f"2 of 3 line.*{message}") as caught:
        unicode_forms.check_inputs(tokenizer, texts)
    assert len(caught) == 1
    unicode_forms.check_inputs(tokenizer, texts)
    unicode_forms.check_inputs(tokenizer, given(TEXTS), first_line=4)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
@pytest.mark.parametrize("form", [list, decomposed, unbreakable, hyphenated])
def test_a_form_that_the_vocabulary_has_is_not(form, kind):
    texts = form(TEXTS)
    pairs = list(zip(texts, texts, strict=True))
    unicode_forms.check_pairs(train_tokenizer(texts, 340, kind=kind), pairs, outputs=texts)


def test_a_token_that_training_hardly_saw_is_not_enough():
    texts = [source for source, _ in generated("train", 300)]
    tokenizer = train_tokenizer([*texts, *["10\xa0km"] * 5], 450)
    assert "\xa0" in tokenizer.pieces(range(tokenizer.size))
    with pytest.warns(UserWarning, match="no-break"):
        unicode_forms.check_inputs(tokenizer, [text.replace(" ", "\xa0", 1) for text in texts])
    texts = [text.replace(" ", "\xa0", 1) for text in texts]
    unicode_forms.check_inputs(train_tokenizer(texts, 700), texts)


def test_accents_that_the_vocabulary_lacks_in_any_form_are_not():
    unicode_forms.check_inputs(train_tokenizer(["a resume, a cafe"] * 9, 300), ["a résumé, a café"])


def test_references_are_compared_with_the_translations():
    tokenizer = train_tokenizer(TEXTS + decomposed(TEXTS), 380)
    pairs = [("Bears.", text) for text in decomposed(TEXTS)]
    with pytest.warns(UserWarning, match="20 of 20 .* references .* the translations lack"):
        unicode_forms.check_pairs(tokenizer, pairs, outputs=TEXTS)


def test_translate_and_evaluate_warn_once(tiny_run, tmp_path):
    sources, references = zip(*generated("val", 11), strict=True)
    accented = sum(map(str.__ne__, references, decomposed(references)))
    source = write_lines(tmp_path / "a.en", unbreakable(sources))
    reference = write_lines(tmp_path / "a.de", decomposed(references))
    model, options = aj.load(tiny_run), {"beam": 1, "max_length": 2}
    with pytest.warns(UserWarning, match="no-break"):
        model.translate(unbreakable(sources[:1]), **options)
    with pytest.warns(UserWarning, match="count as other words") as caught:
        model.evaluate(*map(aj.data.read_lines, (source, reference)), **options)
    first, second = (str(warning.message) for warning in caught)
    assert first.startswith("11 of 11 line(s) of the input have no-break")
    assert second.startswith(f"{accented} of 11 line(s) of the references have decomposed")


def test_a_run_warns_of_its_validation_file_once(tmp_path):
    data = write_corpus(tmp_path / "data", val=3)
    write_lines(data / "val.en", unbreakable(source for source, _ in generated("val", 3)))
    keys = ("train.steps=2", "train.validate_every=1", "decode.max_length=2")
    with pytest.warns(UserWarning, match=r"3 of 3 .*val\.en have no-break") as caught:
        aj.train(tiny(f"data.path={data}", *keys), tmp_path / "run")
    assert sum("no-break" in str(warning.message) for warning in caught) == 1
