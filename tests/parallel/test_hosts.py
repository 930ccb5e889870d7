import json
import signal
import socket
import time

import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.parallel import hosts
from tests.helpers import TINY, finish, generated, log_of, losses_of, start


def together(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ("--coordinator", address, "--num-processes", 2, "--process-id")
    return [start(*arguments, *flags, number, devices=2) for number in (0, 1)]


def test_two_hosts_train_validate_stop_together_and_hand_over_to_one(tmp_path, corpus):
    run = (
        *TINY,
        f"data.path={corpus}",
        "optimizer.schedule=paper",
        "train.validate_every=6",
        "train.checkpoint_every=6",
    )
    first, second = together(
        "train", "demo", "--out", tmp_path / "two", *run, "mesh.fsdp=4", "train.steps=100000"
    )
    try:
        while not (tmp_path / "two" / "checkpoints" / "6").exists() and first.poll() is None:
            time.sleep(0.02)
        second.send_signal(signal.SIGTERM)
        assert "Stopped and saved" in finish(first, 143)[1]
        assert "step" not in finish(second, 143)[1]
    finally:
        first.kill(), second.kill()

    end = log_of(tmp_path / "two")[-1]["step"] + 6
    for name in ("two", "one"):
        aj.train(aj.load_config("demo", *run, f"train.steps={end}"), tmp_path / name)
    assert_allclose(losses_of(tmp_path / "two"), losses_of(tmp_path / "one"), rtol=0, atol=1e-4)
    two, one = (
        [line["val_loss"] for line in log_of(tmp_path / name) if "val_loss" in line]
        for name in ("two", "one")
    )
    assert_allclose(two, one, atol=1e-4)


def test_two_hosts_count_every_sentence_once(trained_run, translator, corpus):
    files = ("--source", corpus / "val.en", "--reference", corpus / "val.de")
    first, second = together("evaluate", trained_run, *files, "--json", "--beam", 1)
    printed = [
        [line for line in finish(p)[0].splitlines() if line.startswith("{")]
        for p in (first, second)
    ]
    assert printed[1] == []
    expected = translator.evaluate(*zip(*generated("val", 11), strict=True), beam=1)
    scores = json.loads(printed[0][0])
    for name in ("bleu", "perplexity", "sentences"):
        assert scores[name] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"JAX_PLATFORMS": "", "TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"JAX_PLATFORMS": "", "TPU_WORKER_HOSTNAMES": "a,b"}, True),
    ],
)
def test_only_a_cluster_is_joined(monkeypatch, variables, expected):
    joined = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: joined.append(True))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    hosts.connect()
    assert bool(joined) == expected
