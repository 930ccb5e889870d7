import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

import attn_jax as aj
from tests.helpers import TINY, assert_same_weights, finish, losses_of, start, tiny


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.long
def test_kills_at_random_moments_change_no_bit(tmp_path):
    kills, rng = 20, random.Random(0)
    # The rate does not depend on the run's length, so that no kill can come after the end.
    run = (*TINY, "optimizer.schedule=paper", "train.log_every=5", "train.checkpoint_every=7")
    command, folder = ("train", "demo", *run, "--out"), tmp_path / "killed"

    def names(pattern):
        return {path.name for path in folder.glob(f"checkpoints/{pattern}")}

    def is_frozen_in_a_save():
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        return names("*tmp*") or process.send_signal(signal.SIGCONT)

    for kill in range(kills):
        before, process = names("*"), start(*command, folder, "train.steps=1000000")
        try:
            if kill % 5 == 4:
                time.sleep(rng.uniform(0, 5))  # while it starts up
            else:
                wait_for(lambda before=before: names("*[0-9]") - before, process)
                time.sleep(rng.uniform(0, 0.1))
                if kill % 2 == 0:
                    wait_for(is_frozen_in_a_save, process)
        finally:
            process.kill()
        finish(process, -signal.SIGKILL)
    length = f"train.steps={max(map(int, names('*[0-9]'))) + 20}"
    assert "Resuming" in finish(start(*command, folder, length))[1]
    finish(start(*command, tmp_path / "whole", length))
    assert_same_weights(folder, tmp_path / "whole")
    assert losses_of(folder) == losses_of(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_run_goes_on_exactly(tmp_path, tiny_run, monkeypatch, number):
    def signalling(self, line):
        signal.raise_signal(number)
        monkeypatch.undo()

    monkeypatch.setattr("attn_jax.training.display.Display.show", signalling)
    stopped = aj.train(tiny("train.checkpoint_every=100"), tmp_path)
    assert (stopped.stopped_by, stopped.step) == (number, 7)
    assert aj.train(tiny(), tmp_path).stopped_by == 0
    assert_same_weights(tmp_path, tiny_run)
    assert losses_of(tmp_path) == losses_of(tiny_run)


@pytest.mark.long
def test_a_failed_write_leaves_the_previous_checkpoint(tmp_path, tiny_run):
    """A limit on the size of files stands in for a full disk."""
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))"
    script = f"{limit}; import attn_jax.__main__ as m; raise SystemExit(m.main())"
    command = [
        sys.executable,
        "-B",  # or the limit would cut Python's own cached bytecode short
        "-c",
        script,
        "train",
        "demo",
        "--out",
        folder,
        *TINY,
        "train.steps=30",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2, result.stderr
    assert "Could not write a checkpoint" in result.stderr
    assert not list(folder.glob("checkpoints/*tmp*"))
    assert (
        aj.load(folder).model.embedding.table[...] == aj.load(tiny_run).model.embedding.table[...]
    ).all()
    assert aj.train(tiny("train.steps=14"), folder).step == 14
