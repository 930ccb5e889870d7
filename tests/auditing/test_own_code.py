"""A run knows what its user's code computed."""

import shutil

import pytest

import attn_jax as aj
from attn_jax.config.loading import dumps
from tests.helpers import ROOT, tiny, write_lines

pytestmark = pytest.mark.xdist_group("own code")
PART = (ROOT / "examples" / "fading.py").read_text().replace('"fading"', '"edited"')
BACKWARD_ONLY = "x = 2 * x - jax.lax.stop_gradient(x)\n        kept ="


def run_cell(source):
    exec(source, {"__name__": "__main__"})


@pytest.fixture(scope="module")
def swept(tmp_path_factory, encoder_data):
    folder = tmp_path_factory.mktemp("code")
    keys = ("task.kind=causal_lm", "model.encoder_layers=0", "model.max_length=32", "train.steps=2")
    config = tiny(*keys, "model.attention=edited", f"data.path={encoder_data / 'text'}")
    (folder / "config.toml").write_text(dumps(config))
    (folder / "study.toml").write_text('extends = "config.toml"')
    run_cell(PART)
    return folder, aj.runner.sweep(folder / "study.toml", folder / "out").trials[0]


def test_a_changed_comment_or_name_changes_nothing(swept):
    run_cell(PART.replace("Nothing is kept", "We keep nothing").replace("added", "gained"))
    assert aj.runner.sweep(swept[0] / "study.toml", swept[0] / "out").trials[0].state == "finished"


@pytest.mark.parametrize("edit", [("= 0.9", "= 0.89"), ("kept =", BACKWARD_ONLY)])
def test_changed_behaviour_stops_loading(swept, edit, tmp_path):
    run_cell(PART.replace(*edit))
    with pytest.raises(
        aj.UserError, match=r"model\.attention=edited computes something else.*delete"
    ):
        aj.load(swept[1].folder)
    shutil.rmtree(shutil.copytree(swept[1].folder, tmp_path / "run") / "code")
    assert aj.load(tmp_path / "run").config.model.attention == "edited"


def test_another_option_is_another_run(swept):
    run_cell(PART)
    with pytest.raises(aj.UserError, match=r"model\.options"):
        aj.train(
            aj.load_config(swept[0] / "config.toml", "model.options.rate=0.5"), swept[1].folder
        )


@pytest.mark.long
def test_a_folder_of_the_users_own_called_code_is_left_alone(tiny_run, tmp_path):
    notes = write_lines(shutil.copytree(tiny_run, tmp_path / "run") / "code" / "notes.py", ["mine"])
    aj.train(tiny(), tmp_path / "run")
    assert notes.exists()


@pytest.mark.long
def test_changed_behaviour_stops_resuming_reporting_and_a_sweep(swept):
    (folder, trial), _ = swept, run_cell(PART.replace("= 0.9", "= 0.8"))
    for use in (
        lambda: aj.train(trial.config, trial.folder),
        lambda: aj.runner.report(folder / "out"),
        lambda: aj.runner.sweep(folder / "study.toml", folder / "out"),
    ):
        with pytest.raises(aj.UserError, match="computes something else"):
            use()


@pytest.mark.long
def test_a_task_is_known_by_its_losses_and_its_rows_and_its_file_is_kept(command, tmp_path):
    page = (ROOT / "docs" / "own-task.md").read_text()
    source = page[page.index("# stars.py") :].partition("```")[0]
    file, run = tmp_path / "stars.py", tmp_path / "run"
    (tmp_path / "train.jsonl").write_text('["A fine film.", 4.5]\n["A dull film.", 1.5]\n')
    (tmp_path / "config.toml").write_text(dumps(tiny("task.kind=stars", "train.steps=1")))
    train = ("train", tmp_path / "config.toml", "--out", run, f"data.path={tmp_path}", "--import")
    file.write_text(source)
    command(*train, file)
    assert (run / "code" / "stars.py").read_text() == source

    file.write_text(source.replace("errors**2", "abs(errors)"))
    assert "the loss squared" in command("predict", run, "Fine.", "--import", file, status=2)[1]
    file.write_text(source.replace("np.float32(numbers)", "np.float32(numbers) / 5"))
    assert "first batch" in command(*train, file, status=2)[1]
    command("predict", run, "Fine.", "--import", run / "code" / "stars.py")
