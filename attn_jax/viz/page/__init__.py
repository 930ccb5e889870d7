"""Fills the page's template with its script, its styles and the weights."""

import base64
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from attn_jax.viz import words

if TYPE_CHECKING:
    from attn_jax.viz.attention import AttentionMap

# Weights are stored as their square roots: in two bytes (to 0.00002), or past this many in one
# (to 0.004), which keeps the page small.
_PRECISE_UP_TO = 2_500_000


def render(
    maps: Mapping[str, "AttentionMap"],
    *,
    start: Mapping[str, str | int | None],
    model: str | None,
    texts: Sequence[tuple[str, str]],
    segments: tuple[str, str],
) -> str:
    """`start` has the kind, the layer and the head to open on. Each text comes after its heading."""
    precise = sum(each.weights.size for each in maps.values()) <= _PRECISE_UP_TO
    data = {}
    for kind, each in maps.items():
        weights = np.nan_to_num(each.weights)
        signed, peak = bool((weights < -1e-6).any()), max(1.0, float(abs(weights).max()))
        dtype = np.dtype(f"<{'i' if signed else 'u'}{1 + precise}")
        roots = (np.sign(weights) if signed else 1) * np.sqrt(abs(weights) / peak)
        levels = np.rint(roots * np.iinfo(dtype).max)
        scores = {**each.scores, "entropy": each.entropy(), "distance": each.mean_distance()}
        data[kind] = {
            "shape": weights.shape,
            "queries": words.read(each.queries).labels,
            "keys": words.read(each.keys).labels,
            "dependence": list(each.dependence),
            "second": each.second_text,
            "scores": {
                name: np.nan_to_num(np.float64(s)).round(4).tolist() for name, s in scores.items()
            },
            "bytes": dtype.itemsize,
            "signed": signed,
            "peak": peak,
            "weights": base64.b64encode(zlib.compress(levels.astype(dtype).tobytes())).decode(),
        }
    content = {"maps": data, "start": start, "model": model, "texts": texts, "segments": segments}
    # With "<" escaped, no token can end the element that holds the data.
    parts = {
        "data": json.dumps(content).replace("<", "\\u003c"),
        "style": _file("page.css"),
        "script": _file("overview.js") + _file("page.js"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _file("page.html"))


def _file(name: str) -> str:
    return (resources.files(__name__) / name).read_text(encoding="utf-8")
