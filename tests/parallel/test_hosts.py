import json
import socket

import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from tests.helpers import TINY, finish, generated, log_of, losses_of, start

# At the line of step 6, so that it is in step 7's report, which is read after step 9.
SIGNALLING = """
import signal
from attn_jax.training.display import Display
Display.show = lambda self, line: line["step"] == 6 and signal.raise_signal(signal.SIGTERM)
"""


def together(*arguments, second_runs=""):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ("--coordinator", address, "--num-processes", 2, "--process-id")
    return [
        start(*arguments, *flags, number, devices=2, before=second_runs * number)
        for number in (0, 1)
    ]


@pytest.mark.long
def test_two_hosts_train_validate_stop_together_and_hand_over_to_one(tmp_path, corpus):
    run = (
        *TINY,
        f"data.path={corpus}",
        "optimizer.schedule=paper",
        "train.validate_every=6",
        "train.checkpoint_every=6",
    )
    first, second = together(
        "train",
        "demo",
        "--out",
        tmp_path / "two",
        *run,
        "mesh.fsdp=4",
        "train.steps=100000",
        second_runs=SIGNALLING,
    )
    try:
        assert "Stopped and saved at step 9" in finish(first, 143)[1]
        assert "step" not in finish(second, 143)[1]
    finally:
        first.kill(), second.kill()

    for name in ("two", "one"):
        aj.train(aj.load_config("demo", *run, "train.steps=14"), tmp_path / name)
    assert_allclose(losses_of(tmp_path / "two"), losses_of(tmp_path / "one"), rtol=0, atol=1e-4)
    two, one = (
        [line["val_loss"] for line in log_of(tmp_path / name) if "val_loss" in line]
        for name in ("two", "one")
    )
    assert len(two) == 3
    assert_allclose(two, one, atol=1e-4)


@pytest.mark.long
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


@pytest.mark.long
def test_check_runs_on_every_host_and_names_the_one_that_fails(tmp_path):
    broken = "from attn_jax.runner.checks import kernels; kernels.reference = lambda: 1 / 0"
    first, second = together("check", "--out", tmp_path, "--json", second_runs=broken)
    printed = [finish(process, 1)[0] for process in (first, second)]
    assert "{" not in printed[1]
    result = json.loads(printed[0][printed[0].index("{") :])
    assert result["environment"]["devices"] == "4 cpu of 2 processes"
    assert {c["name"]: c["detail"] for c in result["checks"] if not c["passed"]} == {
        "attention: reference": "on host 1: ZeroDivisionError: division by zero"
    }
    assert not any(tmp_path.iterdir())
