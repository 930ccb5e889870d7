"""Causal and multilingual families, and adapters, on tiny random models against Transformers and PEFT."""

import io
import json

import jax
import numpy as np
import pytest
import sentencepiece
import tokenizers
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.data.examples.directions import tags_for
from attn_jax.models import Tokens
from attn_jax.pretrained.families import FAMILIES
from attn_jax.pretrained.settings import read_model_config
from tests.helpers import _Oracle, generated, torch, transformers, write_lines
from tests.pretrained.oracle import assert_same_logits, open_peer, peer_class
from tests.pretrained.test_families import BART, CORPUS, T5, TEXTS, saved

peft = _Oracle("peft")
long = pytest.mark.long
PROMPTS = [TEXTS[0], "The", " ".join(TEXTS[1:3]), "A dog"]
CAUSAL = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128},
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 6,
        "rope_theta": 50.0,
    },
}
SHORT = ("train.steps=3", "train.validate_every=0", "train.batch_tokens=128", "data.row_length=64")
SHORT += ("optimizer.learning_rate=0.03", "optimizer.warmup_steps=1")


def save_model(folder, family, kind, tokenizer, **settings):
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": len(tokenizer)} | settings)
    model = peer_class(kind).from_config(config).requires_grad_(False)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(float("norm.weight" in name or (".ln_" in name and "weight" in name)), 0.3)
    if family == "m2m_100":  # or it would write nothing but a language's tag
        model.model.shared.weight[90:] *= 0.3
        model.generation_config.no_repeat_ngram_size = 1
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def trained_bpe(special, **steps):
    built = tokenizers.Tokenizer(tokenizers.models.BPE())
    built.pre_tokenizer, built.decoder = steps["splitting"], steps["joining"]
    built.train_from_iterator(
        CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=150, special_tokens=special)
    )
    return built


def saved_causal(folder, family):
    peer_class("causal_lm")
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = ["<|endoftext|>"] if family == "gpt2" else ["</s>", "<s>"]
    built = trained_bpe(special, splitting=as_bytes, joining=tokenizers.decoders.ByteLevel())
    if family == "llama":
        built.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", "<s> $A <s> $B", [("<s>", 1)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=built, pad_token=special[0])
    return save_model(
        folder, family, "causal_lm", tokenizer, **CAUSAL[family], eos_token_id=0, bos_token_id=0
    )


def peer_continuation(peer, tokenizer, prompt, **options):
    ids = peer.generate(**tokenizer(prompt, return_tensors="pt"), **options)[0]
    before, whole = (
        tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for part in (tokenizer(prompt)["input_ids"], ids)
    )
    return whole.removeprefix(before)


def assert_same_causal(ours, peer, tokenizer, prompts=PROMPTS, atol=1e-4, length=12):
    """Logits, greedy text from one batch against each prompt alone, and scores."""
    batch = tokenizer(prompts, padding=True, padding_side="right", return_tensors="pt")
    valid, expected = batch["attention_mask"].numpy() == 1, peer(**batch).logits.numpy()
    found = ours.predictor.call(
        type(ours.model).__call__, Tokens.padded(batch["input_ids"].numpy(), valid)
    )
    assert_allclose(found[valid], expected[valid], rtol=0, atol=atol)
    alone = [
        peer_continuation(peer, tokenizer, p, max_new_tokens=length, do_sample=False)
        for p in prompts
    ]
    assert ours.generate(prompts, max_length=length) == alone
    head, space, tail = prompts[0].partition(" ")
    ids, given = batch["input_ids"][0][valid[0]], len(tokenizer(head)["input_ids"])
    log_probs = torch.tensor(expected[0]).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert ours.score(head, space + tail) == pytest.approx(
        [float(log_probs[given - 1 :].sum())], abs=10 * atol
    )
    return float(abs(found - expected)[valid].max())


@pytest.mark.parametrize("family", CAUSAL)
def test_a_causal_model_imports_and_exports(tmp_path, family):
    peer, tokenizer = saved_causal(tmp_path / "theirs", family)
    assert_same_causal(ours := aj.load(tmp_path / "theirs"), peer, tokenizer)
    ours.save(tmp_path / "ours", format="huggingface")
    again = open_peer(tmp_path / "ours", "causal_lm")
    assert type(again[0]) is type(peer)
    assert_same_causal(ours, *again)


