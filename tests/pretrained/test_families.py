"""Every family, on tiny random models that Transformers saves."""

import json

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.pipelines.loading import load_init
from attn_jax.tasks.base import KINDS
from tests.helpers import generated, torch, transformers
from tests.pretrained.oracle import assert_same_logits, open_peer, peer_class, peer_outputs

TEXTS = [source for source, _ in generated("test", 4)]
CORPUS = [text for pair in generated("train", 100) for text in pair]
BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
T5 = {
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_decoder_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 1,
}
BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "max_position_embeddings": 128}
BART |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("attention_heads", 2), ("ffn_dim", 24))
}
MODERN = BERT | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 6}
MODERN |= {"cls_token_id": 0, "sep_token_id": 2}
SEVERAL = {"num_labels": 3, "problem_type": "multi_label_classification"}
CASES = {
    "bert-masked_lm": BERT,
    "bert-classification": BERT | {"num_labels": 3},
    "roberta-masked_lm": BERT | {"type_vocab_size": 1},
    "roberta-classification": BERT | {"type_vocab_size": 1},
    "distilbert-masked_lm": DISTILBERT,
    "distilbert-classification": DISTILBERT,
    "t5-translation": T5,
    "t5-translation-flan": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart-translation": BART,
    "marian-translation": BART
    | {"activation_function": "swish", "scale_embedding": True, "decoder_start_token_id": 1},
    "pegasus-translation": BART | {"decoder_start_token_id": 1},
}


def save_tokenizer(folder, family):
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "marian":
        pieces = {}
        for side, size in (("source", 70), ("target", 80)):
            with (folder / f"{side}.spm").open("wb") as file:
                sentencepiece.SentencePieceTrainer.train(
                    sentence_iterator=iter(CORPUS),
                    model_writer=file,
                    vocab_size=size,
                    minloglevel=2,
                )
            model = sentencepiece.SentencePieceProcessor(str(folder / f"{side}.spm"))
            pieces |= dict.fromkeys(model.id_to_piece(list(range(3, size))))
        (folder / "vocab.json").write_text(
            json.dumps({p: n for n, p in enumerate(["x1", *special[1:4], *pieces])})
        )
        tokenizer = transformers.MarianTokenizer(
            *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
        )
    else:
        built = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
        built.pre_tokenizer, built.decoder = (
            tokenizers.pre_tokenizers.Metaspace(),
            tokenizers.decoders.Metaspace(),
        )
        built.train_from_iterator(
            CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=150, special_tokens=special)
        )
        built.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
        if family == "xlm-roberta":  # which an export knows by its unigram vocabulary
            pieces = sorted(built.get_vocab(), key=built.token_to_id)
            built.model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 3)
        names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=built, pad_token="<pad>", mask_token="<mask>", model_input_names=names
        )
    tokenizer.save_pretrained(folder)
    return tokenizer


def saved(folder, case, **saving):
    family, kind, *variant = case.split("-")
    family = family.replace("_", "-")
    folder.mkdir(exist_ok=True)
    peer_class(kind)  # skips without Transformers, whose release of `tokenizers` is needed below
    tokenizer = save_tokenizer(folder, family)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    ids |= {"forced_eos_token_id": 2} if kind == "translation" and family != "t5" else {}
    model = peer_class(kind).from_config(
        transformers.AutoConfig.for_model(family, **EVERY[case], **ids)
    )
    if variant:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    torch.manual_seed(0)
    for name, tensor in model.requires_grad_(False).state_dict().items():
        if "embed_positions" not in name or family == "bart":
            tensor.normal_(float("norm.weight" in name.lower()), 0.3)
    model.save_pretrained(folder, **saving)
    return model.eval(), tokenizer


ENCODERS = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    "modernbert": MODERN | {"classifier_pooling": "mean"},
}
ENCODERS["mpnet"] = BERT
ENCODERS |= dict.fromkeys(("roberta", "xlm_roberta"), BERT | {"type_vocab_size": 1})
HEADS = {"masked_lm": {}, "classification": {}, "tagging": {"num_labels": 3}, "answering": {}}
HEADS |= {"regression": {"num_labels": 1}, "multi_label": SEVERAL}
EVERY = {f"{f}-{kind}": ENCODERS[f] | HEADS[kind] for f in ENCODERS for kind in HEADS} | CASES
NLI = {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}}
NLI["label2id"] = {name: number for number, name in NLI["id2label"].items()}
EVERY |= {
    "bart-classification": BART | NLI,
    "roberta-classification": CASES["roberta-classification"] | NLI,
}
# Each family and each head once. `--long` has every pair of them.
QUICK = {
    *CASES,
    "bert-answering",
    "distilbert-regression",
    "xlm_roberta-multi_label",
    "modernbert-tagging",
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.long] * (c not in QUICK)) for c in EVERY]
)
def test_import_and_export_match_transformers(tmp_path, case):
    peer, tokenizer = saved(tmp_path / "theirs", case)
    ours = aj.load(tmp_path / "theirs")
    assert_same_logits(ours, peer, tokenizer, TEXTS, 1e-4)
    if "translation" in case:
        assert ours.generate(TEXTS, max_length=9) == peer_outputs(
            peer, tokenizer, TEXTS, max_new_tokens=9
        )
    ours.save(tmp_path / "ours", format="huggingface")
    again, tokenizer = open_peer(tmp_path / "ours", ours.config.task.kind)
    assert type(again) is type(peer)
    assert ours.config.task.kind.removeprefix("decoder_") == case.split("-")[1]
    assert aj.load(tmp_path / "ours").config.task == ours.config.task
    assert_same_logits(ours, again, tokenizer, TEXTS, 1e-4)


