"""Span corruption, denoising, causal models, adapters, summaries and several pairs, as runs."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.config import ModelConfig
from attn_jax.models import Decoder, MultiHeadAttention, Tokens, named_weights
from attn_jax.pretrained.folder import read_tensors, write_tensors
from attn_jax.tasks.metrics import rouge
from attn_jax.tasks.mixture import Mixture
from tests.helpers import (
    TINY,
    assert_same_weights,
    finish,
    generated,
    losses_of,
    start,
    tiny,
    write_lines,
)
from tests.pretrained.oracle import assert_same_logits, open_peer
from tests.pretrained.test_generative_families import assert_same_causal

long = pytest.mark.long
PAIRS = generated("train", 400)
TEXTS = [source for source, _ in PAIRS]
PRESETS = {
    "span_corruption": ("t5-tiny",),
    "denoising": ("demo", "task.kind=denoising"),
    "causal_lm": ("gpt-tiny",),
}


def keys_for(kind, folder, *more):
    path = write_lines(folder / "text.txt", [f"{text}\n" for text in TEXTS])
    return (
        *PRESETS[kind],
        *TINY,
        "tokenizer.size=500",
        "optimizer.kind=adam",
        f"data.path={path}",
        *more,
    )


def prepared(config):
    mixture = Mixture(config)
    (task,) = mixture.prepared(tokenizer := mixture.make_tokenizer()).tasks.values()
    return task, tokenizer


@pytest.mark.parametrize("row_length", [40, 64, 128])
def test_the_spans_fill_their_row_but_for_less_than_a_tile(tmp_path, row_length):
    keys = keys_for("span_corruption", tmp_path, f"data.row_length={row_length}")
    task, _ = prepared(aj.load_config(*keys))
    assert (task.batch(np.arange(4)).target.segments == 0).sum(axis=1).max() < 8


@pytest.mark.parametrize("kind", PRESETS)
def test_a_row_follows_from_the_seed_and_its_number_and_holds_the_text(tmp_path, kind):
    task, tokenizer = prepared(aj.load_config(*keys_for(kind, tmp_path)))
    other, _ = prepared(aj.load_config(*keys_for(kind, tmp_path, "train.seed=1")))
    batch, alone = task.batch(np.arange(990, 1000)), task.batch(np.array([997]))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[7:8], b), batch, alone)
    assert jax.tree.map(np.shape, alone) == jax.tree.map(np.shape, task.blank())
    assert (other.batch(np.array([997])).labels != alone.labels).any()
    text = batch.labels[7]
    if kind == "span_corruption":
        marks = np.flatnonzero(np.isin(text, tokenizer.sentinels))
        spans = {text[a]: text[a + 1 : b] for a, b in zip(marks, marks[1:], strict=False)}  # noqa: RUF007
        text = np.concatenate([spans.get(token, [token]) for token in batch.source.ids[7]])
        assert batch.source.segments.all()
    if kind == "causal_lm":
        starts = batch.tokens.positions[:, 1:] == 0
        assert (starts == (batch.labels[:, :-1] == tokenizer.end)).all()
        assert (
            batch.tokens.ids[:, 1:] == np.where(starts, tokenizer.start, batch.labels[:, :-1])
        ).all()
        assert (np.diff(batch.tokens.segments) == starts).all()
    assert " ".join(tokenizer.decode(text).split()) in " ".join(TEXTS)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[long] * (k != "causal_lm")) for k in PRESETS]
)
@pytest.mark.long
def test_it_learns_and_runs_in_transformers(tmp_path, kind, command):
    keys = (
        "model.d_model=32",
        "model.dropout=0",
        "optimizer.learning_rate=0.01",
        "optimizer.warmup_steps=20",
    )
    keys += (
        "train.steps=300",
        "train.log_every=100",
        "train.checkpoint_every=300",
        "train.validate_every=300",
    )
    if kind == "span_corruption":  # few tokens of a row are hidden, so it takes more rows
        keys += (
            "optimizer.kind=muon",
            "train.batch_tokens=512",
            "task.span_length=2",
            "task.noise=0.25",
        )
        keys += ("model.attention_dropout=0", "model.activation_dropout=0")
    run = aj.train(aj.load_config(*keys_for(kind, tmp_path, *keys)), tmp_path / "run")
    last, prefix = run.metrics[-1], "val_" if kind == "causal_lm" else "val_mask_"
    assert last[f"{prefix}loss"] < last[f"{prefix}unigram_loss"] - (
        1 if kind == "causal_lm" else 0.2
    )
    (model := aj.load(run)).save(tmp_path / "hf", format="huggingface")
    assert model.evaluate_split()["loss"] == pytest.approx(last["val_loss"], rel=1e-4)
    if kind == "causal_lm":
        assert_same_causal(
            model, *open_peer(tmp_path / "hf", kind), [TEXTS[0], "The", "A dog\nruns"], 1e-3
        )
        out, _ = command("generate", run.folder, "--json", "--max-length", 12, stdin=b"The\n\n")
        assert list(map(json.loads, out.splitlines())) == model.generate(["The", ""], max_length=12)
        assert model.attention(TEXTS[0]).decoder.weights[0, 0, 0, 1:].sum() == 0
        return
    peer, tokenizer = open_peer(tmp_path / "hf", "translation")
    assert_same_logits(aj.load(tmp_path / "hf"), peer, tokenizer, TEXTS[:3])
    prompt = f"The {'<extra_id_0>' if kind == 'span_corruption' else '<mask>'} sleeps."
    ids = peer.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8, num_beams=1)[
        0, 1:
    ]
    (found,) = model.generate(prompt, max_length=8, beam=1)
    expected = model.tokenizer.decode_special([t for t in ids.tolist() if t != model.tokenizer.end])
    assert found == expected
    assert found.startswith("<extra_id_0>") == (kind == "span_corruption")


@long
@pytest.mark.parametrize("kind", PRESETS)
def test_it_resumes_exactly_and_is_the_same_on_a_mesh(tmp_path, kind):
    keys = keys_for(kind, tmp_path, "optimizer.schedule=paper", "train.steps=8")
    aj.train(aj.load_config(*keys), tmp_path / "whole")
    aj.train(aj.load_config(*keys, "train.steps=4"), tmp_path / "parts")
    aj.train(aj.load_config(*keys), tmp_path / "parts")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    mesh = ("mesh.fsdp=2", "mesh.tensor=2", "mesh.sequence=2")
    finish(start("train", *keys, *mesh, "--out", tmp_path / "mesh", devices=8))
    assert_allclose(losses_of(tmp_path / "mesh"), losses_of(tmp_path / "whole"), rtol=1e-4)
    prompts = ["The dog", "A"]
    out, _ = finish(
        start("generate", tmp_path / "mesh", *prompts, "--json", "--tensor", 2, devices=4)
    )
    assert list(map(json.loads, out.splitlines())) == aj.load(tmp_path / "mesh").generate(prompts)


@aj.models.register_attention("by_index")
class ByIndex(MultiHeadAttention):
    def attend(self, q, k, v, mask, **options):
        return super().attend(q, k, v * (1 + np.arange(v.shape[1]))[:, None, None], mask, **options)


@aj.models.register_attention("first_token")
class FirstToken(MultiHeadAttention):
    def score(self, scores, at):
        return scores + 2.0 * (at.key == 0) + 0.3 * at.query * (at.key % 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"attention": "first_token", "window": 3},
        pytest.param({"attention": "by_index"}, marks=long),
        pytest.param({"positions": "relative"}, marks=long),
        pytest.param({"positions": "alibi", "kv_heads": 1}, marks=long),
    ],
)
def test_prompts_of_different_lengths_go_on_as_they_would_alone(settings):
    sizes = {"vocab_size": 23, "decoder_layers": 2, "d_model": 16, "d_ff": 16, "heads": 2}
    model = jax.jit(lambda: Decoder(ModelConfig(**sizes | settings), rngs=nnx.Rngs(0)))()
    ids, starts = np.random.default_rng(0).integers(23, size=(3, 8)), np.array([[0], [3], [5]])

    @jax.jit
    def stepped(model):
        def step(cache, tokens):
            return model.step(cache, tokens)[::-1]

        cache = model.start_from(ids[:, :5], np.arange(5) >= starts, 3, beams=2)
        return jax.lax.scan(step, cache, ids.T[5:, :, None].repeat(2, axis=2))[1]

    rolled = np.stack([np.roll(row, -start) for row, start in zip(ids, starts, strict=True)])
    whole, found = jax.jit(Decoder.__call__)(model, Tokens.padded(rolled)), stepped(model)
    for row, (first,) in enumerate(starts):
        assert_allclose(found[:, row, 1], whole[row, 5 - first : 8 - first], atol=1e-4)


@pytest.mark.long
def test_adapters_alone_are_trained_and_saved_and_know_their_base(tmp_path, tiny_run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    aj.load(tiny_run).save("base")
    keys = ("init=base", "lora.rank=2", "optimizer.schedule=paper", "optimizer.warmup_steps=2")
    aj.train(tiny(*keys, "train.steps=8"), "whole")
    aj.train(tiny(*keys, "train.steps=4"), "parts")
    shutil.copytree("base", "moved")
    aj.train(tiny(*keys, "train.steps=8", "init=moved"), "parts")
    assert_same_weights("whole", "parts")
    stored = read_tensors(tmp_path / "whole" / "model.safetensors")
    assert len(stored) == 3 * 2 * 2  # attention layers, targets, matrices
    assert "embedding" not in "".join(
        p.read_text() for p in tmp_path.glob("whole/checkpoints/8/*/_METADATA")
    )

    monkeypatch.chdir(tmp_path / "whole")
    before, layer = (
        read_tensors(tmp_path / "base" / "model.safetensors"),
        "decoder.layers.0.cross_attention.value",
    )
    after = named_weights(aj.load(tmp_path / "whole", checkpoint=8).model)
    update = 2 * stored[f"{layer}.lora_down"] @ stored[f"{layer}.lora_up"]
    assert abs(update).max() > 1e-4
    assert_allclose(after[f"{layer}.kernel"], before[f"{layer}.kernel"] + update, atol=1e-7)
    assert (after["embedding.table"] == before["embedding.table"]).all()
    aj.load(tmp_path / "whole").save(tmp_path / "merged")

    before["embedding.table"] = before["embedding.table"] + 1e-3
    write_tensors(aj.storage.as_path(tmp_path / "base" / "model.safetensors"), before)
    (tmp_path / "whole" / "base.safetensors").unlink(missing_ok=True)  # as in a run of format 1
    monkeypatch.chdir(tmp_path)
    for action in (aj.load, lambda run: aj.train(tiny(*keys, "train.steps=9"), run)):
        with pytest.raises(aj.UserError, match="base model has changed"):
            action(tmp_path / "whole")
    assert (
        named_weights(aj.load(tmp_path / "merged").model)[f"{layer}.kernel"]
        == after[f"{layer}.kernel"]
    ).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("lora.rank=2",), "Name one with init="),
        (("lora.alpha=2",), "need a lora.rank"),
        (("lora.rank=2", "lora.targets=querry", "init={run}"), "Did you mean query"),
        (("task.kind=causal_lm", "init={run}"), "no causal model"),
        (("task.kind=span_corruption", "init={run}", "data.path={text}"), "sentinels.*has 0"),
        (("data.pairs=en-de,de-en", "init={run}"), "a token for each target language"),
        (("data.pairs=en-de,fr",), "as en-de, or as en:pt-BR"),
        (("tasks.a.kind=causal_lm", "tasks.b.kind=masked_lm"), "has no encoder"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, tiny_run, keys, message):
    text = write_lines(tmp_path / "a.txt", TEXTS)
    with pytest.raises(aj.UserError, match=message):
        aj.train(tiny(*(key.format(run=tiny_run, text=text) for key in keys)), tmp_path / "run")


def write_pairs(folder):
    """English to German, and a tenth as much English to shouting, each in files of its own."""
    for split, pairs in (("train", PAIRS), ("val", generated("val", 8))):
        write_lines(folder / "en-de" / f"{split}.en", [en for en, _ in pairs])
        write_lines(folder / "en-de" / f"{split}.de", [de for _, de in pairs])
        write_lines(folder / f"{split}.en-up.tsv", [f"{en}\t{en.upper()}" for en, _ in pairs[:40]])
    return f"data.path={folder}", "data.pairs=en-de,en-up"


@pytest.mark.parametrize(("temperature", "share"), [(1, 1 / 11), (5, 1 / (1 + 10**0.2))])
def test_pairs_are_drawn_by_temperature(tmp_path, temperature, share):
    task, tokenizer = prepared(
        tiny(*write_pairs(tmp_path), f"data.temperature={temperature}", "data.row_length=128")
    )
    source = task.batch(np.arange(2000)).source
    tags = source.ids[(source.positions == 0) & (source.segments != 0)]
    assert set(tokenizer.pieces(tags)) == {">>de<<", ">>up<<"}
    assert np.mean(tags == tokenizer.ids[">>up<<"]) == pytest.approx(share, abs=0.01)


@long
def test_one_model_writes_the_language_that_it_is_asked_for(tmp_path, command):
    keys = (
        "model.d_model=32",
        "train.steps=200",
        "train.validate_every=200",
        "train.checkpoint_every=200",
    )
    run = aj.train(
        tiny(
            *write_pairs(tmp_path / "data"),
            *keys,
            "data.temperature=5",
            "optimizer.learning_rate=0.01",
        ),
        tmp_path / "run",
    )
    last = run.metrics[-1]
    assert last["val_bleu"] == pytest.approx((last["val_bleu_en-de"] + last["val_bleu_en-up"]) / 2)
    (model := aj.load(run)).save(tmp_path / "hf", format="huggingface")
    for each in (model, aj.load(tmp_path / "hf")):
        assert all(map(str.isupper, each.translate(TEXTS[:5], to="up")))
        assert not any(map(str.isupper, each.translate(TEXTS[:5], to="German")))
        with pytest.raises(aj.UserError, match="--to: de, up"):
            each.translate(TEXTS[:5])
    assert command("translate", run.folder, "--to", "up", stdin=TEXTS[0].encode())[0].isupper()
    table = tmp_path / "data" / "val.en-up.tsv"
    scores = json.loads(
        command("evaluate", run.folder, "--data", table, "--to", "up", "--beam", 1, "--json")[0]
    )
    assert scores["bleu"] == pytest.approx(last["val_bleu_en-up"])


def test_rouge_takes_the_best_reference_in_any_script():
    scores = rouge.corpus_scores(["The cats sat down."], [["A dog ran.", "the cat sat"]])
    assert [scores[name] for name in ("rouge1", "rouge2", "rougeL")] == pytest.approx(
        [600 / 7, 80, 600 / 7]
    )
    assert rouge.corpus_scores(["Кошка спит", "你好吗"], [["кошка ест"], ["你好"]])[
        "rouge1"
    ] == pytest.approx(65)


@long
def test_several_references_count_for_bleu_and_rouge(translator):
    import sacrebleu

    outputs = translator.translate(TEXTS[:6])
    references = [
        [de] if n % 2 else ["Etwas anderes.", outputs[n]] for n, (_, de) in enumerate(PAIRS[:6])
    ]
    streams = [[own[0] for own in references], [own[1] if own[1:] else None for own in references]]
    assert (
        translator.evaluate(TEXTS[:6], references)["bleu"]
        == sacrebleu.corpus_bleu(outputs, streams).score
    )
    assert translator.evaluate(TEXTS[:6:2], references[::2], metric="rouge")["rougeL"] == 100
    assert translator.translate(TEXTS[:6], to="de") == outputs
    with pytest.raises(aj.UserError, match="writes only de"):
        translator.translate(TEXTS[:6], to="fr")


@long
def test_summaries_have_short_rows_and_the_best_by_rouge_is_kept(tmp_path):
    rows = [
        {"source": TEXTS[n : n + 3], "target": [TEXTS[n][:12] + " a", "It is so."]}
        for n in range(60)
    ]
    keys = (
        "task.metric=rouge",
        "data.row_length=64",
        "data.target_length=16",
        "train.validate_every=4",
    )
    run = aj.train(
        tiny(*keys, "train.average=1"), tmp_path, data={"train": rows, "validation": rows[:5]}
    )
    best = max(
        (line for line in run.metrics if "val_rouge1" in line),
        key=lambda line: sum(line[f"val_rouge{k}"] for k in "12L"),
    )
    assert aj.load(run).evaluate_split()["loss"] == pytest.approx(best["val_loss"], rel=1e-4)
    batch = prepared(aj.load(run).config)[0].batch(np.arange(9))
    assert (batch.source.ids.shape, batch.labels.shape) == ((9, 64), (9, 16))
    assert (batch.source.segments.max(1) == batch.target.segments.max(1)).all()
