"""Times data preparation and loading at WMT scale, on pairs made by recombining real lines.

    python -m experiments.benchmarks.data FOLDER --pairs 450000 4500000

FOLDER holds Multi30k. Each pair joins one to three of its pairs, which gives WMT's mean length.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from experiments.benchmarks import common


def write_corpus(source: Path, folder: Path, count: int) -> None:
    from attn_jax.config import DataConfig
    from attn_jax.data.examples import PAIRS

    pairs, rng = list(PAIRS.open(DataConfig(path=str(source)), "train")), np.random.default_rng(0)
    picks, sizes = rng.integers(len(pairs), size=(count, 3)), rng.integers(1, 4, count)
    for side, language in enumerate(("en", "de")):
        with (folder / f"train.{language}").open("w", encoding="utf-8") as file:
            for row, size in zip(picks, sizes, strict=True):
                file.write(" ".join([pairs[index][side] for index in row[:size].tolist()]) + "\n")


def start(folder: str, launched: float) -> None:
    """What a run of `base` does up to its first batch, and then its loader alone, on one core."""
    import attn_jax as aj
    from attn_jax.tasks.mixture import Mixture

    mixture = Mixture(aj.load_config("base", f"data.path={folder}", "train.validate_every=0"))
    mixture = mixture.prepared(mixture.make_tokenizer())
    task, rows = mixture.tasks["translation"], np.arange(100)
    task.batch(rows)
    seconds, peak = time.time() - launched, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    began = time.perf_counter()
    tokens = sum(int(task.count_tokens(task.batch(rows + 100 * step))) for step in range(1, 1001))
    figures = {
        "seconds_to_first_batch": round(seconds, 1),
        "peak_megabytes": peak // 1024,
        "target_tokens_per_second": round(tokens / (time.perf_counter() - began), -4),
        "rows_full": round(task.packed[0].packing.fullness, 3),
    }
    print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    arguments, results = parser.parse_args(), {}
    for count in arguments.pairs:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(arguments.multi30k, Path(folder), count)
            for name in ("first start", "second start"):
                call = f"from experiments.benchmarks.data import start; start({folder!r}, {time.time()})"
                environment = common.ENVIRONMENT | {"ATTN_JAX_CACHE": f"{folder}/cache"}
                output = subprocess.check_output([sys.executable, "-c", call], env=environment)
                results[f"{count} pairs, {name}"] = json.loads(output)
    common.report(results, "sentencepiece")


if __name__ == "__main__":
    main()