TRAINED = {"original_max_position_embeddings": 32}
SCALED = {
    "qwen2": ("qwen2", {}),
    "qwen3-yarn": ("qwen3", {"rope_type": "yarn", "factor": 4.0, **TRAINED}),
    "llama-3.1": (
        "llama",
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | TRAINED,
    ),
    "llama-linear": ("llama", {"rope_type": "linear", "factor": 2.0}),
    "qwen2-own-yarn": (
        "qwen2",
        {"rope_type": "yarn", "factor": 2.0, "beta_fast": 3.0, "attention_factor": 1.3, **TRAINED},
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[long] * (n != "qwen3-yarn")) for n in SCALED]
)
def test_qwen_and_scaled_positions_import_and_export(tmp_path, name):
    family, scaling = SCALED[name]
    _, tokenizer = saved_causal(tmp_path / "theirs", "llama")
    sizes = {key: value for key, value in CAUSAL["llama"].items() if key != "rope_theta"}
    rotary = {"rope_type": "default", "rope_theta": 50.0} | scaling
    sizes |= {"head_dim": 16, "rope_parameters": rotary, "max_position_embeddings": 128}
    peer, _ = save_model(
        tmp_path / "theirs", family, "causal_lm", tokenizer, **sizes, eos_token_id=0, bos_token_id=0
    )
    ours, ids = aj.load(tmp_path / "theirs"), np.random.default_rng(0).integers(2, 100, (1, 300))
    expected = peer(torch.tensor(ids)).logits
    found = ours.predictor.call(type(ours.model).__call__, Tokens.padded(ids))
    print(f"largest difference {abs(found - expected.numpy()).max():.1e}")
    assert_allclose(found, expected, rtol=0, atol=5e-4)
    assert_same_causal(ours, peer, tokenizer, atol=5e-4)

    ours.save(tmp_path / "ours", format="huggingface")
    again, _ = open_peer(tmp_path / "ours", "causal_lm")
    assert type(again) is type(peer)
    assert torch.equal(again(torch.tensor(ids)).logits, expected)
    assert aj.load(tmp_path / "ours").config.model == ours.config.model


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2, "truncate": False}},
        {"partial_rotary_factor": 0.5},
        {"use_sliding_window": True, "max_window_layers": 1},
    ],
)
def test_positions_and_windows_that_we_cannot_follow_are_refused(keys):
    config = CAUSAL["llama"] | {"vocab_size": 9, "max_position_embeddings": 64} | keys
    with pytest.raises(aj.UserError, match="supported"):
        read_model_config(FAMILIES["qwen2"], config)


def assert_same_tokenizer_settings(theirs, ours):
    before, after = map(transformers.AutoTokenizer.from_pretrained, (theirs, ours))
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()
    assert set(before.all_special_tokens) <= set(after.all_special_tokens)
    chat = [{"role": "user", "content": "A dog"}]
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)


def test_a_chat_template_and_special_tokens_outlive_a_run_and_our_own_export(tmp_path):
    _, tokenizer = saved_causal(tmp_path / "theirs", "llama")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}"
    )
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token = "<s>", "</s>", "<s>"
    tokenizer.save_pretrained(tmp_path / "theirs")
    config = aj.load_config(
        "fine-tune", *SHORT, f"init={tmp_path / 'theirs'}", "task.kind=causal_lm"
    )
    aj.load(aj.train(config, tmp_path / "run", data={"train": CORPUS})).save(tmp_path / "ours")
    aj.load(tmp_path / "ours").save(tmp_path / "again", format="huggingface")
    assert_same_tokenizer_settings(tmp_path / "theirs", tmp_path / "again")


@long
def test_beams_perplexity_and_limits_of_a_causal_model(tmp_path):
    peer, tokenizer = saved_causal(tmp_path, "gpt2")
    ours, beams = (
        aj.load(tmp_path),
        {"num_beams": 3, "max_new_tokens": 6, "early_stopping": "never"},
    )
    assert ours.generate(PROMPTS, beam=3, max_length=6) == [
        peer_continuation(peer, tokenizer, p, **beams) for p in PROMPTS
    ]
    rows = [torch.tensor([[0, *tokenizer(text)["input_ids"], 0]]) for text in TEXTS]
    total = sum(float(peer(ids, labels=ids).loss) * (ids.shape[1] - 1) for ids in rows)
    scores = ours.evaluate_file(write_lines(tmp_path / "a.txt", [f"{text}\n" for text in TEXTS]))
    assert scores["loss"] * scores["tokens"] == pytest.approx(total, rel=1e-5)
    assert np.log(scores["word_perplexity"]) == pytest.approx(
        total / len(" ".join(TEXTS).split()), rel=1e-5
    )
    full = tokenizer.decode(tokenizer(" ".join(CORPUS))["input_ids"][:126])
    with pytest.raises(aj.UserError, match="too_long"):
        ours.generate(["The", full, full * 2], max_length=9)
    short, nearly_full, _ = ours.generate(["The", full, full * 2], max_length=9, too_long="cut")
    assert short == peer_continuation(peer, tokenizer, "The", max_new_tokens=9)
    assert nearly_full == peer_continuation(peer, tokenizer, full, max_new_tokens=3)


