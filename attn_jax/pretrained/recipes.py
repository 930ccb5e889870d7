"""A sentence-transformers model's `modules.json`, and the files that it names, as our `embed` keys."""

import json
import re
from typing import Any

import numpy as np
from etils import epath

from attn_jax.config import EmbedConfig, ModelConfig
from attn_jax.errors import UserError, first_line
from attn_jax.pretrained.families.family import Json
from attn_jax.pretrained.folder import Tensors, read_tensors, write_tensors
from attn_jax.pretrained.sources import Source
from attn_jax.storage import write_whole

RECIPE_TASK = "contrastive"
_MODULES, _TEXTS, _PROMPTS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# Each with its name there, and its older flag. Flags join their vectors in this order.
_POOLINGS = {
    "first": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "sqrt_mean": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = {
    "identity": "linear.Identity",
    "tanh": "activation.Tanh",
    "relu": "activation.ReLU",
    "gelu": "activation.GELU",
    "silu": "activation.SiLU",
}


def read_recipe(source: Source, model: ModelConfig) -> tuple[EmbedConfig, Tensors] | None:
    """With the weights of its dense layers. None if it has none; one that we cannot follow says why."""
    if (path := source.fetch(_MODULES)) is None:
        return None
    try:
        modules = [
            (each["type"].rpartition(".")[2], each["path"])
            for each in json.loads(path.read_bytes())
        ]
        return _recipe(source, modules, model) if len(modules) > 1 else None
    except UserError as error:  # an export keeps the reason, which must name no folder of ours
        why = str(error).replace(f"{path.parent}/", "")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        why = f"One of its files is damaged ({type(error).__name__}: {first_line(error)})."
    return EmbedConfig(unsupported=why), {}


def _recipe(
    source: Source, modules: list[tuple[str, str]], model: ModelConfig
) -> tuple[EmbedConfig, Tensors]:
    kinds = " ".join(kind for kind, _ in modules)
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", kinds):
        raise UserError(f"Its modules are {kinds.replace(' ', ', ')}.")
    if outside := [folder for _, folder in modules[1:] if not re.fullmatch(r"\w[\w.-]*", folder)]:
        raise UserError(f"It names {outside[0]}, which is no folder in its own.")
    pooling, texts, about = (
        source.json(f) for f in (f"{modules[1][1]}/config.json", _TEXTS, _PROMPTS)
    )
    if not pooling or about.get("truncate_dim"):
        raise UserError(
            "It has a truncate_dim." if pooling else f"{modules[1][1]} has no config.json."
        )
    layers = [_dense(source, folder) for kind, folder in modules if kind == "Dense"]
    limit = texts.get("max_seq_length") or source.json("tokenizer_config.json").get(
        "model_max_length"
    )
    default = about.get("default_prompt_name")
    recipe = EmbedConfig(
        pooling=_poolings(pooling),
        dense=tuple(len(bias) for *_, bias in layers),
        dense_activations=tuple(activation for activation, *_ in layers),
        normalize=modules[-1][0] == "Normalize",
        max_length=int(min(limit or model.max_length, model.max_length)),
        lower_case=bool(texts.get("do_lower_case")),
        # A dot would part a config's key.
        prompts={
            name.replace(".", "_"): text or ""
            for name, text in (about.get("prompts") or {}).items()
        },
        default_prompt=default and default.replace(".", "_"),
        pool_prompt=pooling.get("include_prompt", True),
    )
    weights: Tensors = {}
    for number, (_, kernel, bias) in enumerate(layers):
        weights |= {f"dense.{number}.kernel": kernel, f"dense.{number}.bias": bias}
    return recipe, weights


def _poolings(settings: Json) -> Any:
    if modes := settings.get("pooling_mode"):
        ours = {theirs: name for name, (theirs, _) in _POOLINGS.items()}
        return tuple(
            ours.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes)
        )
    return tuple(name for name, (_, flag) in _POOLINGS.items() if settings.get(flag)) or ("mean",)


def _dense(source: Source, folder: str) -> tuple[Any, np.ndarray, np.ndarray]:
    settings, path = (
        source.json(f"{folder}/config.json"),
        source.fetch(f"{folder}/model.safetensors"),
    )
    if path is None:
        raise UserError(f"{folder} has no model.safetensors, and a pickle is never loaded.")
    if settings.get("use_residual") or settings.get("module_input_name") == "token_embeddings":
        raise UserError(f"{folder} is no plain dense layer.")
    tensors, name = read_tensors(path), settings["activation_function"].rpartition(".")[2]
    kernel = tensors["linear.weight"].T
    return name.lower(), kernel, tensors.get("linear.bias", np.zeros(kernel.shape[1], np.float32))


def write_recipe(
    folder: epath.Path, recipe: EmbedConfig, model: ModelConfig, weights: Tensors
) -> None:
    """In the older spelling wherever that can say it, since every release reads that."""
    kinds = [
        "Transformer",
        "Pooling",
        *["Dense"] * len(recipe.dense),
        *["Normalize"] * recipe.normalize,
    ]
    pooling: Json = {flag: name in recipe.pooling for name, (_, flag) in _POOLINGS.items()}
    if _poolings(pooling) != recipe.pooling:
        pooling = {"pooling_mode": [_POOLINGS[name][0] for name in recipe.pooling]}
    files: Json = {
        _MODULES: [
            {
                "idx": n,
                "name": str(n),
                "path": f"{n}_{kind}" if n else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for n, kind in enumerate(kinds)
        ],
        _TEXTS: {
            "max_seq_length": recipe.limit(model.max_length),
            "do_lower_case": recipe.lower_case,
        },
        _PROMPTS: {"prompts": dict(recipe.prompts), "default_prompt_name": recipe.default_prompt},
        "1_Pooling/config.json": pooling
        | {"word_embedding_dimension": model.d_model, "include_prompt": recipe.pool_prompt},
    }
    for number, activation in enumerate(recipe.activations):
        kernel, bias = (weights[f"dense.{number}.{part}"] for part in ("kernel", "bias"))
        place = f"{number + 2}_Dense"
        write_tensors(
            folder / place / "model.safetensors", {"linear.weight": kernel.T, "linear.bias": bias}
        )
        files[f"{place}/config.json"] = {
            "in_features": len(kernel),
            "out_features": len(bias),
            "bias": True,
            "activation_function": f"torch.nn.modules.{_ACTIVATIONS[activation]}",
        }
    for name, content in files.items():
        write_whole(folder / name, json.dumps(content, indent=2).encode())
