"""Hang-ups, closed pipes, full disks and damage, as a long run meets them."""

import errno
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.cli import compilation_cache
from attn_jax.pretrained import saving
from attn_jax.tasks.encoder_decoder.translation import Translation
from attn_jax.training import checkpoints
from tests.helpers import (
    TINY,
    assert_same_weights,
    finish,
    first_and_long,
    losses_of,
    start,
    tiny,
    write_corpus,
    write_lines,
)


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.mark.parametrize("nohup", [False, True])
@pytest.mark.long
def test_a_hang_up_saves_unless_it_is_ignored(tmp_path, monkeypatch, nohup):
    monkeypatch.setattr(
        "attn_jax.training.display.Display.show", lambda *_: signal.raise_signal(signal.SIGHUP)
    )
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: 1 / 0)
    try:
        stopped = aj.train(tiny("train.checkpoint_every=100"), tmp_path)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (stopped.stopped_by, stopped.step) == ((0, 12) if nohup else (signal.SIGHUP, 7))


@pytest.mark.long
def test_a_closed_pipe_on_the_log_saves(tmp_path):
    endless = ("train.steps=1000000", "train.checkpoint_every=1000000")
    process = start("train", "demo", *TINY, *endless, "--out", tmp_path, stderr=subprocess.STDOUT)
    while not process.stdout.readline().startswith("step"):
        assert process.poll() is None
    process.stdout.close()
    assert process.wait(300) == 141
    assert len(list((tmp_path / "checkpoints").glob("*[0-9]"))) == 1


@pytest.mark.long
@pytest.mark.parametrize(("change", "old_loss", "best"), [("row", 2.0, 4), ("key", 4.0, 8)])
def test_the_old_best_is_scored_again_when_validation_changes(
    tmp_path, corpus, monkeypatch, capsys, change, old_loss, best
):
    data, losses, tables = shutil.copytree(corpus, tmp_path / "data"), [1.0, old_loss, 3.0], []

    def evaluate(self, predictor, *_, **__):
        tables.append(np.array(predictor.model.embedding.table[...]))
        return {"bleu": 0.0, "loss": losses.pop(0)}

    monkeypatch.setattr(Translation, "evaluate", evaluate)
    keys = [f"data.path={data}", "train.validate_every=4", "train.steps=4"]
    aj.train(tiny(*keys), tmp_path / "run")
    if change == "row":
        write_corpus(data, val=12)
    keys += ["train.steps=8", *["decode.max_length=9"] * (change == "key")]
    aj.train(tiny(*keys), tmp_path / "run")
    np.testing.assert_array_equal(tables[0], tables[1])
    assert capsys.readouterr().err.endswith(f"is that of step {best}.\n")