def saved_multilingual(folder, name):
    peer_class("translation")
    folder.mkdir(exist_ok=True)
    if name == "nllb":
        spaces = {
            "splitting": tokenizers.pre_tokenizers.Metaspace(),
            "joining": tokenizers.decoders.Metaspace(),
        }
        model = json.loads(trained_bpe(["<s>", "<pad>", "</s>", "<unk>"], **spaces).to_str())[
            "model"
        ]
        tokenizer = transformers.NllbTokenizer(
            vocab=model["vocab"], merges=list(map(tuple, model["merges"]))
        )
    else:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        symbols = [f"▁<extra_id_{n}>" for n in range(4)]
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=(file := io.BytesIO()), vocab_size=90, minloglevel=2,
            user_defined_symbols=symbols, **ids,
        )  # fmt: skip
        spm = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
        pieces = spm.id_to_piece(list(range(90)))
        if name == "mt5":
            tokenizer = transformers.T5Tokenizer(
                vocab=[(p, spm.get_score(n)) for n, p in enumerate(pieces)], extra_ids=0
            )
            return save_model(
                folder, "mt5", "translation", tokenizer, **T5 | {"decoder_start_token_id": 0}
            )
        (folder / "sentencepiece.bpe.model").write_bytes(file.getvalue())
        vocabulary = ["<s>", "<pad>", "</s>", "<unk>", *pieces[3:]]
        (folder / "vocab.json").write_text(json.dumps({p: n for n, p in enumerate(vocabulary)}))
        tokenizer = transformers.M2M100Tokenizer(
            str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model")
        )
    return save_model(
        folder,
        "m2m_100",
        "translation",
        tokenizer,
        **BART,
        vocab_size=len(tokenizer) + 108 * (name == "m2m"),
    )


CODES = {"m2m": ("de", "fr", "__fr__"), "nllb": ("deu_Latn", "fra_Latn", "fra_Latn")}


def assert_same_translations(ours, peer, tokenizer, name):
    tokenizer.src_lang, tokenizer.tgt_lang, tag = CODES[name]
    batch = tokenizer(TEXTS, text_target=TEXTS[::-1], padding=True, return_tensors="pt")
    labels = batch["labels"]
    log_probs = peer(**batch).logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    expected = (log_probs * (labels != 1))[:, 1:].sum(1)
    assert_allclose(
        ours.score(TEXTS, TEXTS[::-1], source="de", to=CODES[name][1]), expected, atol=1e-3
    )
    del batch["labels"]
    ids = peer.generate(
        **batch, forced_bos_token_id=tokenizer.convert_tokens_to_ids(tag), max_new_tokens=9
    )
    found = ours.generate(TEXTS, source="de", to="fr", max_length=9)
    assert found == [ours.tokenizer.decode(row) for row in ids.tolist()]
    assert any(found)


@pytest.mark.parametrize("name", ["m2m", pytest.param("nllb", marks=long)])
def test_languages_are_tagged_as_in_transformers(tmp_path, name):
    peer, tokenizer = saved_multilingual(tmp_path / "theirs", name)
    assert_same_translations(ours := aj.load(tmp_path / "theirs"), peer, tokenizer, name)
    with pytest.raises(aj.UserError, match=rf"Choose one with to= or --to: .*{CODES[name][1]}"):
        ours.translate(TEXTS)
    for language in ("elvish", "hin_Latn"):
        with pytest.raises(aj.UserError, match=f"no language {language}"):
            ours.translate(TEXTS, source="en", to=language)
    with pytest.raises(aj.UserError, match="Choose one with source= or --from"):
        ours.translate(TEXTS, to="fr")
    ours.save(tmp_path / "ours", format="huggingface")
    again = open_peer(tmp_path / "ours", "translation")
    assert type(again[1]) is type(tokenizer)
    assert_same_translations(ours, *again, name)


