"""Runs a model that was exported with `--format stablehlo`: python run_stablehlo.py FOLDER TEXT..."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from tokenizers import Tokenizer

folder, texts = Path(sys.argv[1]), sys.argv[2:]
settings = json.loads((folder / "settings.json").read_text(encoding="utf-8"))
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
    tokenizer = tokenizer.compile()
weights = jax.device_put(dict(np.load(folder / "weights.npz")))

encoded = [tokenizer.encode(settings["prefix"] + text).ids for text in texts]
if (longest := max(map(len, encoded))) > max(settings["widths"]):
    sys.exit(
        f"A text has {longest} tokens, and the widest program takes {max(settings['widths'])}."
    )
width = min(width for width in settings["widths"] if width >= longest)
ids, mask = np.zeros((2, len(texts), width), np.int32)
for row, own in enumerate(encoded):
    ids[row, : len(own)], mask[row, : len(own)] = own, 1

program = jax.export.deserialize(bytearray((folder / f"program-{width}.stablehlo").read_bytes()))
tokens, lengths = jax.device_get(program.call(weights, ids, mask))
for written, length in zip(tokens, lengths, strict=True):
    print(tokenizer.decode(written[:length].tolist()))
