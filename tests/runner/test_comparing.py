import json
import re

import jax.numpy as jnp
import pytest

import attn_jax as aj
from attn_jax.config.study import load_study, study_in
from attn_jax.data.corpora import python_source
from attn_jax.models.parts import REGISTERED
from attn_jax.runner import comparing, study_runs
from attn_jax.tasks.mixture import Mixture
from tests.helpers import generated, write_lines

SMALL = ("model.d_model=16", "model.d_ff=16", "model.decoder_layers=1", "data.row_length=32")


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.setitem(REGISTERED, "attention", dict(REGISTERED["attention"]))

    @aj.models.register_attention("<b>twin</b>")
    class Twin(aj.models.MultiHeadAttention):
        pass

    @aj.models.register_attention("leaking")
    def leaking(q, k, v, mask, *, bias, scale):
        return aj.attention(q, k, v, mask, bias=bias, scale=scale) + jnp.roll(v, -1, axis=-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dleta"], "Did you mean delta"),
        (["softmax"], "is the baseline"),
        (["delta", "--baseline", "experts"], "one kind of part"),
        (["delta", "model.attention=linear"], "sets model.attention"),
        (["delta", "model.options.rank=2"], "Its parts take no options"),
        (["delta", "task.kind=copying"], "its own tasks"),
        (["delta", "data.path=absent.txt"], "absent.txt"),
    ],
)
def test_a_mistake_is_refused_before_any_study_is_written(command, tmp_path, words, message):
    assert message in command("compare", *words, "--out", tmp_path, status=2)[1]
    assert not list(tmp_path.glob("*.toml"))


def test_options_go_to_the_part_that_names_them_and_other_kinds_have_their_own_baseline():
    assert comparing._variants("experts", None, ["model.options.top_k=1"]) == {
        "dense": {"model": {"feed_forward": "dense"}},
        "experts": {"model": {"feed_forward": "experts", "options": {"top_k": 1}}},
    }


def test_a_harder_recall_gets_the_rows_and_the_vocabulary_that_it_needs(tmp_path):
    keys = ["task.pairs=40", "task.symbols=512"]
    files = comparing._study_files(comparing._variants("delta", None, keys), tmp_path, keys)
    file = tmp_path / "recall.study.toml"
    mixture = Mixture(study_in(files[file], file)[0].config)
    assert mixture.prepared(mixture.make_tokenizer()).config.data.row_length == 160


@pytest.mark.long
def test_a_leak_is_refused_before_anything_is_written(parts, tmp_path):
    with pytest.raises(aj.UserError, match="audit of causality"):
        aj.runner.compare("leaking", tmp_path / "out", *SMALL)
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_the_language_model_is_far_better_with_attention_than_without(tmp_path):
    for name, content in python_source.files().items():
        (tmp_path / name).write_bytes(content)

    def loss(name, *keys):
        config = aj.load_config(comparing.LANGUAGE_MODEL, f"data.path={tmp_path}", *keys)
        return aj.train(config, tmp_path / "runs" / name).metrics[-1]["val_loss"]

    assert loss("softmax") + 0.2 < loss("alone", "model.window=0")


@pytest.mark.long
def test_a_copy_of_softmax_is_unclear_and_a_comparison_resumes(
    parts, command, tmp_path, monkeypatch
):
    monkeypatch.setitem(comparing._RECALL, "train.steps", 2)
    text = write_lines(tmp_path / "text.txt", map(" ".join, generated("train", 1500)))
    words = ["compare", "<b>twin</b>", "--out", tmp_path / "out", *SMALL, f"data.path={text}"]
    words += ["train.steps=4"]
    errors = command(*words, "tokenizer.size=300", status=2)[1]
    assert "the baseline's too. tokenizer.size=300 cannot hold" in " ".join(errors.split())
    words += ["tokenizer.size=340"]

    real, started = study_runs.train, []

    def train(config, folder):
        started.append(folder)
        stopped = aj.runner.Run(folder=folder, step=0, stopped_by=15)
        return stopped if len(started) == 3 else real(config, folder)

    monkeypatch.setattr(study_runs, "train", train)
    assert "left." in command(*words, status=143)[1]
    out, _ = command(*words)
    assert len(started) == len(set(started)) + 1
    said = " ".join(out.split())
    assert said.count("<b>twin</b> is unclear against softmax") == 3
    assert "At 256 tokens, after training at 32" in said
    assert "<b>twin" not in (tmp_path / "out" / "report.html").read_text()

    del started[:]
    study = tmp_path / "out" / "study.toml"
    assert [each.name for each in load_study(study)] == ["softmax", "<b>twin</b>"]
    report = aj.runner.report(aj.runner.sweep(study, tmp_path / "out"))
    assert (started, report.rows[1].difference.mean, report.rows[1].difference.paired) == (
        [],
        0,
        True,
    )
    assert (
        report.rows[1].tuned
        == json.loads((tmp_path / "out/softmax/tuning.json").read_text())["values"]
    )

    (other := tmp_path / "other.toml").write_text(
        re.sub(r"(?s)learning_rate = \[.*?]", "learning_rate = [0.0007]", study.read_text())
    )
    with pytest.raises(aj.UserError, match="was trained otherwise"):
        aj.runner.sweep(other, tmp_path / "out")
    assert aj.runner.report(tmp_path / "out").rows[0].tuned == report.rows[0].tuned

    study.write_text(edited := study.read_text() + "# mine\n")
    assert "attn-jax sweep" in command(*words, status=2)[1]
    assert study.read_text() == edited

    del REGISTERED["attention"]["<b>twin</b>"]  # as in a report without --import
    ours, twins = (
        (row.parameters, row.flops_per_token, row.state_bytes)
        for row in aj.runner.report(tmp_path / "out").rows
    )
    assert all(ours)
    assert twins == ours
