"""T5, Flan-T5 and mT5."""

import dataclasses

from attn_jax.config import ModelConfig
from attn_jax.pretrained.families.family import Family, Json, attention, below


def _stack(name: str, feed_forward: int) -> dict[str, str]:
    layer = {
        **attention("self_attention", "0.SelfAttention", *"qkvo"),
        **attention("cross_attention", "1.EncDecAttention", *"qkvo"),
        "self_residual.norm": "0.layer_norm",
        "cross_residual.norm": "1.layer_norm",
        "feed_forward.expand": f"{feed_forward}.DenseReluDense.wi",
        "feed_forward.gate": f"{feed_forward}.DenseReluDense.wi_0",
        "feed_forward.expand beside a gate": f"{feed_forward}.DenseReluDense.wi_1",
        "feed_forward.contract": f"{feed_forward}.DenseReluDense.wo",
        "feed_forward_residual.norm": f"{feed_forward}.layer_norm",
    }
    stack = below("layers.#.", "block.#.layer.", layer) | {
        "relative_table": "block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        "final_norm": "final_layer_norm",
    }
    return below(f"{name}.", f"{name}.", stack)


def _read(config: Json) -> Json:
    projection = config.get("feed_forward_proj", "relu")
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    return {
        "gated": projection.startswith("gated-"),
        "activation": config.get("dense_act_fn", activation),
        "decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
        "d_v": config["d_kv"],
        "scale_output": config.get(
            "scale_decoder_outputs", config.get("tie_word_embeddings", True)
        ),
        "max_length": 4096,  # relative positions set no limit of their own
    }


def _write(model: ModelConfig) -> Json:
    activation = {"gelu_tanh": "gelu" if model.gated else "gelu_new"}.get(
        model.activation, model.activation
    )
    return {
        "feed_forward_proj": f"gated-{activation}" if model.gated else activation,
        "num_decoder_layers": model.decoder_layers,
        "scale_decoder_outputs": model.scale_output,
        "tie_word_embeddings": model.scale_output,
    }


T5 = Family(
    model_type="t5",
    fixed={
        "positions": "relative",
        "norm": "rms",
        "pre_norm": True,
        "bias": False,
        "scale_embeddings": False,
        "scale_attention": False,
    },
    keys={
        "vocab_size": "vocab_size",
        "num_layers": "encoder_layers",
        "d_model": "d_model",
        "d_ff": "d_ff",
        "d_kv": "d_k",
        "num_heads": "heads",
        "dropout_rate": "dropout",
        "layer_norm_epsilon": "norm_epsilon",
        "relative_attention_num_buckets": "relative_buckets",
        "relative_attention_max_distance": "relative_distance",
    },
    defaults={"layer_norm_epsilon": 1e-6},
    tokenizer_class="T5Tokenizer",
    read=_read,
    write=_write,
    prefix="",
    names=_stack("encoder", 1) | _stack("decoder", 2),
    embeddings={
        "source": ("encoder.embed_tokens.weight", "shared.weight"),
        "target": ("decoder.embed_tokens.weight", "shared.weight"),
        "output": ("lm_head.weight",),
    },
    unused=r".*EncDecAttention\.relative_attention_bias\.weight",
)

MT5 = dataclasses.replace(
    T5,
    model_type="mt5",
    read=lambda config: (
        _read({"feed_forward_proj": "gated-gelu"} | config) | {"scale_output": False}
    ),
)
