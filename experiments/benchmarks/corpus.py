"""How long `attn-jax prepare` takes over a large corpus, and in how much memory.

    python -m experiments.benchmarks.corpus TEXT

The corpus is made of TEXT's paragraphs, drawn at random into documents: gzipped JSON Lines, 10 MB of
text a file. The vocabulary is trained once, on the smallest. The largest is killed on the way, and
started again.
"""

import argparse
import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from attn_jax.data.files.text import read_lines
from experiments.benchmarks import common

_SHARD = 10**7
_MEASURED = """
import sys
from attn_jax.cli import main
from experiments.benchmarks import common
if status := main(sys.argv[1:]):
    sys.exit(status)
print(common.peak_megabytes())
"""


def write_shard(path: Path, paragraphs: list[str], seed: int) -> None:
    rng, size = random.Random(seed), 0
    with gzip.open(path, "wt", compresslevel=1) as file:
        while size < _SHARD:
            size += len(text := "\n".join(rng.choices(paragraphs, k=rng.randint(1, 10))))
            print(json.dumps({"text": text}), file=file)


def prepare(
    cache: Path, preset: str, *keys: str, kill_after: float | None = None
) -> dict[str, float]:
    command = [sys.executable, "-c", _MEASURED, "prepare", preset, *keys]
    environment, start = common.ENVIRONMENT | {"ATTN_JAX_CACHE": str(cache)}, time.perf_counter()
    try:
        peak = int(subprocess.check_output(command, env=environment, timeout=kill_after))
    except subprocess.TimeoutExpired:
        return {"killed_after_seconds": round(time.perf_counter() - start, 1)}
    return {"seconds": round(time.perf_counter() - start, 1), "peak_megabytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--megabytes", type=int, nargs=2, default=[100, 1000])
    arguments, results = parser.parse_args(), {}
    paragraphs = [line.strip() for line in read_lines(arguments.text) if len(line) > 100]
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "text")).mkdir()
        cache, keys = Path(name, "cache"), [f"data.path={folder}/*.jsonl.gz"]
        for megabytes in arguments.megabytes:
            for n in range(len(list(folder.iterdir())), megabytes * 10**6 // _SHARD):
                write_shard(folder / f"{n:04}.jsonl.gz", paragraphs, n)
            if not results:
                results[f"{megabytes} MB, with the vocabulary"] = prepare(cache, "t5-base", *keys)
                keys += [f"tokenizer.path={next(cache.glob('vocabularies/*.model'))}"]
                shutil.rmtree(cache / "tokens")
            else:
                results[f"{megabytes} MB, killed"] = prepare(cache, "t5-base", *keys, kill_after=20)
            results[f"{megabytes} MB"] = prepare(cache, "t5-base", *keys)
            results[f"{megabytes} MB, again"] = prepare(cache, "t5-base", *keys)
    common.report(results, "sentencepiece")


if __name__ == "__main__":
    main()
