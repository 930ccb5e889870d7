"""BERT, RoBERTa and DistilBERT."""

import dataclasses

from attn_jax.pretrained.families.family import Family, Head, attention, below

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
    heads={
        "classification": Head(
            architecture="BertForSequenceClassification",
            names={"pooler": "~pooler.dense", "classifier": "classifier"},
        ),
        "masked_lm": Head(
            architecture="BertForMaskedLM",
            names={
                "transform": "cls.predictions.transform.dense",
                "norm": "cls.predictions.transform.LayerNorm",
                "bias": "cls.predictions.bias",
                "next_sentence.pooler": "~pooler.dense",
                "next_sentence.classifier": "cls.seq_relationship",
            },
        ),
        "none": Head(architecture="BertModel"),
    },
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
    heads={
        "classification": Head(
            architecture="RobertaForSequenceClassification",
            names={"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
        ),
        "masked_lm": Head(
            architecture="RobertaForMaskedLM",
            names={
                "transform": "lm_head.dense",
                "norm": "lm_head.layer_norm",
                "bias": "lm_head.bias",
            },
        ),
        "none": Head(architecture="RobertaModel"),
    },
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
    heads={
        "classification": Head(
            architecture="DistilBertForSequenceClassification",
            names={"pooler": "pre_classifier", "classifier": "classifier"},
        ),
        "masked_lm": Head(
            architecture="DistilBertForMaskedLM",
            names={
                "transform": "vocab_transform",
                "norm": "vocab_layer_norm",
                "bias": "vocab_projector.bias",
            },
        ),
        "none": Head(architecture="DistilBertModel"),
    },
    unused=r".*position_ids",
)
