"""Times `attn-jax train` against PyTorch, eager and compiled, in real target tokens a second.

    python -m experiments.benchmarks.training experiments/benchmarks/tiny.toml data.path=FOLDER

All loops run whole, each in its own process. They take turns: while one is timed, the others are
frozen with SIGSTOP.
"""

import argparse
import contextlib
import dataclasses
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import attn_jax as aj
from attn_jax.config.loading import dumps
from attn_jax.parallel import make_mesh
from attn_jax.planning.flops import model_flops
from attn_jax.tasks.encoder.masked_lm import MaskedLM
from attn_jax.tasks.mixture import Mixture
from attn_jax.training.optimizer import learning_rate
from experiments.benchmarks import common

_WARM_UP_LINES = 4
_NEVER = 10**9


class Contestant:
    def __init__(self, command: list[object], metrics: Path, root: Path = common.ROOT) -> None:
        self.metrics, self.errors = metrics, metrics.parent.with_suffix(".log")
        self.rates: list[float] = []
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *map(str, command)],
                env=common.ENVIRONMENT | {"PYTHONPATH": str(root), "PYTHONSAFEPATH": "1"},
                stderr=errors,
            )

    def lines(self) -> list[dict]:
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def run(self, count: int) -> list[dict]:
        """Lets it write so many more lines."""
        before = len(self.lines())
        self.process.send_signal(signal.SIGCONT)
        while len(lines := self.lines()) < before + count:
            if self.process.poll() is not None:
                raise SystemExit(self.errors.read_text())
            time.sleep(0.1)
        self.process.send_signal(signal.SIGSTOP)
        return lines[before:]

    def time(self, count: int) -> None:
        # The first line's interval holds the pause.
        first, *_, last = self.run(count + 1)
        tokens = last["target_tokens"] - first["target_tokens"]
        self.rates.append(tokens / (last["seconds"] - first["seconds"]))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def prepare(config: aj.Config, folder: Path) -> int:
    """Gives the peer our tokens, first weights and learning rates. Returns the FLOPs of a step."""
    mixture = Mixture(config)
    mixture = mixture.prepared(tokenizer := mixture.make_tokenizer())
    config, (task,) = mixture.config, mixture.tasks.values()
    data = {"learning_rates": learning_rate(config, np.arange(1.0, 5000), config.train.steps, 0.0)}
    if isinstance(task, MaskedLM):
        data |= {"ids": task.text.lines.ids, "mask": tokenizer.mask}
    else:
        data |= jax.jit(mixture.random_weights)(jax.random.key(config.train.seed))
        data["start"] = tokenizer.start
        for name, side in zip(("source", "target"), task.packed[0].sides, strict=True):
            data |= {f"{name}_ids": side.ids, f"{name}_lengths": side.lengths}
    np.savez(folder / "data.npz", **data)
    (folder / "config.toml").write_text(dumps(config))
    return model_flops(mixture, make_mesh(config.mesh, config.model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lines", type=int, default=8, help="log lines to time in a round")
    parser.add_argument("--log-every", type=int, default=1, help="raise it on an accelerator")
    parser.add_argument("--peers", nargs="+", default=["eager", "compiled"])
    arguments = parser.parse_args()
    config = aj.load_config(arguments.config, *arguments.overrides)
    quiet = {"validate_every": 0, "checkpoint_every": _NEVER, "log_every": arguments.log_every}
    train = dataclasses.replace(
        config.train, steps=config.train.steps or 5000, minutes=None, **quiet
    )

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, contestants = Path(name), {}
        flops = prepare(dataclasses.replace(config, train=train), folder)
        for name in ("ours", *arguments.peers):
            metrics = folder / name / "metrics.jsonl"
            metrics.parent.mkdir()
            command = ["experiments.benchmarks.torch_training", folder, metrics]
            if name == "ours":
                command = ["attn_jax", "train", folder / "config.toml", "--out", metrics.parent]
            contestant = Contestant(command + ["--compile"] * (name == "compiled"), metrics)
            contestants[name] = stack.enter_context(contextlib.closing(contestant))
            contestant.run(_WARM_UP_LINES)
        for _ in range(arguments.rounds):
            for contestant in contestants.values():
                contestant.time(arguments.lines)

        ours, limit, results = contestants["ours"], common.matmul_rate(), {}
        count = min(len(contestant.lines()) for contestant in contestants.values())
        for name, contestant in contestants.items():
            losses = np.array_split([line["loss"] for line in contestant.lines()[:count]], 5)
            results[name] = {
                "tokens_per_second": common.spread(contestant.rates),
                "ours_over_it": common.ratios(ours.rates, contestant.rates),
                "peak_megabytes": common.peak_megabytes(contestant.process.pid),
                "loss_by_fifths": [round(part.mean(), 2) for part in losses],
            }
        last = ours.lines()[-1]
        achieved = flops * statistics.median(ours.rates) * last["step"] / last["target_tokens"]
        results["matmul"] = {"gflops": round(limit / 1e9), "our_share": round(achieved / limit, 2)}
        if "estimated_seconds_per_step" in last:
            lines = ours.lines()[_WARM_UP_LINES:]
            for name in ("seconds_per_step", "estimated_seconds_per_step", "flop_utilisation"):
                results["ours"][name] = statistics.median(line[name] for line in lines)
        common.report(results | {"steps": count * arguments.log_every}, "torch")


if __name__ == "__main__":
    main()
