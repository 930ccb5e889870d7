"""Reads a folder of PEFT's LoRA adapters as one model: its base, with the adapters merged in."""

import contextlib
import math
import re

import numpy as np
from etils import epath

from attn_jax.errors import UserError
from attn_jax.pretrained.families.family import Family, Json
from attn_jax.pretrained.folder import Tensors, read_tensors
from attn_jax.pretrained.sources import ADAPTER_CONFIG, Source, open_source

_WEIGHTS = "adapter_model.safetensors"
_TOKENIZER = re.compile(r"tokenizer.*|vocab\..*|merges\.txt|.*tokens.*\.json|.*\.(model|spm|jinja)")
# Each makes the model more than its base and a sum of products.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora"),
    *("trainable_token_indices", "use_bdlora", "arrow_config"),
)
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_PART = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?")


def with_adapters(source: Source) -> Source:
    """The source itself, unless it has adapters in place of a model."""
    try:
        if source.fetch("config.json") or not source.fetch(ADAPTER_CONFIG):
            return source
    except UserError:  # the Hub has no config.json
        with contextlib.suppress(UserError):
            if source.fetch(ADAPTER_CONFIG):
                return Adapted(source)
        raise
    return Adapted(source)


class Adapted(Source):
    """The base's files, but for a tokenizer that was saved with the adapters."""

    def __init__(self, adapters: Source) -> None:
        super().__init__(adapters.name)
        self._adapters, self._settings = adapters, (settings := adapters.json(ADAPTER_CONFIG))
        start = settings.get("init_lora_weights", True)
        odd = [key for key in _UNSUPPORTED if settings.get(key)]
        odd += ["peft_type"] * (settings.get("peft_type") != "LORA")
        odd += ["init_lora_weights"] * (start not in (True, False, "gaussian", "eva", "orthogonal"))
        for key in odd:
            raise UserError(
                f"Its adapters have {key}={settings.get(key)}, and only LoRA and DoRA over an unchanged "
                "base can be read. Merge them in PEFT, with merge_and_unload(), and save that."
            )
        name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        cure = (
            f"Set base_model_name_or_path, in its {ADAPTER_CONFIG}, to the model that they adapt."
        )
        if not name:
            raise UserError(f"Its adapters name no base model. {cure}")
        try:
            self._base = open_source(f"{name}@{revision}" if revision else name)
            if not self._base.fetch("config.json") and not self._base.unknown:
                raise UserError(f"{name} has no config.json.")
        except UserError as error:
            raise UserError(f"The base of its adapters cannot be opened. {error} {cure}") from None
        self.unknown, self.why_unknown = self._base.unknown, f"it is a file of {name}"

    def fetch(self, file: str) -> epath.Path | None:
        is_own = _TOKENIZER.fullmatch(file) and self._adapters.fetch("tokenizer_config.json")
        return (self._adapters if is_own else self._base).fetch(file)

    def json(self, file: str) -> Json:
        found = super().json(file)
        if file == "config.json" and (head := _HEADS.get(self._settings.get("task_type", ""))):
            old = (found.get("architectures") or ["Model"])[0]
            found["architectures"] = [re.sub(r"(For[A-Z]\w+|(LMHead)?Model)$", head, old)]
            found["architectures"] *= old != "Model"
        return found

    def merged(self, tensors: Tensors, family: Family) -> Tensors:
        """`tensors` are the base's, named as in a model with a head."""
        if (path := self._adapters.fetch(_WEIGHTS)) is None:
            raise UserError(
                f"It has no {_WEIGHTS}, and a pickle is never loaded. Save it again with PEFT."
            )
        own = {n.removeprefix("base_model.model."): t for n, t in read_tensors(path).items()}
        tensors, layers = dict(tensors), dict[str, Tensors]()

        def in_base(name: str) -> str:
            return family.prefix + name if family.prefix + name in tensors else name

        for name, tensor in own.items():
            if part := _PART.fullmatch(name):
                layers.setdefault(part[1], {})[part[2].replace("_embedding", "")] = tensor
            elif "lora_" in name:
                raise UserError(f"Its adapters have {name}, which is no part of LoRA that we know.")
            else:  # a head, or a bias, that was trained whole
                tensors[in_base(name.replace(".base_layer", ""))] = tensor
        tables = [family.expanded(name) for names in family.embeddings.values() for name in names]
        if touched := {in_base(f"{layer}.weight") for layer in layers}.intersection(tables):
            # Tied matrices part ways, since an adapter is on one use of them.
            shared = next(tensors[name] for name in tables if name in tensors)
            is_read = touched if family.fixed.get("decoder_layers") == 0 else tables
            tensors = dict.fromkeys(is_read, shared) | tensors
        for layer, parts in layers.items():
            name = in_base(f"{layer}.weight")
            is_turned = f"{layer}.lora_embedding_A" in own or re.fullmatch(
                family.inputs_first, name
            )
            weight = tensors.get(name, np.zeros(0))
            weight = self._adapted(layer, weight.T if is_turned else weight, parts)
            tensors[name] = weight.T if is_turned else weight
        return tensors

    def _adapted(self, layer: str, weight: np.ndarray, parts: Tensors) -> np.ndarray:
        """`weight` is `[outputs, inputs]`."""
        down, up = (parts.get(f"lora_{name}", np.zeros((0, 0))) for name in "AB")
        if weight.shape != (len(up), down.shape[1]) or len(down) != up.shape[1]:
            raise UserError(
                f"Its adapter of {layer} fits no layer of {self._base.name}. Check "
                f"base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        own = (self._settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in own if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        rank = math.sqrt(len(down)) if self._settings.get("use_rslora") else len(down)
        weight = weight + next(alphas, self._settings.get("lora_alpha", 8)) / rank * up @ down
        if (lengths := parts.get("lora_magnitude_vector")) is None:
            return weight
        return weight * (lengths / np.linalg.norm(weight, axis=1))[:, None]
