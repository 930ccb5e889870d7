import functools
import json

import numpy as np
import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

import attn_jax as aj
from attn_jax.data.tokenizers import Frame, load_tokenizer, train_tokenizer
from attn_jax.data.tokenizers.vectors import with_vectors
from attn_jax.pretrained import tokenizer_json
from tests.helpers import generated, transformers, write_lines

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


def as_json(folder, **settings):
    """One of our vocabularies with bytes, in Transformers' files. `</s>` is spelled `<eos>` there."""
    ours = train_tokenizer(TEXTS, 400, markers=["<sep>"])
    built = tokenizer_json.sentence_piece(ours, Frame((ours.start,), (), ()))
    built["post_processor"]["pair"] = [{"Sequence": {"id": n, "type_id": 0}} for n in "AB"]
    write_lines(folder / "tokenizer.json", [json.dumps(built).replace("</s>", "<eos>")])
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ours, load_tokenizer(folder)


def test_the_end_token_of_the_settings_and_a_template_for_one_text_alone(tmp_path):
    with pytest.raises(aj.UserError, match=r"no end token\. Name one as eos_token"):
        as_json(tmp_path)
    ours, theirs = as_json(tmp_path, eos_token={"content": "<eos>"}, name_or_path="/home/me")
    assert (theirs.end, theirs.before_prompt) == (ours.end, (ours.start,))
    assert b"/home" not in b"".join(theirs.files.values())


def test_a_stored_run_keeps_the_frame_and_the_digest_that_it_began_with(tmp_path):
    as_json(tmp_path, eos_token="<eos>")
    content = (tmp_path / "tokenizer.json").read_text().replace("<eos>", "</s>")
    stored = write_lines(tmp_path / "run" / "tokenizer" / "tokenizer.json", [content])
    tokenizer = load_tokenizer(tmp_path / "run")
    assert (tokenizer.before_prompt, tokenizer.files) == ((), {stored.name: stored.read_bytes()})


def test_an_output_that_ends_inside_a_character_loses_only_that(tmp_path):
    for tokenizer in as_json(tmp_path, eos_token="<eos>"):
        assert tokenizer.decode(tokenizer.encode(["a 你好世"])[0][:-1]) == "a 你好\ufffd"


def test_special_tokens_are_kept_as_transformers_decodes_them(tmp_path):
    ours, theirs = as_json(tmp_path, eos_token="<eos>")
    ids = [*ours.encode(["two\n"])[0], ours.ids["<sep>"], ours.ids["<0x33>"]]
    assert ours.decode_special(ids) == theirs.decode_special(ids) == "two\n<sep>3"
    assert (
        transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).decode(ids) == "two\n<sep>3"
    )


def test_only_the_separator_is_read_as_a_special_token(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cats", "purr", "[", "]", "cls", "[MASK]"]
    path = write_lines(tmp_path / "a.json", [json.dumps(tokenizer_json.word_piece(words))])
    found = load_tokenizer(path).encode_separated(["Cats[SEP]purr [CLS]", "", "[SEP]"])
    assert found == [[4, 3, 5, 6, 8, 7], [], [3]]
    assert load_tokenizer(path).encode_masked("Cats [SEP] [MASK] purr") == [4, 3, 9, 5]


@pytest.mark.parametrize("header", [[], ["3 2"]], ids=["GloVe", "word2vec"])
def test_word_vectors_go_to_their_rows(tmp_path, header):
    tokenizer, table = trained("word"), np.zeros((trained("word").size, 2))
    path = write_lines(tmp_path / "v.txt", [*header, "the 1 2", "zebra 5 6", "Der 3 4 "])
    filled = with_vectors(table, path, tokenizer, encoding=None)
    assert filled[tokenizer.encode(["the The Der"])[0]].tolist() == [[1, 2], [1, 2], [3, 4]]
    assert filled.any(axis=1).sum() == 3
    with pytest.raises(aj.UserError, match=r"line \d, has 2 .* model.d_model is 3"):
        with_vectors(np.zeros((len(table), 3)), path, tokenizer, encoding=None)
