"""Times the commands from their start to a first result, with a cold and a warm compilation cache.

    python -m experiments.benchmarks.startup RUN

RUN is a finished translation run whose data is still in place. It is copied, and left as it is.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.benchmarks import common

COMMAND = [sys.executable, "-m", "attn_jax"]


def seconds_to_a_line(
    arguments: list[object], environment: dict[str, str], start_of_line: str
) -> float:
    start, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment, text=True, stderr=subprocess.STDOUT, **pipes
    ) as process:
        print("A dog runs on the beach.", file=process.stdin, flush=True)
        next(line for line in process.stdout if line.startswith(start_of_line))
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, results = parser.parse_args(), {}
    last = json.loads((arguments.run / "metrics.jsonl").read_text().splitlines()[-1])
    with tempfile.TemporaryDirectory() as folder:
        run = shutil.copytree(arguments.run, Path(folder) / "run")
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
        longer = [f"train.steps={last['step'] + 100}", "train.log_every=1"]
        cases = {
            "translate one line": (["translate", arguments.run], ""),
            "resume, to the first step's report": (
                ["train", run / "config.toml", "--out", run, *longer],
                "step ",
            ),
        }
        for name, (command, line) in cases.items():
            cold, *warm = (
                seconds_to_a_line(command, environment, line) for _ in range(1 + arguments.rounds)
            )
            results[name] = {"cold_seconds": round(cold, 1), "warm_seconds": common.spread(warm)}
    common.report(results)


if __name__ == "__main__":
    main()
