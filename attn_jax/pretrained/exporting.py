"""Writes a model as one of a Hugging Face family, where it fits one."""

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
from etils import epath

from attn_jax.config import Config, DataConfig, ModelConfig, TaskConfig
from attn_jax.config.checks import Trait, keys_with
from attn_jax.config.schema import named_tasks
from attn_jax.data.examples.directions import Tags, own_tags, tags_for
from attn_jax.data.tokenizers.base import Frame, Tokenizer, end_tokens, start_token
from attn_jax.data.tokenizers.chat import Chat
from attn_jax.errors import UserError
from attn_jax.models.weights import Axes
from attn_jax.ops import sinusoidal_positions
from attn_jax.pretrained import settings
from attn_jax.pretrained.families import FAMILIES
from attn_jax.pretrained.families.family import Family, Json, Kind
from attn_jax.pretrained.folder import StoredModel, Tensors, write_tensors
from attn_jax.pretrained.recipes import RECIPE_TASK, write_recipe
from attn_jax.pretrained.vocabularies import tokenizer_files
from attn_jax.storage import write_whole

# These do not change what a trained model computes, or are dealt with here.
_FREE_KEYS = {*keys_with(Trait.OWN, ModelConfig), "max_length", "tie", "d_k", "d_v", "output_bias"}
_FREE_KEYS |= {"relative_buckets", "relative_distance", "family"}
_FREE_KEYS |= {"rotary_factor", "rotary_length", "rotary_turns", "rotary_gain"}


class Export(NamedTuple):
    """A model in the terms of the family that it fits."""

    family: Family
    kind: Kind
    name: str
    task: TaskConfig
    model: ModelConfig
    weights: Tensors
    """Of the body, and of that one task's head."""


def as_a_family(
    stored: StoredModel, kinds: Mapping[str, Kind], axes: Mapping[str, Axes], name: str | None
) -> Export:
    """`name` chooses the task, since a model in Transformers has one head."""
    name = name if name == "none" else chosen_task(stored.config, name)
    task = named_tasks(stored.config).get(name, TaskConfig(kind="none"))
    if not kinds[task.kind].huggingface_heads:
        raise UserError(
            f"Transformers has no class for the task {task.kind}. Name one in its huggingface_heads, "
            "or export the encoder alone, with --task none."
        )
    model, weights = _with_sinusoids_in_halves(stored.config.model, stored.weights, axes)
    own = {
        k: v
        for k, v in weights.items()
        if not k.startswith("heads.") or k.startswith(f"heads.{name}.")
    }
    family = _family_for(model, task, kinds[task.kind], stored.tokenizer)
    return Export(family, kinds[task.kind], name, task, model, own)


def write_folder(
    folder: epath.Path,
    stored: StoredModel,
    kinds: Mapping[str, Kind],
    axes: Mapping[str, Axes],
    name: str | None,
) -> None:
    if (why := stored.config.embed.unsupported) and name != "none":
        raise UserError(
            f"The export would lose this model's recipe for embedding. {why} To export its encoder "
            "alone, pass --task none."
        )
    family, kind, name, task, model, weights = as_a_family(stored, kinds, axes, name)
    tokenizer, decode, causal = stored.tokenizer, stored.config.decode, not kind.needs_encoder
    frame = tokenizer.translation_frame if model.decoder_layers else tokenizer.encoder_frame
    frame = Frame(tokenizer.before_prompt, (), ()) if causal else frame
    tags = _only_tags(tokenizer, data := task.data or stored.config.data)
    files, pad = tokenizer_files(
        tokenizer, frame, typed=model.token_types > 1, limit=model.max_length, tags=tags
    )
    ends = end_tokens(decode, tokenizer)
    if data.chat_template:
        about = json.loads(files["tokenizer_config.json"]) | {"chat_template": data.chat_template}
        files["tokenizer_config.json"] = json.dumps(about, indent=2).encode()
        ends = tuple(dict.fromkeys((*ends, *Chat(tokenizer, data.chat_template).turn_ends)))
    tokens: Json = {
        "pad_token_id": pad,
        "eos_token_id": ends[0],
        "bos_token_id": tokenizer.start,
    }
    config: Json = {
        "architectures": [kind.huggingface_heads[family.model_type][0]],
        "tie_word_embeddings": "output_embedding.table" not in weights
        if causal
        else model.tie == "all",
    }
    if model.decoder_layers and not causal:
        tokens["decoder_start_token_id"] = start_token(decode, tokenizer)
        config["forced_eos_token_id"] = decode.last_token
        decode = dataclasses.replace(decode, first_token=(*tags.target, decode.first_token)[0])
    if model.decoder_layers:
        generation = tokens | settings.write_generation(decode, model, tokenizer, causal=causal)
        generation["eos_token_id"] = list(ends) if ends[1:] else ends[0]
        files["generation_config.json"] = json.dumps(generation, indent=2).encode()
    if task.labels:
        config["id2label"] = dict(enumerate(task.labels))
        config["label2id"] = {label: number for number, label in enumerate(task.labels)}
    config |= settings.write_model_config(family, model, tokens) | family.write_task(task)
    config |= settings.write_data(data)
    config |= {key: value for key, value in kind.to_huggingface(task).items() if value is not None}

    if issubclass(cast(type, kind), cast(type, kinds[RECIPE_TASK])):
        head = {k.removeprefix(f"heads.{name}."): v for k, v in weights.items()}
        write_recipe(folder, stored.config.embed, model, head)
    tensors = family.fused_again(_tensors(family, config, model, kind, weights))
    write_tensors(folder / "model.safetensors", tensors, metadata={"format": "pt"})
    for file, content in (files | {"config.json": json.dumps(config, indent=2).encode()}).items():
        write_whole(folder / file, content)


