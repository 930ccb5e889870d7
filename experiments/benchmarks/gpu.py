"""Everything that we want to know of a GPU, in ten minutes at most.

    python -m experiments.benchmarks.gpu DATA

DATA is a folder with Multi30k's `train` and `val`, compressed. Each stage has a share of the time
that is left, and is ended if it overruns. With --small, the same stages take toy sizes, for a CPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from experiments.benchmarks import common

SHARES = {"check": 4, "base": 7, "bert-base": 5, "attention": 2, "decoding": 2}
_TOY_MODEL = ("model.d_model=32", "model.d_ff=64", "model.heads=2", "model.encoder_layers=1")


def commands(data: Path, model: str, small: bool) -> dict[str, list[str]]:
    def training(preset: str, vocabulary: int, tokens: int, *settings: str) -> list[str]:
        # Multi30k cannot fill the real vocabulary, so the model gets its size by hand.
        sizes = ["tokenizer.size=8000", f"model.vocab_size={8000 if small else vocabulary}"]
        sizes += [f"train.batch_tokens={512 if small else tokens}", *_TOY_MODEL * small]
        timing = [
            "--rounds=3",
            "--lines=3",
            f"--log-every={2 if small else 10}",
            "--peers=compiled",
        ]
        return ["experiments.benchmarks.training", preset, *settings, *sizes, *timing]

    shallow = ["model.decoder_layers=1"] * small
    text = f"data.path={data / 'train.en.gz'}", "task.next_sentence=false"
    return {
        "check": ["attn_jax", "check"],
        "base": training("base", 37000, 24576, f"data.path={data}", *shallow),
        "bert-base": training("bert-base", 30522, 16384, *text),
        "attention": [
            *("experiments.benchmarks.attention", "--peer=flex", "--rounds=2"),
            *("--kinds", "causal-alibi", *["causal"] * (not small)),
            *("--backends", "pallas", "cudnn", f"--lengths={256 if small else 4096}"),
        ],
        "decoding": [
            *("experiments.benchmarks.decoding", model, str(data / "val.en.gz")),
            *("--prefix=translate English to German: ", "--peers=transformers", "--beams=1"),
            *("--rounds=2", f"--sentences={8 if small else 1014}"),
        ],
    }


def outcome(command: list[str], seconds: float) -> str:
    environment = common.ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": _first_card()}
    process = subprocess.Popen(
        [sys.executable, "-m", *command], env=environment, start_new_session=True
    )
    try:
        return "failed" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:  # with its contestants, which may be frozen
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _first_card() -> str:
    """The peers use one card, so we do too."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument(
        "--model", default="google-t5/t5-small", help="to decode with; or its folder"
    )
    parser.add_argument("--minutes", type=float, default=9.75)
    parser.add_argument("--only", nargs="+", default=list(SHARES), choices=SHARES)
    parser.add_argument("--small", action="store_true")
    arguments, outcomes = parser.parse_args(), {}
    stages = commands(arguments.data, arguments.model, arguments.small)
    end = time.monotonic() + 60 * arguments.minutes
    for place, name in enumerate(arguments.only):
        start, share = time.monotonic(), SHARES[name] / sum(map(SHARES.get, arguments.only[place:]))
        print(f"## {name}", flush=True)
        outcomes[name] = outcome(stages[name], share * (end - start))
        print(f"## {name}: {outcomes[name]} after {time.monotonic() - start:.0f} s", flush=True)
    print(json.dumps(outcomes))
    return int(set(outcomes.values()) != {"done"})


if __name__ == "__main__":
    sys.exit(main())
