"""Fills the page's template with its script, its styles and the weights."""

import base64
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from importlib import resources

import numpy as np

from attn_jax.viz import words

# Weights are stored as their square roots: in two bytes (to 0.00002), or past this many in one
# (to 0.004), which keeps the page small.
_PRECISE_UP_TO = 2_500_000


def render(
    maps: Mapping[str, tuple[np.ndarray, Sequence[str], Sequence[str]]],
    *,
    start: Mapping[str, str | int | None],
    model: str | None,
    texts: Sequence[tuple[str, str]],
) -> str:
    """`start` has the kind, the layer and the head to open on. Each text comes after its heading."""
    precise = sum(weights.size for weights, _, _ in maps.values()) <= _PRECISE_UP_TO
    dtype, data = np.dtype("<u2" if precise else "u1"), {}
    for kind, (weights, queries, keys) in maps.items():
        levels = np.rint(np.sqrt(np.nan_to_num(weights).clip(0, 1)) * np.iinfo(dtype).max)
        data[kind] = {
            "shape": weights.shape,
            "queries": words.read(queries).labels,
            "keys": words.read(keys).labels,
            "bytes": dtype.itemsize,
            "weights": base64.b64encode(zlib.compress(levels.astype(dtype).tobytes())).decode(),
        }
    content = {"maps": data, "start": start, "model": model, "texts": texts}
    # With "<" escaped, no token can end the element that holds the data.
    parts = {
        "data": json.dumps(content).replace("<", "\\u003c"),
        "style": _file("page.css"),
        "script": _file("page.js"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _file("page.html"))


def _file(name: str) -> str:
    return (resources.files(__name__) / name).read_text(encoding="utf-8")
