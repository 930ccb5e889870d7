import csv
import io
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys

import pytest
import sacrebleu

import attn_jax as aj
from attn_jax.config.loading import dumps
from attn_jax.runner import report, study_runs, sweep
from attn_jax.runner.lock import locked
from attn_jax.storage import as_path
from tests.helpers import ROOT, assert_same_weights, tiny, write_corpus, write_lines

pytestmark = pytest.mark.xdist_group("studies")
STUDY = """
extends = "config.toml"
seeds = [0, 1]

[variants.plain]
published = { bleu = 25.8 }

[variants.diverging]
optimizer.learning_rate = 1e30
seeds = [0]

[variants."=slow/short"]
train.steps = 20
seeds = [1]
"""


def write_study(folder, corpus, text=STUDY):
    sizes = ("model.d_model=32", "optimizer.learning_rate=0.02", "train.steps=150")
    quick = ("train.checkpoint_every=1000", "train.log_every=10", "decode.beam=1")
    (folder / "config.toml").write_text(dumps(tiny(f"data.path={corpus}", *sizes, *quick)))
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


@pytest.fixture(scope="module")
def swept(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("study")
    study = write_study(folder, corpus)
    report(result := sweep(study, folder / "out"))  # which leaves what later ones would compute
    return study, result


@pytest.fixture
def copied(swept, tmp_path):
    return shutil.copytree(swept[1].folder, tmp_path / "moved")


def test_a_failed_run_does_not_stop_the_rest(swept):
    trials = swept[1].trials
    assert [trial.state for trial in trials] == ["finished", "finished", "failed", "finished"]
    assert "NaN" in trials[2].error
    assert "NaN" in (swept[1].folder / "diverging" / "seed-0.failed").read_text()
    assert all(trial.folder.parent.parent == swept[1].folder for trial in trials)


def test_a_run_of_a_study_is_the_run_that_train_makes(swept, tmp_path):
    config = aj.load_config(swept[0].with_name("config.toml"), "train.steps=20", "train.seed=1")
    assert_same_weights(aj.train(config, tmp_path), swept[1].trials[3].folder)


def test_it_resumes_with_what_is_left_and_earlier_failures_last(swept, copied, monkeypatch):
    started = []

    def stopped(config, folder):
        started.append(folder.parent.name)
        return aj.runner.Run(folder=folder, step=1, stopped_by=signal.SIGTERM)

    monkeypatch.setattr(study_runs, "train", stopped)
    shutil.rmtree(copied / "=slow-short")
    assert sweep(swept[0], copied).stopped_by == signal.SIGTERM
    assert started == ["=slow-short"]
    with locked(as_path(copied / "diverging" / "seed-0")):
        monkeypatch.undo()
        assert [trial.state for trial in sweep(swept[0], copied, shard=(2, 4)).trials] == [
            "waiting"
        ]


@pytest.mark.parametrize(
    "change",
    [
        *("optimizer.learning_rate = 0.5", "model.d_ff = 8", "train.steps = 300"),
        *('model.dtype = "bfloat16"', "train.average = 2", "train.validate_every = 7"),
    ],
)
def test_an_edited_variant_never_keeps_its_old_result(copied, corpus, tmp_path, change):
    study = write_study(tmp_path, corpus, STUDY.replace("published =", f"{change}\npublished ="))
    with pytest.raises(aj.UserError, match=r"(?s)Nothing was run.*plain: .*seed-0"):
        sweep(study, copied)


def test_a_key_that_is_taken_out_of_a_variant_edits_it(copied, corpus, tmp_path):
    study = write_study(tmp_path, corpus, STUDY.replace("train.steps = 20", ""))
    with pytest.raises(aj.UserError, match=r"train\.steps was 20 and is now 150"):
        sweep(study, copied)


@pytest.mark.parametrize("override", ["train.steps=7", "train.minutes=1"])
def test_an_override_may_not_undo_what_the_variants_differ_in(swept, tmp_path, override):
    with pytest.raises(aj.UserError, match=r"differ in train\.steps"):
        sweep(swept[0], tmp_path, override, dry_run=True)


def test_a_sweep_on_other_training_data_is_refused(copied, corpus, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "data")
    write_corpus(data, train=299)
    with pytest.raises(aj.UserError, match=r"(?s)Nothing was run.*training data"):
        sweep(write_study(tmp_path, data), copied)


@pytest.mark.parametrize(("key", "value"), [("data", {"translation": "other"}), ("init", "other")])
def test_runs_of_other_data_or_first_weights_never_share_a_row(copied, key, value):
    file = copied / "plain" / "seed-1" / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    for folders in ([copied], sorted((copied / "plain").glob("seed-?"))):
        rows = [(row.name, row.runs) for row in report(*folders).rows[:2]]
        assert rows == [("plain", 1), (f"plain (other {key}: seed-1)", 1)]


@pytest.mark.parametrize("knows_its_folder", [True, False])
def test_a_report_is_of_the_runs_own_data_as_it_is_now(
    copied, corpus, tmp_path, monkeypatch, knows_its_folder
):
    run, home, elsewhere = copied / "plain" / "seed-0", tmp_path / "home", tmp_path / "elsewhere"
    shutil.copytree(corpus, home / "corpus")
    write_corpus(elsewhere / "corpus", train=299, val=3)
    config, record = run / "config.toml", json.loads((run / "run.json").read_text())
    config.write_text(config.read_text().replace(str(corpus), "corpus"))
    record["working_folder"] = str(home if knows_its_folder else tmp_path / "gone")
    (run / "run.json").write_text(json.dumps(record))

    def scored(folder):
        monkeypatch.chdir(folder)
        return [(each.split, each.sentences) for each in report(run).rows[0].scored_on]

    assert scored(elsewhere) == scored(tmp_path) == [("val", 11)]
    write_corpus(home / "corpus", val=9)
    assert scored(elsewhere) == [("val", 9 if knows_its_folder else 11)]
    assert scored(home) == [("val", 9)]
    for language in ("en", "de"):
        write_lines(home / "corpus" / f"other.{language}", ["A dog."] * 10)
    config.write_text(config.read_text().replace('validation = "val"', 'validation = "other"'))
    assert scored(elsewhere) == [("other", 10)] * knows_its_folder
    assert scored(home) == [("other", 10)]


def test_all_variants_are_checked_before_any_runs(tmp_path, corpus):
    text = STUDY + '[variants.a]\ntrain.freeze = ["nothing"]\n[variants.b]\ndata.source = "fr"\n'
    with pytest.raises(aj.UserError, match=r"(?s)a: train.freeze.*b: .*train\.fr"):
        sweep(write_study(tmp_path, corpus, text), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_each_run_once(swept, tmp_path, first):
    shards = [sweep(swept[0], tmp_path, shard=(first + i, 3), dry_run=True) for i in range(3)]
    runs = [(trial.variant, trial.seed) for shard in shards for trial in shard.trials]
    assert sorted(runs) == sorted((trial.variant, trial.seed) for trial in swept[1].trials)


def test_the_report_agrees_with_sacrebleu(swept, corpus, tmp_path):
    sources, references = (
        (corpus / f"val.{side}").read_text().splitlines() for side in ("en", "de")
    )
    outputs = [aj.load(swept[1].trials[i].folder).translate(sources) for i in (0, 1, 3)]
    scores = [sacrebleu.corpus_bleu(each, [references]).score for each in outputs]
    files = [write_lines(tmp_path / f"{i}.txt", outputs[i]) for i in (1, 2)]
    oracle = [sys.executable, "-m", "sacrebleu", corpus / "val.de", "-i", *files, "--paired-bs"]
    p_value = json.loads(subprocess.check_output([*oracle, "-f", "json"]))[1]["BLEU"]["p_value"]

    plain, diverging, short = csv.DictReader(io.StringIO(report(swept[1]).render("csv")))
    assert scores[0] != scores[1]
    assert float(plain["bleu"]) == pytest.approx(statistics.mean(scores[:2]))
    assert float(plain["bleu_sd"]) == pytest.approx(statistics.stdev(scores[:2]))
    assert (plain["runs"], plain["published_bleu"], plain["verdict"]) == ("2", "25.8", "")
    assert (diverging["runs"], diverging["bleu"], diverging["failed"]) == ("0", "", "1")
    assert (short["verdict"], short["measure"]) == ("unclear", "bleu")
    assert float(short["difference"]) == pytest.approx(scores[2] - statistics.mean(scores[:2]))
    assert "87% fewer tokens" in short["caveats"]
    assert "bootstrap_p" not in plain

    single = report(*(swept[1].trials[i].folder for i in (1, 3)))
    assert single.rows[1].p_value == pytest.approx(p_value)
    assert "sacreBLEU's paired bootstrap" in str(single)
    assert "from each run's own log" in str(single)
    assert short["variant"] == "'=slow/short"


def test_plain_runs_share_a_row_by_config_and_copies_do_not_differ(copied):
    twin = shutil.copytree(copied / "plain" / "seed-0", copied / "twin")
    rows = report(copied / "plain" / "seed-0", copied / "plain" / "seed-1", twin).rows
    assert [(row.name, row.runs, row.p_value) for row in rows] == [
        ("plain", 2, None),
        ("twin", 1, None),
    ]
    assert report(copied / "plain" / "seed-0", twin).rows[1].p_value == 1


@pytest.mark.long
def test_a_sweep_times_its_variants_by_turns_and_only_once(swept, copied):
    assert [row.is_timed for row in report(copied).rows] == [True, False, True]
    before = (copied / "speeds.json").read_text()
    assert [len(each) for each in json.loads(before)["tokens_per_second"].values()] == [8, 8]
    sweep(swept[0], copied)
    assert (copied / "speeds.json").read_text() == before


def test_rows_that_were_scored_on_other_data_get_no_verdict(copied, tmp_path, corpus):
    data, run = shutil.copytree(corpus, tmp_path / "data"), copied / "=slow-short" / "seed-1"
    write_corpus(data, val=5)
    (run / "config.toml").write_text(
        (run / "config.toml").read_text().replace(str(corpus), str(data))
    )
    found = report(copied).rows[2].difference
    assert (found.verdict, found.mean) == ("unclear", None)
    assert "other data" in found.obstacle


def test_the_commands(swept, copied, command, tmp_path):
    out, _ = command("sweep", swept[0], "--out", tmp_path / "new", "--dry-run")
    assert f"{swept[1].trials[0].parameters:,}" in out
    assert not (tmp_path / "new").exists()
    out, errors = command("sweep", swept[0], "--out", copied, status=1)
    assert "0 of 1, 1 failed" in out
    assert "Failed: diverging" in errors
    command("report", copied, "--out", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<figure") == 3
    assert "Did you mean chrf?" in command("report", copied, "--measure", "chrF", status=2)[1]
    assert "Did you mean plain?" in command("report", copied, "--baseline", "plan", status=2)[1]
    assert "attn-jax sweep" in command("train", swept[0], status=2)[1]


def test_a_manifest_cannot_lead_out_of_its_study(copied):
    manifest = copied / "study.json"
    manifest.write_text(manifest.read_text().replace('"folder": "plain"', '"folder": "../x"'))
    with pytest.raises(aj.UserError, match="damaged"):
        report(copied)


@pytest.mark.long
def test_table_3_has_the_papers_rows_and_differences_in_size(tmp_path):
    trials = sweep(ROOT / "experiments" / "table3-wmt14.toml", tmp_path, dry_run=True).trials
    ours = {trial.variant: trial.parameters - trials[0].parameters for trial in trials}
    paper = {"A: h 1": 65, "B: d_k 16": 58, "C: N 2": 36, "C: N 8": 80, "C: d_ff 4096": 90}
    assert len(ours) == 20
    assert not os.listdir(tmp_path)
    for name, millions in paper.items():
        assert ours[name] / 1e6 == pytest.approx(millions - 65, abs=0.6)


def test_other_data_is_scored_again_and_deleted_checkpoints_are_no_loss(
    swept, copied, corpus, tmp_path
):
    shutil.rmtree(copied / "plain" / "seed-1" / "checkpoints")
    assert sweep(swept[0], copied, shard=(1, 4)).trials[0].state == "finished"
    data = shutil.copytree(corpus, tmp_path / "data")
    write_lines(data / "val.de", ["Nichts."] * 11)
    study = write_study(tmp_path, data)
    assert report(sweep(study, copied, shard=(0, 4))).rows[0].values["bleu"][0] < 1
    with pytest.raises(aj.UserError, match="has no tset"):
        report(copied / "plain" / "seed-0", split="tset")


@pytest.mark.parametrize(
    ("kind", "data", "measure"),
    [("classification", "labels", "accuracy"), ("masked_lm", "text/train.txt", "mask_loss")],
)
@pytest.mark.long
def test_studies_of_other_tasks(tmp_path, encoder_data, kind, data, measure):
    path = (
        shutil.copy(encoder_data / data, tmp_path / "all.txt")
        if kind == "masked_lm"
        else encoder_data / data
    )
    study = write_study(tmp_path, path, 'extends = "config.toml"')
    (row,) = report(sweep(study, tmp_path / "out", f"task.kind={kind}", "train.steps=2")).rows
    assert row.values[measure][0] > 0
