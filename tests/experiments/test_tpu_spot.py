"""`experiments/tpu-spot.sh` against `fake_cloud.py`. No real gcloud is on its PATH."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SCRIPT = HERE.parents[1] / "experiments" / "tpu-spot.sh"
REAL = ("bash", "git", "tar", "flock", "setsid", "nohup", "awk", "sed", "grep", "cksum", "cut")
REAL += ("cat", "tail", "mkdir", "mktemp", "rm")
COMMAND = ("z", "v5litepod-8", "gs://b/run", "mine.toml")
FINISH, WARNING = [0, 0], "MAY STILL BE RUNNING"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, REAL)), reason="the fake hosts need Linux's flock and setsid"
)


class Cloud:
    def __init__(self, folder):
        self.folder, self.clone, tools = folder, folder / "a clone", folder / "bin"
        tools.mkdir()
        for name in REAL:
            (tools / name).symlink_to(shutil.which(name))
        (tools / "sleep").symlink_to(shutil.which("true"))
        shutil.copy(HERE / "fake_cloud.py", tools)
        for name in ("gcloud", "python3", "pip", "attn-jax"):
            code = f"import sys, fake_cloud; sys.exit(fake_cloud.main({name!r}, *sys.argv[1:]))"
            python = f'PYTHONPATH="{tools}" exec "{sys.executable}" -S -P'
            (tools / name).write_text(f'#!/bin/sh\n{python} -c "{code}" "$@"\n')
            (tools / name).chmod(0o755)
        self.environment = {"PATH": str(tools), "HOME": str(folder), "FAKE_CLOUD": str(folder)}
        self.clone.mkdir()
        for name in ("pyproject.toml", "mine.toml"):
            (self.clone / name).write_text("committed")
        for command in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m a"):
            self._start("git", *command.split()).check_returncode()
        (folder / "state.json").write_text('{"slice": null}')

    def _start(self, *command, **variables):
        environment = self.environment | variables
        return subprocess.run(
            command, cwd=self.clone, env=environment, capture_output=True, text=True, timeout=300
        )

    def run(self, *events, command=COMMAND, status=0, variables=None, **faults):
        """`events` befall a slice, one a minute: a list is how each host's training ends.

        `faults` say how the first calls of a gcloud command go, or which step is `broken`.
        """
        state = {"slice": self.slice, "events": events} | faults
        (self.folder / "state.json").write_text(json.dumps(state))
        noted = ("bash", "-c", 'echo $$ >~/script.pid && exec "$@"', "-")
        # Tests that run in a shell's background ignore Ctrl-C, and the script would inherit that.
        interruptible = (shutil.which("env"), "--default-signal=INT")
        done = self._start(*interruptible, *noted, SCRIPT, *command, **variables or {})
        said = done.stdout + done.stderr
        assert done.returncode == status, said
        assert "Traceback" not in said
        assert "unrecognized" not in said
        assert "ALREADY_EXISTS" not in said
        assert bool(self.slice) == ("gcloud compute tpus tpu-vm delete attn-jax-" in said), said
        return said

    @property
    def slice(self):
        return json.loads((self.folder / "state.json").read_text())["slice"]

    def notes(self, name):
        path = self.folder / f"{name}.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def count(self, verb):
        return sum(call[0] == verb for call in self.notes("calls"))

    def steps(self):
        """What `attn-jax` was asked to do, which must be the same on both hosts."""
        assert self.notes("w0") == self.notes("w1")
        return [call[1] for call in self.notes("w0") if call[0] == "attn-jax"]


@pytest.fixture
def cloud(tmp_path):
    yield Cloud(tmp_path)
    for held in tmp_path.glob("hosts/*/held"):
        with contextlib.suppress(FileNotFoundError):
            held.with_name("ending").write_text("killed")
            held.unlink()


def test_it_makes_a_slice_installs_checks_trains_and_deletes_it(cloud):
    overrides = ["a=two  words", "b='\"$(touch x)`touch x`;*", "c=~/é\n\\", "", "--d=%USER%"]
    (cloud.clone / "mine.toml").write_text("edited")
    (cloud.clone / "untracked").touch()
    said = cloud.run("nothing", [0, None], [None, 0], command=[*COMMAND, *overrides])
    assert "[running] w1: the words of train" in said
    assert cloud.notes("w1")[2:] == [
        ["pip", "install", "--quiet", ".[tpu,tfds]"],
        ["attn-jax", "check", "--out", "gs://b/run-check"],
        ["attn-jax", "train", "mine.toml", "--out", "gs://b/run", *overrides],
    ]
    assert cloud.steps() == ["check", "train"]
    data, config, files = cloud.notes("seen")[0]
    assert (data, config, "untracked" in files) == ("gs://b/tfds", "edited", False)
    (flags,) = (flags for verb, flags in cloud.notes("calls") if verb == "create")
    assert {"spot", "autocheckpoint-enabled"} < flags.keys()
    assert flags["version"] == "v2-alpha-tpuv5-lite"
    assert cloud.slice is None


@pytest.mark.parametrize(
    "events",
    [
        ["PREEMPTED"],
        ["TERMINATED"],
        ["vanish"],
        [[134, 1], "nothing", "nothing", "PREEMPTED"],  # the crash is seen before its cause
        [[143, 143]],  # maintenance, with a warning
        [["killed", 1]],  # and without
    ],
    ids=str,
)
def test_a_slice_that_google_stops_is_made_again(cloud, events):
    cloud.run(*events, FINISH)
    assert (cloud.count("create"), cloud.steps(), cloud.slice) == (2, ["check", "train"] * 2, None)


def test_it_stops_making_slices_at_the_limit(cloud):
    said = cloud.run("PREEMPTED", "PREEMPTED", variables={"MAX_SLICES": "2"}, status=2)
    assert "MAX_SLICES" in said
    assert (cloud.count("create"), cloud.slice) == (2, None)


@pytest.mark.parametrize(
    ("step", "steps"), [("install", []), ("check", ["check"]), ("train", ["check", "train"])]
)
def test_a_users_failure_shows_the_log_and_ends_the_bill(cloud, step, steps):
    said = cloud.run([None, 2], broken=step, status=1)  # in training, the other host hangs
    assert f"\nw1: the words of {step}" in said
    assert (cloud.count("create"), cloud.steps(), cloud.slice) == (1, steps, None)


def test_it_waits_for_capacity(cloud):
    os.utime(cloud.clone / "mine.toml", (0, 0))  # touched, with no edit to send
    cloud.run(FINISH, create=["capacity", "offline", "capacity"], variables={"MAX_SLICES": "1"})
    assert cloud.count("create") == 4


@pytest.mark.parametrize(
    ("verb", "fault", "words"),
    [("create", "permission", "DENIED"), ("create", "quota", "Quota"), ("list", "permission", "")],
)
def test_other_refusals_are_not_retried(cloud, verb, fault, words):
    assert words in cloud.run(status=2, **{verb: [fault]})
    assert cloud.count(verb) == 1


def test_dropped_connections_neither_kill_nor_double_the_run(cloud):
    cloud.run(
        *["offline"] * 12,
        *("REPAIRING", "READY", [0, None], "nothing", [None, 0]),
        create=["dropped"],
        scp=["offline"],
        ssh=["half", "dropped", "offline", "half"],
        delete=["offline"],
    )
    assert (cloud.count("create"), cloud.steps(), cloud.slice) == (1, ["check", "train"], None)


def test_one_finished_host_does_not_speak_for_one_that_cannot_be_reached(cloud):
    cloud.run([0, 2], ssh=[None, "half"], status=1)


def test_after_ctrl_c_only_the_same_command_takes_the_slice_up(cloud):
    assert WARNING in cloud.run("interrupt", status=130)
    assert "did not make it" in cloud.run("PREEMPTED", command=[*COMMAND, "a=1"], status=2)
    assert cloud.count("delete") == 0


def test_the_same_command_follows_a_run_that_went_on_alone(cloud):
    cloud.run("interrupt", status=130)
    cloud.run("nothing", FINISH)
    assert (cloud.count("create"), cloud.steps(), cloud.slice) == (1, ["check", "train"], None)


def test_a_new_slice_that_cannot_be_reached_is_deleted(cloud):
    cloud.run(scp=["permission"] * 20, status=1)
    assert (cloud.count("create"), cloud.slice) == (1, None)


@pytest.mark.parametrize(("events", "verb"), [([], "ssh"), ([FINISH], "delete")])
@pytest.mark.long
def test_a_slice_that_is_left_behind_is_announced(cloud, events, verb):
    faults = [None] * (verb == "ssh") + ["permission"] * 20
    assert WARNING in cloud.run(*events, status=1, **{verb: faults})


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (COMMAND[:3], "usage"),
        (("z", "v5e-8", "gs://b/run", "base"), "v5litepod-16"),
        (("z", "v4-8", "runs/a", "base"), "gs://BUCKET/RUN"),
        (("z", "v4-8", "gs://b/", "base"), "gs://BUCKET/RUN"),
        (("z", "v4-8", "gs://b/run", "new.toml"), "git add"),
    ],
)
def test_a_mistake_in_the_command_costs_nothing(cloud, command, words):
    (cloud.clone / "new.toml").touch()
    assert words in cloud.run(command=command, status=2)
    assert not cloud.notes("calls")
