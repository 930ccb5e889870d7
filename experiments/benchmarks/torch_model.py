"""The paper's model on `torch.nn.Transformer`: the peer of the benchmarks, and an oracle for tests."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attn_jax.config import ModelConfig


class TorchTransformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.d_model
        self.embedding = nn.Embedding(config.vocab_size, width)
        self.dropout = nn.Dropout(config.dropout)
        self.core = nn.Transformer(
            width,
            config.heads,
            config.encoder_layers,
            config.decoder_layers,
            config.d_ff,
            config.dropout,
            batch_first=True,
            norm_first=config.pre_norm,
        )
        if not config.pre_norm:  # the paper has no norm after a stack
            self.core.encoder.norm = self.core.decoder.norm = None
        # PyTorch also drops attention weights and hidden units; the paper does not.
        for layer in (*self.core.encoder.layers, *self.core.decoder.layers):
            layer.dropout = nn.Identity()
        for module in self.core.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
        angles = torch.arange(config.max_length)[:, None] / 10000 ** (
            torch.arange(0, width, 2) / width
        )
        self.register_buffer(
            "waves", torch.stack([angles.sin(), angles.cos()], -1).flatten(1), False
        )

    def forward(self, source: Tensor, padding: Tensor, target: Tensor) -> Tensor:
        """Logits. Padding at a target's end needs no mask beside the causal one."""
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device)
        output = self.core(
            self._embed(source),
            self._embed(target),
            tgt_mask=causal,
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return nn.functional.linear(output, self.embedding.weight)

    def _embed(self, ids: Tensor) -> Tensor:
        scaled = self.embedding(ids) * math.sqrt(self.embedding.embedding_dim)
        return self.dropout(scaled + self.waves[: ids.shape[1]])


def as_state_dict(weights: Mapping[str, Any], config: ModelConfig) -> dict[str, Tensor]:
    """Our named weights, or their gradients, under PyTorch's names."""
    state = {"embedding.weight": weights["embedding.table"]}

    def copy(theirs: str, *ours: str) -> None:
        matrix = "kernel" if f"{ours[0]}.kernel" in weights else "scale"
        state[f"{theirs}weight"] = np.concatenate([weights[f"{name}.{matrix}"].T for name in ours])
        state[f"{theirs}bias"] = np.concatenate([weights[f"{name}.bias"] for name in ours])

    for stack, depth in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        attentions = {"self": "self_attn"} | (
            {"cross": "multihead_attn"} if stack == "decoder" else {}
        )
        for layer in (f"{stack}.layers.{number}" for number in range(depth)):
            for ours, theirs in attentions.items():
                inputs = (f"{layer}.{ours}_attention.{part}" for part in ("query", "key", "value"))
                copy(f"core.{layer}.{theirs}.in_proj_", *inputs)
                copy(f"core.{layer}.{theirs}.out_proj.", f"{layer}.{ours}_attention.output")
            copy(f"core.{layer}.linear1.", f"{layer}.feed_forward.expand")
            copy(f"core.{layer}.linear2.", f"{layer}.feed_forward.contract")
            for number, name in enumerate([*attentions, "feed_forward"], 1):
                copy(f"core.{layer}.norm{number}.", f"{layer}.{name}_residual.norm")
        if config.pre_norm:
            copy(f"core.{stack}.norm.", f"{stack}.final_norm")
    return {name: torch.tensor(np.asarray(array)) for name, array in state.items()}
