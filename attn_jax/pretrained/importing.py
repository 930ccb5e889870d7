"""Reads a Hugging Face model, from a folder or from the Hub."""

import dataclasses
import functools
import re
import warnings

import jax
import numpy as np
from flax import nnx

from attn_jax.config import Config, DataConfig, DecodeConfig, ModelConfig, TaskConfig
from attn_jax.errors import UserError
from attn_jax.models import ClassificationHead, Encoder, MaskedLMHead, Transformer, named_weights
from attn_jax.pretrained import settings
from attn_jax.pretrained.families.family import Family, Json
from attn_jax.pretrained.folder import StoredModel, Tensors
from attn_jax.pretrained.sources import Source
from attn_jax.pretrained.tensors import read_weights
from attn_jax.pretrained.vocabularies import read_tokenizer

_OTHER_HEADS = r"(classifier|pre_classifier|qa_outputs)\..*"


def read_model(source: Source) -> StoredModel:
    try:
        stored = _read(source)
    except UserError as error:
        if not source.unknown:
            raise UserError(f"{source.name}: {error}") from None
        raise UserError(
            f"{source.name} is no folder, and Hugging Face cannot be reached for its "
            f"{source.unknown[0]} ({source.why_unknown}). Check the connection and HF_HUB_OFFLINE, "
            "or download the model elsewhere and name its folder."
        ) from None
    if source.unknown:
        warnings.warn(
            f"Hugging Face cannot be reached, so {source.name} is loaded from the cache, as if it "
            f"had no {', '.join(source.unknown)}.",
            stacklevel=2,
        )
    return stored


def _read(source: Source) -> StoredModel:
    config = source.json("config.json")
    family = settings.family_of(config)
    # In float32 on every device, since only that gives Transformers' results.
    model = dataclasses.replace(settings.read_model_config(family, config), dtype="float32")
    named = config.get("tokenizer_class") or family.tokenizer_class
    about = {"tokenizer_class": named} | source.json("tokenizer_config.json")
    tokenizer = read_tokenizer(source, about, model.vocab_size or 0)
    sides = {side: about.get(f"{side}_lang") for side in ("source", "target")}
    data = DataConfig(**{side: code for side, code in sides.items() if isinstance(code, str)})  # type: ignore[arg-type]
    tensors = _normalised(read_weights(source), family)
    task = _task(family, config, tensors, source.name)
    model, weights = _embeddings(family, model, tensors)
    weights |= _weights(family, config, model, task, tensors)
    decode = DecodeConfig()
    if model.decoder_layers:
        start = {"decoder_start_token_id": config.get("decoder_start_token_id")}
        generation = source.json("generation_config.json") or config
        decode = settings.read_generation(start | generation, source.name)
    return StoredModel(Config(model=model, task=task, data=data, decode=decode), tokenizer, weights)


def _normalised(tensors: Tensors, family: Family) -> Tensors:
    """With the names that Transformers gives today to a model with a head."""
    prefix = "" if any(name.startswith(family.prefix) for name in tensors) else family.prefix
    return {
        prefix + re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)): tensor
        for name, tensor in tensors.items()
    }


def _task(family: Family, config: Json, tensors: Tensors, name: str) -> TaskConfig:
    """Takes a head that we cannot run out of `tensors`."""
    if "translation" in family.heads:
        return TaskConfig(kind="translation")

    def has(kind: str, weight: str) -> bool:
        return family.their_name(f"heads.{kind}.{weight}", kind) in tensors

    task = functools.partial(TaskConfig, pooler_activation=family.pooler_activation)  # type: ignore[arg-type]
    architecture = family.heads["classification"].architecture
    if has("classification", "classifier.bias") and architecture in (
        config.get("architectures") or [architecture]
    ):
        classes = len(tensors[str(family.their_name("heads..classifier.bias", "classification"))])
        names = config.get("id2label") or {}
        if classes > 1 and config.get("problem_type") in (None, "single_label_classification"):
            labels = tuple(str(names.get(str(n), f"LABEL_{n}")) for n in range(classes))
            return task(kind="classification", labels=labels)
    if others := [key for key in tensors if re.fullmatch(_OTHER_HEADS, key)]:
        warnings.warn(
            f"the head of {name} is not one that we run; only its encoder is loaded.", stacklevel=2
        )
        for key in others:
            del tensors[key]
    if has("masked_lm", "transform.kernel"):
        paired = all(
            has("masked_lm", f"next_sentence.{part}.kernel") for part in ("pooler", "classifier")
        )
        return task(kind="masked_lm", next_sentence=paired)
    return task(kind="none")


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


def _weights(
    family: Family, config: Json, model: ModelConfig, task: TaskConfig, tensors: Tensors
) -> Tensors:
    weights, missing = {}, []
    for name, shape in named_weights(jax.eval_shape(lambda: _build(model, task))).items():
        if name.endswith("embedding.table"):
            continue
        theirs = family.their_name(name, task.kind, gated=model.gated)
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
        elif name == "output_bias":  # Transformers too leaves it at zero where it is not stored
            weights[name] = np.zeros(shape.shape, np.float32)
        else:
            missing.append(str(theirs))
    left = [name for name in tensors if not re.fullmatch(family.unused, name)]
    for names, problem in ((missing, "missing"), (left, "left over")):
        if names:
            raise UserError(
                f"{len(names)} tensor(s) are {problem}: {', '.join(names[:5])}. Its config.json and "
                "its weights do not describe one model."
            )
    return weights


def _build(config: ModelConfig, task: TaskConfig) -> Encoder:
    rngs = nnx.Rngs(0)
    model = (Transformer if config.decoder_layers else Encoder)(config, rngs=rngs)
    if task.kind == "masked_lm":
        model.heads[task.kind] = MaskedLMHead(config, task, rngs=rngs)
    elif task.kind == "classification":
        model.heads[task.kind] = ClassificationHead(config, task, len(task.labels), rngs=rngs)
    return model