def _only_tags(tokenizer: Tokenizer, data: DataConfig) -> Tags:
    """Of a model that tags both sides, and was trained for one direction."""
    is_one = own_tags(tokenizer) and data.target and len(data.directions) == 1
    return tags_for(tokenizer, data) if is_one else Tags()


def chosen_task(config: Config, name: str | None) -> str:
    """For a format that holds one task."""
    tasks = named_tasks(config)
    if name not in tasks and (name is not None or len(tasks) > 1):
        raise UserError(
            f"This format holds one task. Choose it, with --task or task=: {', '.join(tasks)}."
        )
    return name or next(iter(tasks))


def _family_for(model: ModelConfig, task: TaskConfig, kind: Kind, tokenizer: Tokenizer) -> Family:
    """Its own, or else the first, whose `config.json` would be read back as this model."""
    obstacles = {}
    for family in sorted(FAMILIES.values(), key=lambda each: each.model_type != model.family):
        suits = family.model_type == model.family or family.suits(tokenizer)
        if family.model_type not in kind.huggingface_heads or not suits:
            continue
        fixed = dataclasses.replace(model, **family.fixed)
        twin = settings.read_model_config(family, settings.write_model_config(family, fixed, {}))
        keys = {field.name for field in dataclasses.fields(model)} - _FREE_KEYS
        keys -= {"scale_output"} if not model.decoder_layers else set()
        keys -= {"qkv_bias"} if model.bias and twin.bias else set()
        keys -= {"kv_heads"} if twin.key_heads == model.key_heads else set()
        needs = {
            f"model.{k}": getattr(twin, k)
            for k in sorted(keys)
            if getattr(twin, k) != getattr(model, k)
        }
        if (twin.key_width, twin.value_width) != (model.key_width, model.value_width):
            needs["model.d_k"] = needs["model.d_v"] = twin.key_width
        if model.output_bias and not twin.output_bias:
            needs["model.output_bias"] = False
        layers, wanted = (
            kind.huggingface_heads[family.model_type][1],
            family.task_settings(family.write_task(task)),
        )
        if "classifier" in layers:
            wanted = wanted if "pooler" in layers else {"head_norm": wanted["head_norm"]}
            needs |= {
                f"task.{k}": value for k, value in wanted.items() if getattr(task, k) != value
            }
        if not needs:
            return family
        obstacles[family.model_type] = needs
    if not obstacles:
        raise UserError(f"Transformers has no class for this model with the task {task.kind}.")
    nearest = min(obstacles, key=lambda name: len(obstacles[name]))
    listing = " ".join(f"{key}={str(value).lower()}" for key, value in obstacles[nearest].items())
    raise UserError(
        f"This model fits no family of Transformers. The nearest, {nearest}, needs {listing}. "
        "Export it without --format."
    )


def _with_sinusoids_in_halves(
    model: ModelConfig, weights: Tensors, axes: Mapping[str, Axes]
) -> tuple[ModelConfig, Tensors]:
    """The same function, with the channels of d_model reordered so that the sines come first."""
    if model.positions != "sinusoidal":
        return model, weights

    def reordered(name: str, weight: np.ndarray) -> np.ndarray:
        own = axes.get(name, ())
        return weight.take(_halves(model), own.index("embed")) if "embed" in own else weight

    halves = dataclasses.replace(model, positions="sinusoidal_halves")
    return halves, {name: reordered(name, weight) for name, weight in weights.items()}


def _halves(model: ModelConfig) -> np.ndarray:
    return np.concatenate([np.arange(0, model.d_model, 2), np.arange(1, model.d_model, 2)])


def _tensors(
    family: Family, config: Json, model: ModelConfig, kind: Kind, weights: Tensors
) -> Tensors:
    source = weights["embedding.table"]
    target = weights.get("target_embedding.table", source)
    tables = {
        "source": source,
        "target": target,
        "output": weights.get("output_embedding.table", target),
    }
    tensors = {family.expanded(family.embeddings["source"][-1]): source}
    if model.decoder_layers and not (model.tie == "all" and config["tie_word_embeddings"]):
        tensors |= {
            family.expanded(names[0]): tables[role] for role, names in family.embeddings.items()
        }
    if "classifier" in kind.huggingface_heads[family.model_type][1]:  # which writes no text
        weights = {name: weight for name, weight in weights.items() if name != "output_bias"}
    elif family.fixed.get("output_bias"):
        weights = {"output_bias": np.zeros(len(source), np.float32)} | weights
    if model.positions == "sinusoidal_halves":  # Transformers expects the table among the weights
        waves = np.asarray(sinusoidal_positions(np.arange(model.max_length), model.d_model))
        tables = {
            f"{stack}.input.position_table": waves[:, _halves(model)]
            for stack in ("encoder", "decoder")
        }
        weights = weights | tables
    for name, weight in weights.items():
        if name.endswith("position_table"):
            weight = np.pad(weight, [(family.position_offset(config), 0), (0, 0)])
        # What has no name there is an embedding, or a next-sentence head that the family lacks.
        if theirs := family.their_name(name, kind, gated=model.gated):
            tensors[theirs] = (
                weight.T
                if name.endswith(".kernel")
                else weight[None]
                if name == "output_bias"
                else weight
            )
    return tensors
