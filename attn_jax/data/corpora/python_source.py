"""Running text that needs no download: the source of the Python that runs this."""

import json
import os
import tokenize
from pathlib import Path

from attn_jax.errors import UserError

_HELD_OUT_EVERY = 24  # modules
_FEWEST = 64


def files() -> dict[str, bytes]:
    """`train.jsonl` and `val.jsonl`, with a document for each top-level module of the standard library."""
    modules = sorted(Path(os.__file__).parent.glob("[a-z]*.py"))
    if len(modules) < _FEWEST:
        raise UserError("This Python came without its source. Name a text with data.path=FILE.")
    splits: dict[str, list[str]] = {"train.jsonl": [], "val.jsonl": []}
    for number, module in enumerate(modules, 1):
        with tokenize.open(module) as file:
            record = json.dumps({"text": file.read()})
        splits["train.jsonl" if number % _HELD_OUT_EVERY else "val.jsonl"].append(record + "\n")
    return {name: "".join(records).encode() for name, records in splits.items()}
