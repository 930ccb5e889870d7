"""Times `attn-jax train` against the same T5 or GPT-2 in Transformers, in target tokens a second.

    python -m experiments.benchmarks.generative t5-tiny data.path=TEXT

The peer is our model's export, with the same dropout, fused AdamW and clipping. It gets our rows
ready-made, and no mask between documents, both of which spare it work. They take turns.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmarks import common

_STEPS, _EVERY = 200, 5


def prepare(config: Any, folder: Path) -> None:
    import jax

    import attn_jax as aj
    from attn_jax.config.loading import dumps
    from attn_jax.tasks.mixture import Mixture

    mixture = Mixture(config)
    mixture = mixture.prepared(tokenizer := mixture.make_tokenizer())
    weights = jax.jit(mixture.random_weights)(jax.random.key(0))
    mesh = aj.parallel.make_mesh(config.mesh, mixture.config.model)
    model = aj.pipelines.Pipeline(mixture, mixture.predictor(weights, tokenizer, mesh))
    model.save(folder / "model", format="huggingface")
    (task,), rows = mixture.tasks.values(), config.train.batch_tokens // config.data.row_length
    *sides, labels = task.batch(np.arange(_STEPS * rows))
    length = (sides[-1].segments != 0).sum(axis=1).max()  # the peer needs no padding
    arrays = {"input_ids": sides[0].ids, "labels": labels[:, :length]}
    if sides[1:]:
        arrays["decoder_input_ids"] = sides[1].ids[:, :length]
    np.savez(folder / "rows.npz", **{n: a.reshape(_STEPS, rows, -1) for n, a in arrays.items()})
    (folder / "config.toml").write_text(dumps(mixture.config))


def peer(folder: Path, metrics: Path, *, compiled: bool) -> None:
    import torch
    import transformers

    arrays = {name: torch.tensor(a).long() for name, a in np.load(folder / "rows.npz").items()}
    kind = "Seq2SeqLM" if "decoder_input_ids" in arrays else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder / "model").train()
    optimizer, start = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), time.perf_counter()

    def loss_of(labels: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        logits = model(**inputs, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    forward = torch.compile(loss_of) if compiled else loss_of
    with metrics.open("w", buffering=1) as log:
        for step in itertools.count(1):
            (loss := forward(**{name: a[step % _STEPS] for name, a in arrays.items()})).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % _EVERY == 0:
                line = {"loss": loss.item(), "target_tokens": step * arrays["labels"][0].numel()}
                print(json.dumps(line | {"seconds": time.perf_counter() - start}), file=log)


def main() -> None:
    import attn_jax as aj
    from experiments.benchmarks.training import Contestant

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--peers", nargs="+", default=["eager"], choices=["eager", "compiled"])
    arguments = parser.parse_args()
    config = aj.load_config(arguments.config, *arguments.overrides)
    quiet = {"validate_every": 0, "checkpoint_every": 10**9, "log_every": _EVERY}
    train = dataclasses.replace(config.train, steps=10**5, minutes=None, **quiet)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        prepare(dataclasses.replace(config, train=train), folder := Path(name))
        contestants = {}
        for side in ("ours", *arguments.peers):
            (metrics := folder / side / "metrics.jsonl").parent.mkdir()
            command = ["experiments.benchmarks.generative", "--peer", folder, metrics, side]
            if side == "ours":
                command = ["attn_jax", "train", folder / "config.toml", "--out", metrics.parent]
            contestants[side] = stack.enter_context(
                contextlib.closing(Contestant(command, metrics))
            )
            contestants[side].run(2)
        for _, contestant in itertools.product(range(arguments.rounds), contestants.values()):
            contestant.time(5)
        results = {
            side: {
                "tokens_per_second": common.spread(each.rates),
                "ours_over_it": common.ratios(contestants["ours"].rates, each.rates),
                "peak_megabytes": common.peak_megabytes(each.process.pid),
            }
            for side, each in contestants.items()
        }
    common.report(results, "torch", "transformers")


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        peer(Path(sys.argv[2]), Path(sys.argv[3]), compiled=sys.argv[4] == "compiled")
    else:
        main()
