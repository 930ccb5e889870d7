"""BERT, RoBERTa, XLM-RoBERTa, MPNet and DistilBERT."""

import dataclasses

from attn_jax.pretrained.families.family import Family, attention, below

_INPUT = {
    "encoder.input.position_table": "~embeddings.position_embeddings.weight",
    "encoder.input.type_table": "~embeddings.token_type_embeddings.weight",
    "encoder.input.norm": "~embeddings.LayerNorm",
}
_WORDS = "~embeddings.word_embeddings.weight"

BERT = Family(
    model_type="bert",
    fixed={
        "decoder_layers": 0,
        "positions": "learned",
        "embedding_norm": True,
        "scale_embeddings": False,
    },
    keys={
        "vocab_size": "vocab_size",
        "num_hidden_layers": "encoder_layers",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "heads",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "max_position_embeddings": "max_length",
        "type_vocab_size": "token_types",
        "layer_norm_eps": "norm_epsilon",
    },
    defaults={"layer_norm_eps": 1e-12, "hidden_act": "gelu", "type_vocab_size": 2},
    required={"position_embedding_type": "absolute", "is_decoder": False},
    prefix="bert.",
    names=_INPUT
    | below(
        "encoder.layers.#.",
        "~encoder.layer.#.",
        attention(
            "self_attention", "attention", "self.query", "self.key", "self.value", "output.dense"
        )
        | {
            "self_residual.norm": "attention.output.LayerNorm",
            "feed_forward.expand": "intermediate.dense",
            "feed_forward.contract": "output.dense",
            "feed_forward_residual.norm": "output.LayerNorm",
        },
    ),
    embeddings={"source": (_WORDS,), "output": ("cls.predictions.decoder.weight",)},
    unused=r".*(position_ids|token_type_ids|pooler\.dense\..*|decoder\.bias|seq_relationship\..*)",
)

ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    fixed={**BERT.fixed, "token_types": 1, "activation": "gelu"},
    defaults={**BERT.defaults, "type_vocab_size": 1},
    position_offset=lambda config: config.get("pad_token_id", 1) + 1,
    prefix="roberta.",
    embeddings={"source": (_WORDS,), "output": ("lm_head.decoder.weight",)},
)

XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    model_type="xlm-roberta",
    tokenizer_class="XLMRobertaTokenizer",
    suits=lambda tokenizer: b'"Unigram"' in tokenizer.files.get("tokenizer.json", b""),
)

MPNET = dataclasses.replace(
    ROBERTA,
    model_type="mpnet",
    fixed={**BERT.fixed, "token_types": 0, "relative_bias": True},
    keys={theirs: ours for theirs, ours in BERT.keys.items() if ours != "token_types"},
    required={"relative_attention_num_buckets": 32},  # Transformers has no other
    position_offset=lambda config: 2,
    prefix="mpnet.",
    names={**BERT.names, "encoder.relative_table": "~encoder.relative_attention_bias.weight"}
    | below(
        "encoder.layers.#.",
        "~encoder.layer.#.",
        attention("self_attention", "attention.attn", "q", "k", "v", "o")
        | {"self_residual.norm": "attention.LayerNorm"},
    ),
)

DISTILBERT = Family(
    model_type="distilbert",
    fixed={**BERT.fixed, "token_types": 0, "norm_epsilon": 1e-12},
    keys={
        "vocab_size": "vocab_size",
        "n_layers": "encoder_layers",
        "dim": "d_model",
        "hidden_dim": "d_ff",
        "n_heads": "heads",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "max_position_embeddings": "max_length",
    },
    defaults={"activation": "gelu"},
    pooler_activation="relu",
    prefix="distilbert.",
    names=_INPUT
    | below(
        "encoder.layers.#.",
        "~transformer.layer.#.",
        attention("self_attention", "attention", "q_lin", "k_lin", "v_lin", "out_lin")
        | {
            "self_residual.norm": "sa_layer_norm",
            "feed_forward.expand": "ffn.lin1",
            "feed_forward.contract": "ffn.lin2",
            "feed_forward_residual.norm": "output_layer_norm",
        },
    ),
    embeddings={"source": (_WORDS,), "output": ("vocab_projector.weight",)},
    unused=r".*position_ids",
)
