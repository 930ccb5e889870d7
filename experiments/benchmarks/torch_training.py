"""A PyTorch training loop for one of our configs. `training.py` starts it, with the data prepared."""

import argparse
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from attn_jax import load_config
from attn_jax.config import Config
from experiments.benchmarks.torch_model import TorchTransformer, as_state_dict

IGNORED = -100
Batch = tuple[list[Tensor], int]
"""The loss function's arguments, and the number of real tokens."""


def translation(config: Config, data: dict) -> tuple[nn.Module, Callable, Iterator[Batch]]:
    model = TorchTransformer(config.model)
    model.load_state_dict(as_state_dict(data, config.model))
    sources, targets = (
        torch.from_numpy(data[f"{side}_ids"]).long().split(data[f"{side}_lengths"].tolist())
        for side in ("source", "target")
    )

    def batches() -> Iterator[Batch]:
        """Bucketed by length, with about `batch_tokens` target slots each."""
        rng, order = random.Random(0), list(range(len(sources)))
        while True:
            rng.shuffle(order)
            order.sort(key=lambda i: (max(len(sources[i]), len(targets[i])), len(targets[i])))
            groups: list[list[int]] = [[]]
            for index in order:
                longer = max(len(sources[index]), len(targets[index]))
                if (len(groups[-1]) + 1) * longer > config.train.batch_tokens:
                    groups.append([])
                groups[-1].append(index)
            rng.shuffle(groups)
            for group in groups:
                source, labels = (
                    nn.utils.rnn.pad_sequence([side[i] for i in group], True, IGNORED)
                    for side in (sources, targets)
                )
                inputs = nn.functional.pad(labels[:, :-1], (1, 0), value=int(data["start"]))
                arguments = [source.clamp(min=0), source < 0, inputs.clamp(min=0), labels]
                yield arguments, int((labels >= 0).sum())

    def loss(source: Tensor, padding: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = model(source, padding, inputs).flatten(0, 1)
        return nn.functional.cross_entropy(
            logits, labels.flatten(), label_smoothing=config.task.label_smoothing
        )

    return model, loss, batches()


def masked_lm(config: Config, data: dict) -> tuple[nn.Module, Callable, Iterator[Batch]]:
    """Transformers' BERT on full rows, as its own masked-LM example cuts them."""
    import transformers

    ours, length = config.model, config.data.row_length
    model = transformers.BertForMaskedLM(
        transformers.BertConfig(
            vocab_size=ours.vocab_size,
            hidden_size=ours.d_model,
            num_hidden_layers=ours.encoder_layers,
            num_attention_heads=ours.heads,
            intermediate_size=ours.d_ff,
            hidden_dropout_prob=ours.dropout,
            attention_probs_dropout_prob=ours.attention_dropout,
        )
    )
    ids = torch.from_numpy(data["ids"]).long()
    rows = ids[: len(ids) // length * length].view(-1, length)

    def batches() -> Iterator[Batch]:
        while True:
            batch = rows[torch.randint(len(rows), (config.train.batch_tokens // length,))]
            chosen, action = torch.rand(batch.shape) < 0.15, torch.rand(batch.shape)
            other = torch.where(action < 0.9, torch.randint_like(batch, ours.vocab_size), batch)
            shown = torch.where(chosen, torch.where(action < 0.8, int(data["mask"]), other), batch)
            yield [shown, torch.where(chosen, batch, IGNORED)], batch.numel()

    return model, lambda shown, labels: model(shown, labels=labels).loss, batches()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with config.toml and data.npz")
    parser.add_argument("metrics", type=Path)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    config = load_config(arguments.folder / "config.toml")
    with np.load(arguments.folder / "data.npz") as archive:
        data = dict(archive)
    torch.manual_seed(0)
    device, settings = "cuda" if torch.cuda.is_available() else "cpu", config.optimizer
    model, loss_of, batches = {"translation": translation, "masked_lm": masked_lm}[
        config.task.kind
    ](config, data)
    rates = data["learning_rates"]
    del data
    model.to(device).train()
    if arguments.compile:
        loss_of = torch.compile(loss_of, dynamic=config.task.kind == "translation")
    optimizer = torch.optim.AdamW(
        model.parameters(),
        0,
        (settings.beta1, settings.beta2),
        settings.epsilon,
        settings.weight_decay,
        fused=True,
    )

    tokens, start = 0, time.monotonic()
    losses: list[Tensor] = []
    with arguments.metrics.open("w", buffering=1) as log:
        for step, (batch, count) in zip(itertools.count(1), batches):
            optimizer.param_groups[0]["lr"] = float(rates[min(step, len(rates)) - 1])
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = loss_of(*(array.to(device, non_blocking=True) for array in batch))
            loss.backward()
            if settings.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            tokens += count
            losses.append(loss.detach())
            if step % config.train.log_every == 0:
                mean, losses = torch.stack(losses).mean().item(), []
                line = {"step": step, "loss": mean, "target_tokens": tokens}
                print(json.dumps(line | {"seconds": time.monotonic() - start}), file=log)


if __name__ == "__main__":
    main()
