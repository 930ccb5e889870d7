"""Texts over a model's limit, and results that are no numbers, on models with random weights."""

import dataclasses

import jax
import numpy as np
import pytest
import tokenizers

import attn_jax as aj
from attn_jax.config.schema import replace_keys
from attn_jax.data.tokenizers import train_tokenizer
from attn_jax.inference import continuing
from attn_jax.inference.encoding import encode_texts
from attn_jax.inference.generation import Output
from attn_jax.models import named_weights
from attn_jax.parallel import make_mesh
from attn_jax.tasks.mixture import Mixture
from tests.helpers import tiny, write_lines

LIMIT = 32
LONG, PARAGRAPH = " ".join(["dog"] * 40), "A dog sleeps. A cat sings."
TOKENIZER = train_tokenizer([f"dog cat dog {PARAGRAPH}"] * 9, 320)
CLASSIFIER, CAUSAL = ("task.kind=classification", "task.labels=a,b"), ("task.kind=causal_lm",)


def untrained(*keys):
    config = tiny(f"model.max_length={LIMIT}", "decode.beam=1", "decode.max_length=2", *keys)
    mixture = Mixture(replace_keys(config, "model", vocab_size=TOKENIZER.size))
    rng, mesh = np.random.default_rng(0), make_mesh(config.mesh, mixture.config.model)
    shapes = named_weights(mixture.skeleton)
    weights = {name: np.float32(rng.normal(0, 0.5, each.shape)) for name, each in shapes.items()}
    return aj.pipelines.Pipeline(mixture, mixture.predictor(weights, TOKENIZER, mesh))


@pytest.mark.parametrize(
    ("keys", "call"),
    [
        ((), lambda m, texts, **more: m.translate(texts, **more)),
        ((), lambda m, texts, **more: m.predict(texts, **more)),
        ((), lambda m, texts, **more: m.score(texts, ["cat", "cat"], **more)),
        ((), lambda m, texts, **more: m.score(["cat", "cat"], texts, **more)),
        ((), lambda m, texts, **more: m.evaluate(["cat", "cat"], texts, **more)["loss"]),
        ((), lambda m, texts, **more: m.embed(texts, **more).tolist()),
        (CLASSIFIER, lambda m, texts, **more: m.classify(texts, **more)),
    ],
)
def test_a_long_text_is_refused_by_its_number_and_cut_only_when_asked(keys, call):
    model = untrained(*keys)
    with pytest.raises(aj.UserError, match=r'2 has 4\d tokens.*limit is 32.*too_long="cut"'):
        call(model, ["cat", LONG])
    cut = call(model, ["cat", LONG], too_long="cut")
    assert cut == call(model, ["cat", f"{LONG} cat"], too_long="cut")
    assert cut == call(untrained(*keys, "data.too_long=cut"), ["cat", LONG])


@pytest.mark.parametrize("keys", [(), CLASSIFIER, CAUSAL])
def test_attention_refuses_a_long_text(keys):
    with pytest.raises(aj.UserError, match=r"Text 1 has 4\d tokens"):
        untrained(*keys).attention(LONG)


def test_a_paragraph_over_the_limit_is_translated_whole():
    model = untrained()
    assert model.translate(" ".join([PARAGRAPH] * 9)) == [
        " ".join(model.translate([PARAGRAPH] * 9))
    ]


@pytest.mark.parametrize(
    ("keys", "prefix", "splits"),
    [
        ((), "", True),
        (("decode.split_sentences=false",), "", False),
        (("task.metric=rouge",), "", False),
        (("model.family=marian",), "", True),
        (("model.family=bart",), "", False),
        (("model.family=bart", "decode.split_sentences=true"), "", True),
        (("model.family=t5",), "summarize: ", False),
        (("model.family=t5",), "translate English to German: ", True),
    ],
)
def test_which_models_split_a_paragraph(keys, prefix, splits):
    (task,) = untrained(*keys).tasks.values()
    assert task.request(TOKENIZER, prefix=prefix).split_in == ("en" if splits else None)


def test_a_cut_prompt_keeps_its_start_token_and_its_end(monkeypatch):
    model, read = untrained(*CAUSAL), []
    with pytest.raises(aj.UserError, match="Prompt 2 has 41 tokens"):
        model.generate(["cat", LONG])
    monkeypatch.setattr(
        continuing, "generate", lambda _, prompts, __: read.extend(prompts) or [[Output([9], 0)]]
    )
    model.generate(f"{LONG} cat", too_long="cut")
    assert read == [[TOKENIZER.start, *TOKENIZER.encode([f"{LONG} cat"])[0][-(LIMIT - 3) :]]]


