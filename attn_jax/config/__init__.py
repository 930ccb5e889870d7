"""Experiments as nested frozen dataclasses, written as TOML."""

from attn_jax.config.loading import load_config
from attn_jax.config.model import ModelConfig
from attn_jax.config.schema import (
    Config,
    DataConfig,
    DecodeConfig,
    EmbedConfig,
    LoraConfig,
    MeshConfig,
    OptimizerConfig,
    TaskConfig,
    TokenizerConfig,
    TrainConfig,
)

__all__ = [
    "Config",
    "DataConfig",
    "DecodeConfig",
    "EmbedConfig",
    "LoraConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimizerConfig",
    "TaskConfig",
    "TokenizerConfig",
    "TrainConfig",
    "load_config",
]
