"""Reads a run's `metrics.jsonl`, for the loop that goes on with it and for plots."""

import json

from etils import epath

from attn_jax.errors import UserError

Line = dict[str, float]


def read_metrics(folder: epath.Path) -> list[Line]:
    """A last line that a kill cut short is left out."""
    path, lines = folder / "metrics.jsonl", []
    texts = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, text in enumerate(texts, 1):
        try:
            if text.strip():
                line = json.loads(text)
                lines.append(line | {"step": int(line["step"])})
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path}, line {number}, is damaged. Delete that line.") from None
    return lines
