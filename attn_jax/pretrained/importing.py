"""Reads a Hugging Face model, from a folder or from the Hub."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from attn_jax.config import Config, DataConfig, DecodeConfig, ModelConfig, TaskConfig
from attn_jax.data import Tokenizer
from attn_jax.data.examples.directions import is_multilingual, own_tags
from attn_jax.errors import UserError
from attn_jax.models import named_weights
from attn_jax.pretrained import peft, settings
from attn_jax.pretrained.families.family import Family, Json, Kind
from attn_jax.pretrained.folder import StoredModel, Tensors
from attn_jax.pretrained.recipes import RECIPE_TASK, read_recipe
from attn_jax.pretrained.sources import Source
from attn_jax.pretrained.tensors import read_weights
from attn_jax.pretrained.vocabularies import read_tokenizer

_OTHER_HEADS = r"((pre_)?classifier|qa_outputs|cls|score|vocab_\w+|(\w+_)?head)\..*"
_LONGEST_ROW = 1024  # of a causal model, which sets how much it reads at once for a perplexity

Result = TypeVar("Result")


def read_model(
    source: Source, kinds: Mapping[str, Kind], skeleton: Callable[[Config], Any], *, to_train: bool
) -> StoredModel:
    """As the first of the `kinds` of task whose head it has. `skeleton` gives a config's shapes.

    A model `to_train` gets a new head, so one that we cannot run is no loss.
    """
    return _explaining(source, lambda opened: _read(opened, kinds, skeleton, to_train))


def read_shape(source: Source) -> Config:
    """The model without its weights, and so without a head, for a plan."""

    def read(source: Source) -> Config:
        family = settings.family_of(config := source.json("config.json"))
        model = settings.read_model_config(family, config)
        untied = model.decoder_layers and config.get("tie_word_embeddings") is False
        return Config(
            model=dataclasses.replace(model, tie="input" if untied else "all"),
            task=TaskConfig(kind="none", **family.task_settings(config)),
        )

    return _explaining(source, read)


def _explaining(source: Source, read: Callable[[Source], Result]) -> Result:
    try:
        found = read(source := peft.with_adapters(source))
        if not source.unknown:
            return found
    except UserError as error:
        if not source.unknown:
            raise UserError(f"{source.name}: {error}") from None
    raise UserError(
        f"{source.name} is no folder, and Hugging Face cannot be reached for its "
        f"{source.unknown[0]} ({source.why_unknown}). Check the connection and HF_HUB_OFFLINE, "
        "or download the model elsewhere and name its folder."
    )


def _read(
    source: Source, kinds: Mapping[str, Kind], skeleton: Callable[[Config], Any], to_train: bool
) -> StoredModel:
    config = source.json("config.json")
    family = settings.family_of(config)
    # In float32 on every device, since only that gives Transformers' results.
    model = dataclasses.replace(settings.read_model_config(family, config), dtype="float32")
    named = config.get("tokenizer_class") or family.tokenizer_class
    about = {"tokenizer_class": named} | source.json("tokenizer_config.json")
    if model.decoder_layers and not model.encoder_layers and "chat_template" not in about:
        template = source.fetch("chat_template.jinja")
        about["chat_template"] = template and template.read_text(encoding="utf-8")
    tokenizer = read_tokenizer(source, about, model.vocab_size or 0)
    tensors = _normalised(read_weights(source), family)
    tensors = family.unfused(
        source.merged(tensors, family) if isinstance(source, peft.Adapted) else tensors
    )
    task = _task(family, config | {"_name_or_path": source.name}, tensors, kinds)
    model, weights = _embeddings(family, model, tensors)
    shapes = skeleton(Config(model=model, task=task))
    weights |= _weights(family, config, shapes, kinds[task.kind], tensors)
    if (head := _other_head(family, config, kinds, task, tensors)) and not to_train:
        if model.decoder_layers:  # it would write text where its own head gives a label
            raise UserError(
                f"Its head, {head}, is not one that we run. A run can start from the rest, with init=."
            )
        warnings.warn(
            f"a head of {source.name}, {head}, is not one that we run. The rest can still embed, "
            "show its attention, and be fine-tuned with init=.",
            stacklevel=2,
        )
    decode, causal = DecodeConfig(), not kinds[task.kind].needs_encoder
    data = (
        DataConfig(row_length=min(model.max_length, _LONGEST_ROW))
        if causal
        else _languages(about, tokenizer)
    )
    if model.decoder_layers:
        tokens = {key: config.get(key) for key in ("decoder_start_token_id", "eos_token_id")}
        generation = source.json("generation_config.json") or config
        decode = settings.read_generation(tokens | generation, causal=causal)
        if not causal and decode.end_tokens == (tokenizer.end,):
            decode = dataclasses.replace(decode, end_tokens=())
    data = dataclasses.replace(data, **settings.read_data(config))
    stored = StoredModel(
        Config(model=model, task=task, data=data, decode=decode), tokenizer, weights
    )
    return stored if model.decoder_layers else _with_recipe(stored, source)


def _languages(about: Json, tokenizer: Tokenizer) -> DataConfig:
    """A model of many languages has no target unless its tokenizer names one."""
    source, target = (
        next((about[key] for key in keys if isinstance(about.get(key), str)), None)
        for keys in (("source_lang", "src_lang"), ("target_lang", "tgt_lang"))
    )
    usual = DataConfig(source="", target="") if own_tags(tokenizer) else DataConfig()
    if is_multilingual(tokenizer):
        usual = dataclasses.replace(usual, target="")
    return DataConfig(source=source or usual.source, target=target or usual.target)


def _with_recipe(stored: StoredModel, source: Source) -> StoredModel:
    """As the task that follows a recipe for embedding, if it has one, beside any other head."""
    if (found := read_recipe(source, stored.config.model)) is None:
        return stored
    (recipe, head), own, name = found, stored.config.task, RECIPE_TASK
    config, task = (
        dataclasses.replace(stored.config, embed=recipe),
        dataclasses.replace(own, kind=name),
    )
    if recipe.unsupported:
        return stored._replace(config=config)
    if own.kind == "none":
        config = dataclasses.replace(config, task=task)
    else:
        config = dataclasses.replace(config, tasks={own.kind: own, name: task})
    weights = stored.weights | {f"heads.{name}.{part}": weight for part, weight in head.items()}
    return StoredModel(config, stored.tokenizer, weights)


def _normalised(tensors: Tensors, family: Family) -> Tensors:
    """With the names that Transformers gives today to a model with a head."""
    prefix = "" if any(name.startswith(family.prefix) for name in tensors) else family.prefix
    return {
        prefix + re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)): tensor
        for name, tensor in tensors.items()
    }


def _task(family: Family, config: Json, tensors: Tensors, kinds: Mapping[str, Kind]) -> TaskConfig:
    def precedence(kind: Kind) -> int:
        """Of the tasks that name the model's class, a user's own comes before ours."""
        named = kind.huggingface_heads[family.model_type][0] in (config.get("architectures") or ())
        return kind.__module__.startswith("attn_jax.") if named else 2

    # A subclass that only inherits its heads does not claim other people's models.
    able = {
        n: k for n, k in kinds.items() if family.model_type in vars(k).get("huggingface_heads", ())
    }
    found = TaskConfig(kind="none")
    for name in sorted((n for n in able if n != "none"), key=lambda n: precedence(able[n])):

        def head(part: str, kind: Kind = able[name]) -> np.ndarray | None:
            return tensors.get(family.their_name(f"heads..{part}", kind) or "")

        if task := able[name].from_huggingface(config, head):
            found = dataclasses.replace(task, kind=name)
            break
    return dataclasses.replace(found, **family.task_settings(config))


def _embeddings(
    family: Family, model: ModelConfig, tensors: Tensors
) -> tuple[ModelConfig, Tensors]:
    """Takes the embedding matrices out of `tensors`. Those that are equal are tied."""
    names = {
        role: [family.expanded(name) for name in names] for role, names in family.embeddings.items()
    }
    found = {
        role: next((tensors[n] for n in each if n in tensors), None) for role, each in names.items()
    }
    for name in {name for each in names.values() for name in each}:
        tensors.pop(name, None)
    source, target, output = (found.get(role) for role in ("source", "target", "output"))
    if (source := target if source is None else source) is None:
        raise UserError(f"The tensor {names['source'][-1]} is missing.")
    weights = {"embedding.table": source}
    if target is not None and not np.array_equal(source, target):
        weights["target_embedding.table"] = target
    if output is not None and not np.array_equal(output, source if target is None else target):
        weights["output_embedding.table"] = output
    own = ("target_embedding.table" in weights, "output_embedding.table" in weights)
    if own[1] and not model.decoder_layers:
        raise UserError("Its masked-LM head is not tied to its embeddings, which is not supported.")
    ties = {
        (False, False): "all",
        (False, True): "input",
        (True, False): "output",
        (True, True): "none",
    }
    return dataclasses.replace(model, tie=ties[own]), weights  # type: ignore[arg-type]


def _weights(family: Family, config: Json, skeleton: Any, kind: Kind, tensors: Tensors) -> Tensors:
    """Takes them out of `tensors`."""
    weights, missing = {}, []
    for name, shape in named_weights(skeleton).items():
        if name.endswith("embedding.table"):
            continue
        theirs = family.their_name(name, kind, gated=skeleton.config.gated)
        if theirs in tensors:
            tensor = tensors.pop(theirs)
            if name.endswith("position_table"):
                tensor = tensor[family.position_offset(config) :]
            weights[name] = (
                tensor.T
                if name.endswith(".kernel")
                else tensor.ravel()
                if name == "output_bias"
                else tensor
            )
        # Transformers too leaves the output's bias at zero where it is not stored.
        elif name == "output_bias" or re.fullmatch(family.zero_if_absent, str(theirs)):
            weights[name] = np.zeros(shape.shape, np.float32)
        else:
            missing.append(str(theirs))
    _refuse(missing, "missing")
    return weights


def _other_head(
    family: Family, config: Json, kinds: Mapping[str, Kind], task: TaskConfig, tensors: Tensors
) -> str:
    """The model's head, if we have no task for it. Any other tensor that is left over is refused."""
    heads = [kind.huggingface_heads.get(family.model_type) for kind in kinds.values()]
    named = [str(name) for name in config.get("architectures") or ()]
    known = any(head and head[0] in named for head in heads)
    headless = bool(named) and not known and task.kind == "none"
    left = [name for name in tensors if not re.fullmatch(family.unused, name)]
    dropped = [
        name
        for name in left
        if re.fullmatch(_OTHER_HEADS, name) or (headless and not name.startswith(family.prefix))
    ]
    _refuse([name for name in left if name not in dropped], "left over")
    # Transformers too leaves out a head that the model's own class does not have.
    if headless or (dropped and (task.kind == "none" or not known)):
        return ", ".join(named or sorted({name.partition(".")[0] for name in dropped}))
    return ""


def _refuse(names: list[str], problem: str) -> None:
    if names:
        raise UserError(
            f"{len(names)} tensor(s) are {problem}: {', '.join(names[:5])}. Its config.json and "
            "its weights do not describe one model."
        )