def test_pairs_masks_and_embeddings_match_transformers(tmp_path):
    peer, tokenizer = saved(tmp_path / "a", "bert-classification", max_shard_size="8KB")
    ours, batch = aj.load(tmp_path / "a"), tokenizer(TEXTS[0], TEXTS[1], return_tensors="pt")
    assert_allclose(
        list(ours.classify([TEXTS[:2]])[0].probabilities.values()),
        peer(**batch).logits.softmax(-1)[0],
        atol=1e-5,
    )
    hidden = peer.bert(**tokenizer(TEXTS[0], return_tensors="pt")).last_hidden_state
    assert_allclose(ours.embed(TEXTS)[0], hidden[0].mean(0), atol=1e-4)
    peer.bert.save_pretrained(tmp_path / "bare"), tokenizer.save_pretrained(tmp_path / "bare")
    assert_allclose(aj.load(tmp_path / "bare").embed(TEXTS), ours.embed(TEXTS), atol=1e-6)


def test_generation_settings_are_followed_or_refused(tmp_path):
    peer, tokenizer = saved(tmp_path, "bart-translation")
    settings = {
        "forced_bos_token_id": 7,
        "min_length": 8,
        "max_length": 12,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[20]],
        "num_beams": 3,
    }
    peer.generation_config.update(**settings, early_stopping="never")
    peer.generation_config.save_pretrained(tmp_path)
    assert aj.load(tmp_path).generate(TEXTS) == peer_outputs(peer, tokenizer, TEXTS)
    peer.generation_config.update(repetition_penalty=1.3, num_beams=1, early_stopping=False)
    peer.generation_config.save_pretrained(tmp_path)
    assert aj.load(tmp_path).generate(TEXTS) == peer_outputs(peer, tokenizer, TEXTS)
    peer.generation_config.update(encoder_repetition_penalty=1.3)
    peer.generation_config.save_pretrained(tmp_path)
    with pytest.raises(aj.UserError, match=r"encoder_repetition_penalty=1\.3"):
        (ours := aj.load(tmp_path)).generate(TEXTS)
    ours.save(tmp_path / "again", format="huggingface")
    assert (
        transformers.GenerationConfig.from_pretrained(tmp_path / "again").encoder_repetition_penalty
        == 1.3
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_sample": True}, (1.0, 50, None)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 0}, (0.6, None, 0.9)),
        ({"temperature": 0.6}, (None, None, None)),
    ],
)
def test_sampling_and_several_end_tokens_are_imported_and_exported(tmp_path, settings, expected):
    saved(tmp_path / "theirs", "bart-translation")
    content = json.dumps(settings | {"eos_token_id": [2, 7]})
    (tmp_path / "theirs" / "generation_config.json").write_text(content)
    aj.load(tmp_path / "theirs").save(tmp_path / "ours")
    aj.load(tmp_path / "ours").save(tmp_path / "again", format="huggingface")
    for folder in ("theirs", "ours", "again"):
        decode = aj.load(tmp_path / folder).config.decode
        assert (decode.temperature, decode.top_k, decode.top_p) == expected
        assert decode.end_tokens == (2, 7)
    theirs = transformers.GenerationConfig.from_pretrained(tmp_path / "again")
    assert (theirs.temperature, theirs.top_k or None, theirs.top_p) == expected
    assert (bool(theirs.do_sample), theirs.eos_token_id) == ("do_sample" in settings, [2, 7])


def test_an_answering_head_on_bart_is_refused_by_name_but_can_start_a_run(tmp_path):
    peer, _ = saved(tmp_path, "bart-translation")
    (classifier := transformers.BartForQuestionAnswering(peer.config)).save_pretrained(tmp_path)
    with pytest.raises(aj.UserError, match=r"BartForQuestionAnswering, is not one.*init="):
        aj.load(tmp_path)
    table = load_init(tmp_path).model.embedding.table[...]
    assert np.array_equal(table, classifier.model.shared.weight.detach())


