"""Times `attn-jax translate` on a file and on ten times as many lines, with its peak memory.

    python -m experiments.benchmarks.streaming MODEL FILE

The longer input is the shorter one ten times over, so that both need the same compiled programs.
Times are of the whole command, with a warm compilation cache.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from attn_jax.data.files.text import read_lines
from experiments.benchmarks import common


def translate(model: str, lines: list[str], beam: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "source"
        source.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        command = ["attn_jax", "translate", model, "--input", str(source), "--beam", str(beam)]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE)
        written = sum(1 for _ in process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
        if status or written != len(lines):
            raise SystemExit(f"translate wrote {written} of {len(lines)} lines.")
        seconds = round(time.perf_counter() - start, 1)
        return {"seconds": seconds, "peak_megabytes": usage.ru_maxrss // 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--lines", type=int, default=4096)
    parser.add_argument("--beam", type=int, default=1)
    arguments = parser.parse_args()
    few = arguments.lines
    lines = 10 * random.Random(0).choices(list(read_lines(arguments.file)), k=few)
    translate(arguments.model, lines[:few], arguments.beam)
    common.report(
        {
            f"{n} lines": translate(arguments.model, lines[:n], arguments.beam)
            for n in (few, 10 * few)
        }
    )


if __name__ == "__main__":
    main()