def test_nllbs_languages_are_told_apart_by_their_script(tmp_path):
    _, theirs = saved_multilingual(tmp_path, "nllb")
    ours = aj.load(tmp_path)

    def target(to, source="en"):
        return theirs.convert_ids_to_tokens(
            tags_for(ours.tokenizer, ours.config.data, to, source).target[0]
        )

    assert [target(to) for to in ("zh-Hans", "zh-TW", "hi", "pt-BR")] == [
        "zho_Hans",
        "zho_Hant",
        "hin_Deva",
        "por_Latn",
    ]
    for asked, message in [
        (["hin_Latn"], "no language hin_Latn"),
        (["zh"], "zho_Hans or zho_Hant"),
        (["fr", None], "--from"),
    ]:
        with pytest.raises(aj.UserError, match=message):
            target(*asked)


@long
@pytest.mark.parametrize("name", ["m2m", "nllb", "mt5"])
def test_a_multilingual_model_fine_tunes_and_exports(tmp_path, name, corpus):
    peer, tokenizer = saved_multilingual(tmp_path / "theirs", name)
    if name == "mt5":
        assert_same_logits(aj.load(tmp_path / "theirs"), peer, tokenizer, TEXTS, 1e-4)
    keys = (
        f"init={tmp_path / 'theirs'}",
        f"data.path={corpus}",
        "data.pairs=en-de,de-en",
        "data.test=none",
    )
    ours = aj.load(aj.train(aj.load_config("demo", *keys, *SHORT), tmp_path / "run"))
    assert ours.score(TEXTS, TEXTS, to="de") != ours.score(TEXTS, TEXTS, to="en")
    ours.save(tmp_path / "ours", format="huggingface")
    again = open_peer(tmp_path / "ours", "translation")
    assert type(again[0]) is type(peer)
    if name == "mt5":
        assert_same_logits(ours, *again, TEXTS, 1e-3)
    else:
        assert_same_translations(ours, *again, name)


ADAPTED = {
    "t5-translation": ("translation", ()),
    "gpt2": ("causal_lm", ("lora.targets=query,value,contract", "lora.alpha=3")),
    "llama": ("causal_lm", ("lora.targets=*",)),
    "bart-translation": ("denoising", ()),
    "bert-masked_lm": ("classification", ()),
    "roberta-masked_lm": ("masked_lm", ("task.next_sentence=false",)),
    "distilbert-classification": ("classification", ()),
    "modernbert-masked_lm": ("tagging", ("lora.targets=key,gate,expand",)),
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=[long] * (c != "gpt2")) for c in ADAPTED])
@pytest.mark.long
def test_peft_gives_the_logits_of_an_adapter(tmp_path, case):
    (kind, keys), pairs = ADAPTED[case], generated("train", 30)
    _, tokenizer = (saved_causal if case in CAUSAL else saved)(tmp_path / "base", case)
    rows = {
        "translation": pairs,
        "classification": [(text, "ab"[n % 2]) for n, (text, _) in enumerate(pairs)],
        "tagging": [{"tokens": text.split()[:2], "tags": ["O", "B-X"]} for text, _ in pairs],
    }.get(kind, [text for text, _ in pairs])
    keys += (f"init={tmp_path / 'base'}", f"task.kind={kind}", "lora.rank=2")
    run = aj.train(
        aj.load_config("fine-tune", *SHORT, *keys), tmp_path / "run", data={"train": rows}
    )
    (ours := aj.load(run)).save(tmp_path / "adapter", format="peft")
    ours.save(tmp_path / "merged", format="huggingface")
    if kind == "denoising":
        ours, kind = aj.load(tmp_path / "merged"), "translation"
    base = peer_class(kind).from_pretrained(tmp_path / "base")
    adapted = (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval().requires_grad_(False)
    )
    check = assert_same_causal if kind == "causal_lm" else assert_same_logits
    check(ours, adapted, tokenizer, TEXTS, 1e-3)
    check(ours, *open_peer(tmp_path / "merged", kind), TEXTS, 1e-3)
    before = aj.models.named_weights(aj.load(tmp_path / "base").model)
    after = jax.device_get(aj.models.named_weights(ours.model))
    changed = [
        name
        for name in before.keys() & after.keys()
        if not np.array_equal(before[name], after[name])
    ]
    assert any(".layers." in name for name in changed)
    assert all(name.endswith(".kernel") or "classifier" in name for name in changed)