@pytest.mark.parametrize("head", ["MultipleChoice", "NextSentencePrediction", "ItsOwn"])
def test_a_head_that_we_do_not_know_is_named_with_what_is_left(tmp_path, head):
    saved(tmp_path, "bert-regression")
    expected, config = (
        aj.load(tmp_path).embed(TEXTS),
        json.loads((tmp_path / "config.json").read_text()),
    )
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"architectures": [f"BertFor{head}"]})
    )
    layer = {"MultipleChoice": "classifier", "NextSentencePrediction": "cls.seq_relationship"}.get(
        head, "crf"
    )
    tensors = safetensors.numpy.load_file(path := tmp_path / "model.safetensors")
    safetensors.numpy.save_file(
        {k.replace("classifier", layer): v for k, v in tensors.items()}, path
    )
    with pytest.warns(UserWarning, match=f"BertFor{head}, is not one that we run.*can still embed"):
        model = aj.load(tmp_path)
    assert_allclose(model.embed(TEXTS), expected, atol=1e-6)
    with pytest.raises(aj.UserError, match=r"cannot predict.*It can embed"):
        model.predict(TEXTS)


def test_a_users_task_for_a_head_comes_before_ours(tmp_path, monkeypatch):
    class Own(KINDS["tagging"]):
        huggingface_heads = KINDS["tagging"].huggingface_heads

    monkeypatch.setitem(KINDS, "own", Own)
    saved(tmp_path, "bert-tagging")
    assert aj.load(tmp_path).config.task.kind == "own"


def test_a_name_tells_of_no_answer_and_says_so(tmp_path, capsys):
    saved(tmp_path / "bert-squad2", "bert-answering")
    assert aj.load(tmp_path / "bert-squad2").config.task.no_answer
    assert "By its name" in capsys.readouterr().err
    assert (
        aj.load((tmp_path / "bert-squad2").rename(tmp_path / "bert-squad")).config.task.no_answer
        is None
    )


@pytest.mark.long
def test_modernbert_hands_its_hidden_layer_to_a_new_head(tmp_path):
    saved(tmp_path / "theirs", "modernbert-masked_lm")
    keys = (
        f"init={tmp_path / 'theirs'}",
        "train.steps=1",
        "train.freeze=heads.*.pooler",
        "data.row_length=32",
    )
    rows = {"train": [(text, n % 2) for n, text in enumerate(TEXTS * 3)]}
    ours = aj.load(aj.train(aj.load_config("fine-tune", *keys), tmp_path / "run", data=rows))
    before = aj.load(tmp_path / "theirs").model.heads["masked_lm"].transform.kernel[...]
    assert np.array_equal(ours.model.heads["classification"].pooler.kernel[...], before)
    ours.save(tmp_path / "ours", format="huggingface")
    assert_same_logits(ours, *open_peer(tmp_path / "ours", "classification"), TEXTS)


def test_what_does_not_add_up_is_refused(tmp_path):
    saved(tmp_path, "bert-masked_lm")
    path, name = tmp_path / "model.safetensors", "bert.encoder.layer.1.output.dense.bias"
    tensors = safetensors.numpy.load_file(path)
    broken = {
        f"missing: {name}": {key: tensor for key, tensor in tensors.items() if key != name},
        "left over: adapter": tensors | {"adapter": np.zeros(1)},
        "has shape": tensors | {name: np.zeros(3)},
    }
    for message, content in broken.items():
        safetensors.numpy.save_file(content, path)
        with pytest.raises(aj.UserError, match=message):
            aj.load(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(aj.UserError, match="pickle"):
        aj.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere"}}')
    with pytest.raises(aj.UserError, match="not a file in its folder"):
        aj.load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(aj.UserError, match=r"mamba, is unknown.*bart, bert, distilbert, gpt2"):
        aj.load(tmp_path)


@pytest.mark.parametrize("case", ["t5-translation-flan", "marian-translation", "roberta-masked_lm"])
@pytest.mark.long
def test_an_imported_model_starts_a_run(tmp_path, case, corpus):
    saved(tmp_path / "theirs", case)
    kind, short = (
        case.split("-")[1],
        ("train.steps=2", "train.validate_every=0", "train.batch_tokens=128", "data.test=none"),
    )
    config = aj.load_config(
        "demo", f"init={tmp_path / 'theirs'}", f"task.kind={kind}", f"data.path={corpus}", *short
    )
    ours = aj.load(aj.train(config, tmp_path / "run"))
    ours.save(tmp_path / "ours", format="huggingface")
    assert_same_logits(ours, *open_peer(tmp_path / "ours", kind), TEXTS)
