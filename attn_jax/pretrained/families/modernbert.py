"""ModernBERT: pre-norm, gated, rotary, and with layers that alternate between a window and all."""

from attn_jax.config import ModelConfig
from attn_jax.errors import UserError
from attn_jax.pretrained.families.family import Family, Json, attention, below

_FULL, _WINDOWED = "full_attention", "sliding_attention"


def _read(config: Json) -> Json:
    depth, every = config["num_hidden_layers"], config["global_attn_every_n_layers"]
    kinds = config.get("layer_types") or _kinds(depth, every)
    every = next((n for n in (every, *range(1, depth + 1), None) if _kinds(depth, n) == kinds), 0)
    if every == 0:
        raise UserError(
            "config.json has layer_types that do not repeat evenly, which is not supported."
        )
    full, windowed = (
        _rotary_base(config, kind, key)
        for kind, key in ((_FULL, "global_rope_theta"), (_WINDOWED, "local_rope_theta"))
    )
    if every == 1:
        return {"rotary_base": full}
    return {
        "window": config["local_attention"] // 2,
        "full_every": every,
        "rotary_base": full,
        "window_rotary_base": None if windowed == full else windowed,
    }


def _rotary_base(config: Json, kind: str, older_key: str) -> float:
    settings = config.get("rope_parameters", {}).get(kind) or {}
    if settings.get("rope_type", "default") != "default":
        raise UserError(
            f"config.json has rope_type={settings['rope_type']}; only default is supported."
        )
    return settings.get("rope_theta") or config[older_key]


def _write(model: ModelConfig) -> Json:
    every = 1 if model.window is None else model.full_every
    return {
        "layer_types": _kinds(model.encoder_layers, every),
        "global_attn_every_n_layers": every or 3,
        "local_attention": 2 * (64 if model.window is None else model.window),
        "global_rope_theta": model.rotary_base,
        "local_rope_theta": model.window_rotary_base or model.rotary_base,
        "classifier_bias": True,
        "cls_token_id": None,
        "sep_token_id": None,
    }


def _kinds(depth: int, every: int | None) -> list[str]:
    return [_FULL if every and layer % every == 0 else _WINDOWED for layer in range(depth)]


MODERNBERT = Family(
    model_type="modernbert",
    fixed={
        "decoder_layers": 0,
        "positions": "rotary",
        "embedding_norm": True,
        "scale_embeddings": False,
        "pre_norm": True,
        "first_norm": False,
        "gated": True,
    },
    keys={
        "vocab_size": "vocab_size",
        "num_hidden_layers": "encoder_layers",
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "num_attention_heads": "heads",
        "hidden_activation": "activation",
        "classifier_activation": "activation",
        "embedding_dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "mlp_dropout": "activation_dropout",
        "max_position_embeddings": "max_length",
        "norm_eps": "norm_epsilon",
        "norm_bias": "norm_bias",
        "attention_bias": "bias",
        "mlp_bias": "bias",
    },
    defaults={
        "hidden_activation": "gelu",
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "max_position_embeddings": 8192,
        "global_attn_every_n_layers": 3,
        "local_attention": 128,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
    },
    required={"rope_scaling": None},
    read=_read,
    write=_write,
    read_task=lambda config: {
        "head_norm": True,
        "pooling": "mean" if config.get("classifier_pooling") == "mean" else "first",
    },
    write_task=lambda task: {"classifier_pooling": "mean" if task.pooling == "mean" else "cls"},
    prefix="model.",
    names={"encoder.input.norm": "~embeddings.norm", "encoder.final_norm": "~final_norm"}
    | below(
        "encoder.layers.#.",
        "~layers.#.",
        attention("self_attention", "attn", "Wqkv/0", "Wqkv/1", "Wqkv/2", "Wo")
        | {
            "self_residual.norm": "attn_norm",
            "feed_forward.gate": "mlp.Wi/0",
            "feed_forward.expand": "mlp.Wi/1",
            "feed_forward.contract": "mlp.Wo",
            "feed_forward_residual.norm": "mlp_norm",
        },
    ),
    fused={"Wqkv": 3, "Wi": 2},
    embeddings={"source": ("~embeddings.tok_embeddings.weight",), "output": ("decoder.weight",)},
    zero_if_absent=r"(head\.dense|decoder)\.bias",
)
