"""Causal models: GPT-2, and all that have Llama's shape."""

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


def _read_llama(config: Json) -> Json:
    rotary = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (kind := rotary.get("rope_type", rotary.get("type", "default"))) != "default":
        raise UserError(f"config.json has rope_type={kind}; only default is supported.")
    heads, shared = config["num_attention_heads"], config.get("num_key_value_heads")
    return {
        "kv_heads": None if shared == heads else shared,
        "d_v": config.get("head_dim"),
        "rotary_base": rotary.get("rope_theta") or config.get("rope_theta", 10_000.0),
    }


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
    write=lambda model: {"num_key_value_heads": model.key_heads, "rope_theta": model.rotary_base},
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