@pytest.mark.parametrize(
    "part", first_and_long(["optimizer/ocdbt.process_0/d/*", "ledger/metadata"])
)
def test_a_run_goes_on_from_before_a_truncated_checkpoint(tmp_path, tiny_run, capsys, part):
    aj.train(tiny("train.average=2"), tmp_path)
    for path in (tmp_path / "checkpoints" / "12").glob(part):
        os.truncate(path, path.stat().st_size // 2)
    (tmp_path / "model.safetensors").unlink()
    aj.load(tmp_path)
    aj.train(tiny("train.average=1"), tmp_path)
    said = capsys.readouterr().err
    assert "12 is damaged" in said
    assert "Resuming from step 8" in said
    assert (tmp_path / "damaged" / "12" / "weights").is_dir()
    assert losses_of(tmp_path) == losses_of(tiny_run)
    assert_same_weights(tmp_path, tiny_run)


def test_a_checkpoint_that_cannot_be_reached_is_not_taken_for_damaged(run, monkeypatch):
    def unreachable(*arguments):
        raise ValueError("UNAVAILABLE: no route")

    monkeypatch.setattr(checkpoints.ocp.StandardCheckpointer, "restore", unreachable)
    with pytest.raises(aj.UserError, match="Try again"):
        aj.train(tiny("train.steps=14"), run)
    assert not (run / "damaged").exists()


@pytest.mark.parametrize(
    "name", ["config.toml", "tokenizer/tokenizer.model", "../link", "../words"]
)
def test_output_overwrites_neither_the_model_nor_the_shortlist(command, run, name):
    shortlist = write_lines(run.parent / "words", ["Der Hund schläft."])
    (run.parent / "link").symlink_to(run / "model.safetensors")
    before = (run / name).read_bytes()
    arguments = ("translate", run, "--shortlist", shortlist, "--output", run / name)
    assert "another file" in command(*arguments, stdin=b"A dog.", status=2)[1]
    assert (run / name).read_bytes() == before


def test_a_report_does_not_overwrite_the_log_and_outputs_may_lie_in_a_run(command, run):
    command("report", run, "--format", "csv", "--out", run / "metrics.jsonl", status=2)
    write_lines(run / "val.txt", ["earlier"])
    command("translate", run, "--output", run / "val.txt", stdin=b"\n")
    assert (run / "val.txt").read_text() == "\n"


def test_a_disk_too_full_for_a_checkpoint_gives_one_message(command, run, monkeypatch):
    usage = shutil.disk_usage(run)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    errors = command("train", "demo", *TINY, "train.steps=14", "--out", run, status=2)[1]
    assert errors.count("attn-jax: error: Could not write a checkpoint") == 1
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["12"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_leaves_no_half_of_an_export(command, run, tmp_path, monkeypatch, exists):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    if exists:
        (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(saving, "write_tensors", full)
        errors = command("export", run, "--out", tmp_path / "out", status=2)[1]
    assert "No room is left" in errors
    assert [path.name for path in tmp_path.glob("*") if path.is_dir() and any(path.iterdir())] == [
        "run"
    ]
    command("export", run, "--out", tmp_path / "out")


@pytest.mark.parametrize(("number", "exists"), [(signal.SIGTERM, False), (signal.SIGHUP, True)])
def test_a_signal_leaves_no_half_of_an_export(translator, tmp_path, monkeypatch, number, exists):
    def signalled(*arguments):
        assert signal.getsignal(number) != signal.SIG_DFL, "it would end the process at once"
        signal.raise_signal(number)

    monkeypatch.setattr(saving, "write_tensors", signalled)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            translator.save(tmp_path if exists else tmp_path / "out")
    finally:
        signal.signal(number, before)
    assert not any(tmp_path.iterdir())


@pytest.mark.long
def test_damaged_compiled_programs_are_replaced_without_a_word(tiny_run, tmp_path):
    def translate():
        variables = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        process = start(
            "translate", tiny_run, "--beam", 1, "--max-length", 3, environment=variables
        )
        return finish(process, text="A dog.\n")

    first = translate()
    for entry in (entries := list(tmp_path.glob("*-cache"))):
        os.truncate(entry, 9)
    assert translate() == (first[0], "")
    assert entries
    assert not [entry for entry in entries if entry.exists() and entry.stat().st_size == 9]
    assert not compilation_cache.heal("another warning")


def test_damaged_tokens_and_vocabularies_in_the_cache_are_made_again(
    command, corpus, tmp_path, monkeypatch
):
    monkeypatch.setenv("ATTN_JAX_CACHE", str(tmp_path))
    arguments = ("prepare", "demo", f"data.path={corpus}", "data.test=none")
    packed = command(*arguments)[1].splitlines()[-1]
    for path in [*tmp_path.glob("vocabularies/*"), *tmp_path.glob("tokens/*/*.offsets")]:
        os.truncate(path, 40)
    said = command(*arguments)[1]
    assert "is damaged, and is made again" in said
    assert said.splitlines()[-1] == packed


def test_a_cache_that_cannot_be_written_names_the_cure(command, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_JAX_CACHE", str(write_lines(tmp_path / "file", []) / "cache"))
    said = command("train", "demo", *TINY, "--out", tmp_path / "run", status=2)[1]
    assert "Set ATTN_JAX_CACHE" in said
    assert "Training a" not in said
