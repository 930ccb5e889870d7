import functools

import numpy as np
import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

import attn_jax as aj
from attn_jax.data import load_tokenizer, train_tokenizer
from attn_jax.data.vectors import with_vectors
from tests.helpers import generated, write_lines

TEXTS = [text for pair in generated("train", 25) for text in pair]
TRICKY = ["▁", " ", "</s>", "<unk>", "<mask>", "<0x41>", "the", "\t", "\u00a0", "ﬁ"]


@functools.cache
def trained(kind):
    return train_tokenizer(TEXTS, 8000, kind=kind)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word", "char"])
@given(text=st.lists(st.text(st.characters(codec="utf-8")) | st.sampled_from(TRICKY)).map("".join))
@example(text="你好，世界！ 🙂")
def test_every_text_survives_and_none_becomes_a_special_token(kind, text):
    tokenizer = trained(kind)
    (ids,) = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert tokenizer.special.isdisjoint(ids)


def test_little_text_gives_a_smaller_vocabulary_and_a_notice(capsys):
    assert train_tokenizer(TEXTS, 8000).size < 8000
    assert "not 8,000" in capsys.readouterr().err


def test_too_small_a_size_is_explained():
    with pytest.raises(aj.UserError, match=r"tokenizer\.size=262"):
        train_tokenizer(TEXTS, 262)


def test_a_users_own_model_is_used_as_it_is(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=tmp_path / "own", vocab_size=90, minloglevel=2
    )
    tokenizer, theirs = (
        load_tokenizer(tmp_path / "own.model"),
        sentencepiece.SentencePieceProcessor(str(tmp_path / "own.model")),
    )
    assert tokenizer.encode(TEXTS) == theirs.encode(TEXTS)
    assert tokenizer.end == theirs.eos_id()
    with pytest.raises(aj.UserError, match=r"own\.vocab is damaged, or neither"):
        load_tokenizer(tmp_path / "own.vocab")


@pytest.mark.parametrize("header", [[], ["3 2"]], ids=["GloVe", "word2vec"])
def test_word_vectors_go_to_their_rows(tmp_path, header):
    tokenizer, table = trained("word"), np.zeros((trained("word").size, 2))
    path = write_lines(tmp_path / "v.txt", [*header, "the 1 2", "zebra 5 6", "Der 3 4 "])
    filled = with_vectors(table, path, tokenizer, encoding=None)
    assert filled[tokenizer.encode(["the The Der"])[0]].tolist() == [[1, 2], [1, 2], [3, 4]]
    assert filled.any(axis=1).sum() == 3
    with pytest.raises(aj.UserError, match=r"line \d, has 2 .* model.d_model is 3"):
        with_vectors(np.zeros((len(table), 3)), path, tokenizer, encoding=None)
