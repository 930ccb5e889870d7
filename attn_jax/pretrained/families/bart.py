"""BART, and Marian, Pegasus and M2M-100, which share its names."""

import dataclasses

from attn_jax.pretrained.families.family import Family, attention, below

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_LAYER = {
    **attention("self_attention", "self_attn", *_PROJECTIONS),
    **attention("cross_attention", "encoder_attn", *_PROJECTIONS),
    "self_residual.norm": "self_attn_layer_norm",
    "cross_residual.norm": "encoder_attn_layer_norm",
    "feed_forward.expand": "fc1",
    "feed_forward.contract": "fc2",
    "feed_forward_residual.norm": "final_layer_norm",
}
_STACK = {
    **below("layers.#.", "layers.#.", _LAYER),
    "input.position_table": "embed_positions.weight",
    "input.norm": "layernorm_embedding",
    "final_norm": "layer_norm",
}

BART = Family(
    model_type="bart",
    fixed={"positions": "learned", "embedding_norm": True, "output_bias": True},
    keys={
        "vocab_size": "vocab_size",
        "encoder_layers": "encoder_layers",
        "decoder_layers": "decoder_layers",
        "d_model": "d_model",
        "encoder_ffn_dim": "d_ff",
        "decoder_ffn_dim": "d_ff",
        "encoder_attention_heads": "heads",
        "decoder_attention_heads": "heads",
        "activation_function": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "activation_dropout": "activation_dropout",
        "max_position_embeddings": "max_length",
        "scale_embedding": "scale_embeddings",
    },
    defaults={"activation_function": "gelu", "scale_embedding": False},
    position_offset=lambda config: 2,
    prefix="model.",
    names={
        **below("encoder.", "~encoder.", _STACK),
        **below("decoder.", "~decoder.", _STACK),
        "output_bias": "final_logits_bias",
    },
    embeddings={
        "source": ("~encoder.embed_tokens.weight", "~shared.weight"),
        "target": ("~decoder.embed_tokens.weight", "~shared.weight"),
        "output": ("lm_head.weight",),
    },
    unused=r".*version",
)

MARIAN = dataclasses.replace(
    BART,
    model_type="marian",
    fixed={"positions": "sinusoidal_halves", "output_bias": True},
    keys={**BART.keys, "decoder_vocab_size": "vocab_size"},
    position_offset=lambda config: 0,
    unused=r".*embed_positions\.weight",  # the sinusoids, written out
)

# Marian with pre-norm. It is here so that our own pre-norm models can be exported.
PEGASUS = dataclasses.replace(
    MARIAN,
    model_type="pegasus",
    fixed={**MARIAN.fixed, "pre_norm": True},
    keys=BART.keys,
)

# NLLB has the same model, and another tokenizer.
M2M_100 = dataclasses.replace(
    PEGASUS,
    model_type="m2m_100",
    fixed={"positions": "sinusoidal_fairseq", "pre_norm": True},
    defaults={"activation_function": "relu", "scale_embedding": True},
    unused=r".*embed_positions\.(weights|_float_tensor)",
)
