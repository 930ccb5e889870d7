import subprocess
import sys
from pathlib import Path


def test_inputs_sharded_by_length_stay_so_and_give_the_results_of_one_device(request):
    command = [sys.executable, "-m", "tests.ops.on_devices"]
    command += ["--long"] * request.config.getoption("--long")
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
