"""The Transformer of "Attention Is All You Need", and BERT, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attn_jax.config import Config, load_config
    from attn_jax.errors import UserError
    from attn_jax.ops import (
        Mask,
        attention,
        attention_weights,
        causal_mask,
        linear_attention,
        mask_from,
        padding_mask,
        segment_mask,
        sinusoidal_positions,
        window_mask,
    )
    from attn_jax.pipelines import load
    from attn_jax.runner import audit, train

__version__ = "0.1.0"

__all__ = [
    "Config",
    "Mask",
    "UserError",
    "attention",
    "attention_weights",
    "audit",
    "causal_mask",
    "linear_attention",
    "load",
    "load_config",
    "mask_from",
    "padding_mask",
    "segment_mask",
    "sinusoidal_positions",
    "train",
    "window_mask",
]

# Names are imported on first use, so that `attn-jax --help` does not wait for JAX.
_HOMES = dict.fromkeys(__all__, "ops") | {
    "Config": "config",
    "load_config": "config",
    "UserError": "errors",
    "load": "pipelines",
    "audit": "runner",
    "train": "runner",
}
_PACKAGES = (
    "config",
    "data",
    "decoding",
    "inspection",
    "models",
    "ops",
    "parallel",
    "pipelines",
    "runner",
    "tasks",
    "viz",
)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"attn_jax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"attn_jax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'attn_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES, "__version__"]