def test_a_pair_is_cut_as_longest_first_cuts_it():
    peer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"dog": 0, "cat": 1}, "dog"))
    peer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if not hasattr(peer, "enable_truncation"):
        pytest.skip("needs the truncation of tokenizers 0.x")
    for limit, first, second in np.ndindex(13, 9, 9):
        if limit >= 11:
            pair = " ".join(["dog"] * (first + 1)), " ".join(["cat"] * (second + 1))
            peer.enable_truncation(limit - 3, strategy="longest_first")
            ids = peer.encode(*pair).ids
            assert kept(pair, limit) == (ids.count(0), ids.count(1))


def kept(pair, limit, **edition):
    ((ids, second_start, _),) = encode_texts(TOKENIZER, [pair], limit, **edition)
    return second_start - 2, len(ids) - second_start - 1


def test_of_6_and_8_tokens_in_12_a_stored_run_alone_keeps_5_and_4():
    pair = " ".join(["dog"] * 6), " ".join(["cat"] * 8)
    assert (kept(pair, 12), kept(pair, 12, edition=1)) == ((4, 5), (5, 4))


def test_an_encoders_separator_is_that_token_and_other_markers_are_text():
    joined, pair, other = encode_texts(TOKENIZER, ["dog</s>cat", ("dog", "cat"), "<mask>"], LIMIT)
    assert joined.ids == pair.ids
    assert TOKENIZER.mask not in other.ids
    assert (
        encode_texts(TOKENIZER, ["dog</s>cat"], LIMIT, edition=1)[0].ids.count(TOKENIZER.end) == 1
    )


@pytest.mark.parametrize(
    ("keys", "call"),
    [
        ((), lambda m: m.translate(["cat", "dog"])),
        ((), lambda m: m.score(["cat", "cat"], ["cat", LONG], too_long="cut")),
        ((), lambda m: m.embed(["cat", LONG], too_long="cut")),
        (CLASSIFIER, lambda m: m.classify(["cat", LONG], too_long="cut")),
        pytest.param((), lambda m: m.translate("cat", beam=2), marks=pytest.mark.long),
        pytest.param((), lambda m: m.attention("cat", "dog"), marks=pytest.mark.long),
        pytest.param(CAUSAL, lambda m: m.generate("cat"), marks=pytest.mark.long),
    ],
)
def test_a_result_of_nan_is_an_error(keys, call):
    model = untrained(*keys)
    model.model = jax.tree.map(lambda weight: np.full_like(weight, np.nan), model.model)
    with pytest.raises(aj.UserError, match="result is NaN"):
        call(model)


def test_what_cannot_be_followed_is_refused_unless_the_call_does_without_it():
    model = untrained()
    plain = model.embed(["cat", LONG], too_long="cut")
    model.config = dataclasses.replace(
        model.config,
        embed=dataclasses.replace(model.config.embed, unsupported="It has a CNN."),
        decode=dataclasses.replace(model.config.decode, unsupported=("typical_p=0.5",)),
    )
    with pytest.raises(aj.UserError, match="It has a CNN"):
        model.embed("cat")
    with pytest.raises(aj.UserError, match=r"typical_p=0\.5"):
        model.translate("cat")
    assert (model.embed(["cat", LONG], pooling="mean", too_long="cut") == plain).all()


@pytest.mark.parametrize(("source", "splits"), [("A dog sleeps.", True), (PARAGRAPH, False)])
def test_a_run_learns_from_its_data_whether_to_split(tmp_path, source, splits):
    write_lines(tmp_path / "train.tsv", [f"{source}\tdog"] * 20)
    mixture = Mixture(tiny(f"data.path={tmp_path}")).prepared(TOKENIZER)
    assert mixture.config.decode.split_sentences is splits
    (task,) = mixture.tasks.values()
    assert bool(task.request(TOKENIZER).split_in) == splits


def test_the_export_of_several_tasks_asks_for_one(command, tmp_path):
    tasks = ("tasks.german.kind=translation", "tasks.gaps.kind=denoising")
    untrained(*tasks).save(tmp_path / "both")
    arguments = ("export", tmp_path / "both", "--out", tmp_path / "hf", "--format", "huggingface")
    assert "--task" in command(*arguments, status=2)[1]
    command(*arguments, "--task", "german")
    assert (tmp_path / "hf" / "config.json").exists()
