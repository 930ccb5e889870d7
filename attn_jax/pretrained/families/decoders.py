"""Causal models: GPT-2, and all that have Llama's shape."""

import dataclasses

from attn_jax.config import ModelConfig
from attn_jax.errors import UserError
from attn_jax.pretrained.families.family import Family, Json, attention, below

GPT2 = Family(
    model_type="gpt2",
    fixed={
        "encoder_layers": 0,
        "positions": "learned",
        "pre_norm": True,
        "scale_embeddings": False,
    },
    keys={
        "vocab_size": "vocab_size",
        "n_layer": "decoder_layers",
        "n_embd": "d_model",
        "n_inner": "d_ff",
        "n_head": "heads",
        "n_positions": "max_length",
        "activation_function": "activation",
        "resid_pdrop": "dropout",
        "attn_pdrop": "attention_dropout",
        "layer_norm_epsilon": "norm_epsilon",
        "scale_attn_weights": "scale_attention",
    },
    defaults={"activation_function": "gelu_new"},
    required={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    read=lambda config: {"d_ff": config.get("n_inner", 4 * config["n_embd"])},
    write=lambda model: {"embd_pdrop": model.dropout},
    tokenizer_class="GPT2Tokenizer",
    prefix="transformer.",
    names={"decoder.input.position_table": "~wpe.weight", "decoder.final_norm": "~ln_f"}
    | below(
        "decoder.layers.#.",
        "~h.#.",
        attention("self_attention", "attn", "c_attn/0", "c_attn/1", "c_attn/2", "c_proj")
        | {
            "self_residual.norm": "ln_1",
            "feed_forward.expand": "mlp.c_fc",
            "feed_forward.contract": "mlp.c_proj",
            "feed_forward_residual.norm": "ln_2",
        },
    ),
    fused={"c_attn": 3},
    inputs_first=r".*\.c_(attn|proj|fc)\.weight",
    embeddings={"source": ("~wte.weight",), "output": ("lm_head.weight",)},
    unused=r".*\.attn\.(masked_)?bias",  # the causal mask, written out
)

_TRAINED = "original_max_position_embeddings"
_TURNS = {
    "yarn": {"beta_slow": 1.0, "beta_fast": 32.0},
    "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def _read_llama(config: Json) -> Json:
    rotary = config.get("rope_scaling") or config.get("rope_parameters") or {}
    heads, shared = config["num_attention_heads"], config.get("num_key_value_heads")
    return {
        "kv_heads": None if shared == heads else shared,
        "d_v": config.get("head_dim"),
        "rotary_base": rotary.get("rope_theta") or config.get("rope_theta", 10_000.0),
    } | _read_scaling({k: v for k, v in rotary.items() if v is not None}, config)


def _read_scaling(rotary: Json, config: Json) -> Json:
    kind = rotary.get("rope_type", rotary.get("type", "default"))
    if kind not in (known := ("default", "linear", *_TURNS)):
        raise UserError(f"config.json has rope_type={kind}; supported are {', '.join(known)}.")
    given = {"partial_rotary_factor": config.get("partial_rotary_factor", 1)} | rotary
    for key, value in {"partial_rotary_factor": 1, "truncate": True, "mscale_all_dim": 0}.items():
        if given.get(key, value) != value:
            raise UserError(f"config.json has {key}={given[key]}; only {value} is supported.")
    if kind not in _TURNS:
        return (
            {"rotary_scaling": kind, "rotary_factor": rotary["factor"]} if kind == "linear" else {}
        )
    length = config.get(_TRAINED) or rotary.get(_TRAINED) or config["max_position_embeddings"]
    return {
        "rotary_scaling": kind,
        "rotary_factor": rotary.get("factor") or config["max_position_embeddings"] / length,
        "rotary_length": length,
        "rotary_turns": [rotary.get(key) or usual for key, usual in _TURNS[kind].items()],
        "rotary_gain": rotary.get("attention_factor") if kind == "yarn" else None,
    }


def _write_llama(model: ModelConfig) -> Json:
    config: Json = {"num_key_value_heads": model.key_heads, "rope_theta": model.rotary_base}
    if not (kind := model.rotary_scaling):
        return config
    scaling: Json = {"rope_type": kind, "factor": model.rotary_factor}
    if turns := _TURNS.get(kind):
        scaling |= zip(turns, model.rotary_turns or turns.values(), strict=True)
        scaling[_TRAINED] = model.rotary_length
    if kind == "yarn" and model.rotary_gain:
        scaling["attention_factor"] = model.rotary_gain
    return config | {"rope_scaling": scaling}


def _read_qwen(config: Json) -> Json:
    """Released models name a window and do not use it."""
    first_window = config.get("max_window_layers", 28) if config.get("use_sliding_window") else None
    usual = first_window is None or first_window >= config["num_hidden_layers"]
    if "sliding_attention" in config.get("layer_types", () if usual else ["sliding_attention"]):
        raise UserError("config.json has use_sliding_window=true; only false is supported.")
    return _read_llama(config)


LLAMA = Family(
    model_type="llama",
    fixed={
        "encoder_layers": 0,
        "positions": "rotary",
        "norm": "rms",
        "pre_norm": True,
        "gated": True,
        "scale_embeddings": False,
        "dropout": 0.0,
    },
    keys={
        "vocab_size": "vocab_size",
        "num_hidden_layers": "decoder_layers",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "heads",
        "head_dim": "d_k",
        "max_position_embeddings": "max_length",
        "hidden_act": "activation",
        "attention_dropout": "attention_dropout",
        "rms_norm_eps": "norm_epsilon",
        "attention_bias": "bias",
        "mlp_bias": "bias",
    },
    defaults={
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "mlp_bias": False,
    },
    read=_read_llama,
    write=_write_llama,
    prefix="model.",
    names={"decoder.final_norm": "~norm"}
    | below(
        "decoder.layers.#.",
        "~layers.#.",
        attention("self_attention", "self_attn", "q_proj", "k_proj", "v_proj", "o_proj")
        | {
            "self_residual.norm": "input_layernorm",
            "feed_forward.gate": "mlp.gate_proj",
            "feed_forward.expand": "mlp.up_proj",
            "feed_forward.contract": "mlp.down_proj",
            "feed_forward_residual.norm": "post_attention_layernorm",
        },
    ),
    embeddings={"source": ("~embed_tokens.weight",), "output": ("lm_head.weight",)},
    unused=r".*rotary_emb\.inv_freq",
)

QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    fixed={**LLAMA.fixed, "bias": False, "qkv_bias": True},
    keys={key: ours for key, ours in LLAMA.keys.items() if ours != "bias"},
    read=_read_qwen,
    tokenizer_class="Qwen2Tokenizer",
)

QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    fixed={**LLAMA.fixed, "bias": False, "qk_norm": True},
    defaults={**LLAMA.defaults, "head_dim": 128},
    required={"attention_bias": False},
    names=dict(LLAMA.names)
    | below(
        "decoder.layers.#.self_attention.",
        "~layers.#.self_attn.",
        {"query_scale": "q_norm.weight", "key_scale": "k_norm.weight"},
    ),
)
