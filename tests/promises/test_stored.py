"""Promise 2: what a release stored opens in every later one.

Each `format-N` folder was written once, by `python -m tests.promises.test_stored`, and never changes.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import attn_jax as aj
from attn_jax.config.loading import FORMAT
from tests.helpers import first_and_long, generated, log_of, write_corpus

HERE = Path(__file__).parent
STUDY = """
[model]
encoder_layers = 1
decoder_layers = 1
d_model = 16
d_ff = 32
heads = 2
pre_norm = true

[data]
path = "data"
row_length = 48

[tokenizer]
size = 420

[optimizer]
schedule = "constant"
learning_rate = 0.01
warmup_steps = 20

[train]
steps = 600
batch_tokens = 384
log_every = 200
validate_every = 0

[variants.adam]

[variants.muon]
optimizer.kind = "muon"
"""


@pytest.fixture(params=sorted(path.name for path in HERE.glob("format-*")))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / request.param, tmp_path / "moved é"))
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def translations(folder, sources, **choice):
    found = aj.load(folder, **choice).n_best(sources, 1, beam=1)
    return [[best.text, best.score] for (best,) in found]


def resumed_loss(run):
    aj.train(aj.load_config(f"{run}/config.toml", "train.steps=604"), run)
    return log_of(run)[-1]["loss"]


def test_the_current_format_has_its_folder():
    assert (HERE / f"format-{FORMAT}").is_dir()


def test_a_run_its_checkpoint_and_its_export_translate_as_they_did(stored):
    shutil.rmtree("data")
    expected = [[text, pytest.approx(score, abs=1e-3)] for text, score in stored["translations"]]
    assert translations("export", stored["sources"]) == expected
    assert translations("study/muon/seed-0", stored["sources"]) == expected
    assert translations("study/muon/seed-0", stored["sources"], checkpoint="last") == expected


@pytest.mark.parametrize("optimizer", first_and_long(["adam", "muon"]))
def test_a_run_resumes_with_the_losses_that_it_would_have_had(stored, optimizer):
    assert resumed_loss(f"study/{optimizer}/seed-0") == pytest.approx(stored[optimizer], abs=1e-3)


def test_a_study_is_still_finished_and_reports_without_its_data(stored):
    trials = aj.runner.sweep("study.toml", "study", dry_run=True).trials
    assert [trial.state for trial in trials] == ["finished", "finished"]
    shutil.rmtree("data")
    assert [row.values["bleu"] for row in aj.runner.report("study").rows] == stored["bleu"]


@pytest.mark.usefixtures("stored")
def test_a_newer_format_asks_for_an_upgrade(command):
    for file in ("export/config.toml", "study/adam/seed-0/config.toml", "study/study.json"):
        text = Path(file).read_text()
        Path(file).write_text(
            text.replace("format = ", "format = 9").replace('"format": ', '"format": 9')
        )
    for arguments in (
        ["translate", "export"],
        ["train", "demo", "--out", "study/adam/seed-0"],
        ["report", "study"],
        ["sweep", "study.toml", "--out", "study"],
    ):
        assert "Upgrade it" in command(*arguments, status=2)[1]


def strip_this_machine(run):
    shutil.rmtree(run / "tensorboard")  # its names hold the host's
    for note in [*run.rglob("commit_success.txt"), *run.rglob("*.json")]:
        text = note.read_text(encoding="utf-8").replace(f"{Path.cwd()}/", "")
        note.write_text(text.replace(str(Path.cwd()), "."), encoding="utf-8")


def write_fixture(folder):
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        write_corpus(Path("data"))
        Path("study.toml").write_text(STUDY.lstrip())
        rows = aj.runner.report(aj.runner.sweep("study.toml", "study")).rows
        aj.load("study/muon/seed-0").save("export")
        sources = [source for source, _ in generated("test", 4)]
        expected = {"sources": sources, "translations": translations("export", sources)}
        expected["bleu"] = [row.values["bleu"] for row in rows]
        for optimizer in ("adam", "muon"):
            run = Path("study", optimizer, "seed-0")
            strip_this_machine(run)
            expected[optimizer] = resumed_loss(shutil.copytree(run, "resumed"))
            shutil.rmtree("resumed")
        Path("expected.json").write_text(
            json.dumps(expected, indent=1, ensure_ascii=False), "utf-8"
        )


if __name__ == "__main__":
    write_fixture(HERE / f"format-{FORMAT}")
