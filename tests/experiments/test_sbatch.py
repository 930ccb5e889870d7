"""`experiments/train.sbatch`, with stand-ins for Slurm's commands and no real ones on its PATH."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "experiments" / "train.sbatch"
TOOLS = {
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
    "attn-jax": 'printf "%s\\n" attn-jax "$@"; exit "$STATUS"',
    "scontrol": 'printf "%s\\n" scontrol "$@"',
}


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [
        (0, 0, False),
        (2, 0, False),
        (137, 0, False),
        (143, 0, True),
        (143, 49, True),
        (143, 50, False),
    ],
)
def test_only_a_run_that_saved_on_the_warning_is_requeued(tmp_path, status, restarts, requeued):
    for name, code in TOOLS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "STATUS": str(status)}
    environment |= {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {}
    arguments = ["base", "--out", "a run", "data.prefix=$x *"]
    done = subprocess.run(
        [shutil.which("bash"), SCRIPT, *arguments], env=environment, capture_output=True, text=True
    )
    expected = ["attn-jax", "train", *arguments, *["scontrol", "requeue", "7"] * requeued]
    assert (done.returncode, done.stdout.splitlines(), done.stderr) == (status, expected, "")


def test_the_tasks_are_warned_and_the_log_outlives_a_restart():
    # sbatch reads no directive after the first command.
    header = re.split(r"^[^#\n]", SCRIPT.read_text(), maxsplit=1, flags=re.MULTILINE)[0]
    options = re.findall(r"^#SBATCH (\S+)$", header, flags=re.MULTILINE)
    assert {"--signal=TERM@300", "--requeue", "--open-mode=append"} <= set(options)
