"""Times training and decoding against another checkout of attn-jax, and compares their results.

    python -m experiments.benchmarks.release CHECKOUT experiments/benchmarks/tiny.toml \\
        --model runs/m30k --input DATA/val.en.gz data.path=DATA

The two take turns, each in its own process. The model must be one that both can open.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments.benchmarks import common
from experiments.benchmarks.training import Contestant

_DECODING = """
import gzip, json, sys, time
import attn_jax as aj
model = aj.load(sys.argv[1])
opener = gzip.open if sys.argv[2].endswith(".gz") else open
texts = opener(sys.argv[2], "rt").read().splitlines()[:512]
for beam in map(int, sys.stdin):
    start = time.perf_counter()
    found = model.translate(texts, beam=beam, split_sentences=False)
    print(json.dumps([len(texts) / (time.perf_counter() - start), found]), flush=True)
"""


def training(checkouts: dict[str, Path], config: str, overrides: list[str], rounds: int) -> dict:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        each = {}
        for name, checkout in checkouts.items():
            (out := Path(folder) / name).mkdir()
            quiet = ["train.log_every=1", "train.validate_every=0", "train.checkpoint_every=100000"]
            command = [
                "attn_jax",
                "train",
                Path(config).resolve(),
                "--out",
                out,
                *overrides,
                *quiet,
            ]
            contestant = Contestant(command, out / "metrics.jsonl", checkout)
            each[name] = stack.enter_context(contextlib.closing(contestant))
            contestant.run(4)
        for _ in range(rounds):
            for contestant in each.values():
                contestant.time(8)
        losses = zip(*([line["loss"] for line in c.lines()] for c in each.values()), strict=False)
        return {
            "ours_over_it": common.ratios(each["ours"].rates, each["theirs"].rates),
            "largest_difference_in_loss": max(abs(ours - theirs) for ours, theirs in losses),
        }


def decoding(checkouts: dict[str, Path], model: str, texts: str, rounds: int) -> dict:
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", _DECODING, Path(model).resolve(), Path(texts).resolve()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    command, cwd=root, env=common.ENVIRONMENT | {"PYTHONPATH": ""}, **pipes
                )
            )
            for root in checkouts.values()
        ]

        def job(process: subprocess.Popen, beam: int) -> list:
            print(beam, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        results = {}
        for beam in (1, 4):
            _, *turns = ([job(process, beam) for process in processes] for _ in range(1 + rounds))
            ours, theirs = zip(*turns, strict=True)
            results[f"beam {beam}"] = {
                "ours_over_it": common.ratios([r for r, _ in ours], [r for r, _ in theirs]),
                "same_texts": ours[0][1] == theirs[0][1],
            }
        return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", required=True)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_intermixed_args()
    both = {"ours": common.ROOT, "theirs": given.checkout.resolve()}
    common.report(
        {"training": training(both, given.config, given.overrides, given.rounds)}
        | decoding(both, given.model, given.input, given.rounds)
    )
