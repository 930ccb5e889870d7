"""A run's low-rank adapters alone: what they were trained on top of, and PEFT's format for them."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from etils import epath

from attn_jax.config import LoraConfig
from attn_jax.errors import UserError
from attn_jax.models.lora import DOWN, UP, is_adapter
from attn_jax.models.weights import Axes
from attn_jax.pretrained.families.family import Kind
from attn_jax.pretrained.folder import StoredModel, Tensors, write_tensors
from attn_jax.pretrained.sources import ADAPTER_CONFIG, Hub
from attn_jax.storage import PathLike, as_path, is_remote, write_whole

_BASE, BASE_WEIGHTS = "base.json", "base.safetensors"
_TASK_TYPES = {
    "SEQ_2_SEQ_LM": ("ConditionalGeneration", "MTModel"),
    "CAUSAL_LM": ("CausalLM", "LMHeadModel"),
    "SEQ_CLS": ("SequenceClassification",),
    "TOKEN_CLS": ("TokenClassification",),
    "QUESTION_ANS": ("QuestionAnswering",),
}


@dataclasses.dataclass(frozen=True)
class Base:
    """The model that a run adapts, as its folder records it."""

    name: str
    sources: dict[str, str]
    """For each base weight, its name in that model."""
    digest: str
    pinned: str | None = None
    """`NAME@COMMIT` of a model on the Hub."""
    path: str | None = None
    """Of any other, in full. It is read only if the run has no copy, as in format 1."""

    @classmethod
    def read(cls, run: epath.Path) -> "Base":
        try:
            return cls(**json.loads((run / _BASE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise UserError(
                f"{run / _BASE} is missing or damaged. Restore it from a copy."
            ) from None

    def place(self, init: str) -> PathLike:
        """Where to load it from, given the `init` that the run has now."""
        if init != self.name:
            return init
        return self.on_the_hub or as_path(
            self.path if self.path and as_path(self.path).exists() else init
        )

    @property
    def on_the_hub(self) -> str | None:
        """Format 1 has no commit, and gives a local model's `path`."""
        return None if self.path or is_remote(self.name) else self.pinned or self.name

    def weights_among(self, theirs: Tensors) -> Tensors | None:
        """None unless they are the weights that the run began with."""
        found = {ours: theirs[name] for ours, name in self.sources.items() if name in theirs}
        return found if _digest(found) == self.digest else None


def keep_base(run: epath.Path, init: str, sources: dict[str, str], weights: Tensors) -> None:
    """Records a new run's base weights, so that it opens whatever becomes of `init`."""
    path = str(as_path(init)) if as_path(init).exists() else None
    if pinned := None if path else Hub(init).pinned():
        (run / BASE_WEIGHTS).unlink(missing_ok=True)  # from a start that reached no checkpoint
    else:
        write_tensors(run / BASE_WEIGHTS, {theirs: weights[n] for n, theirs in sources.items()})
    base = Base(init, sources, _digest({name: weights[name] for name in sources}), pinned, path)
    write_whole(run / _BASE, json.dumps(dataclasses.asdict(base), indent=1).encode())


class Adapters(NamedTuple):
    config: LoraConfig
    base: str | None
    """Its name on the Hub, if it has one."""
    trained: Tensors
    """Their matrices, and any weights that the base lacks, such as a new classifier's."""


def write_peft(
    folder: epath.Path,
    stored: StoredModel,
    kinds: Mapping[str, Kind],
    axes: Mapping[str, Axes],
    name: str | None,
    adapters: Adapters,
) -> None:
    """`stored` is the merged model, of which only a head is written."""
    from attn_jax.pretrained.exporting import as_a_family

    whole = stored._replace(weights=stored.weights | adapters.trained)
    family, kind, _, _, model, weights = as_a_family(
        whole, kinds, {**axes, **_axes(axes, adapters.trained)}, name
    )
    architecture, layers = kind.huggingface_heads[family.model_type]

    def their_name(name: str) -> str | None:
        found = family.their_name(name, kind, gated=model.gated)
        return found and (
            found if layers or kind.needs_decoder else found.removeprefix(family.prefix)
        )

    # PEFT replaces a classifier whole, so all of such a head goes with the adapters.
    head = {n: their_name(n) for n in weights if n.startswith("heads.") and "classifier" in layers}
    lost = [n for n in adapters.trained if n in weights and not (is_adapter(n) or head.get(n))]
    if lost := [name for name in lost if ".next_sentence." not in name]:
        raise UserError(
            f"This run also trained {lost[0]}, which PEFT's format has no place for. Export it with "
            "--format huggingface, which merges the adapters."
        )
    tensors = {
        str(theirs): weights[n].T if n.endswith(".kernel") else weights[n]
        for n, theirs in head.items()
    }
    modules = {re.sub(r"(?<=^classifier)\..*|\.(weight|bias)$", "", name) for name in tensors}
    parts = dict[str, dict[int, tuple[np.ndarray, np.ndarray]]]()
    for layer in (name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)):
        module, _, part = str(their_name(f"{layer}.kernel")).removesuffix(".weight").partition("/")
        parts.setdefault(module, {})[int(part or 0)] = (
            weights[layer + DOWN].T,
            weights[layer + UP].T,
        )
    for module, own in parts.items():
        down, up = _fused(own, family.fused.get(module.rpartition(".")[2], 1))
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}

    rank, scale = adapters.config.rank or 0, adapters.config.scale
    wider = {module: rank * len(own) for module, own in parts.items() if len(own) > 1}
    base, _, revision = (adapters.base or "").partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": next(
            (name for name, ends in _TASK_TYPES.items() if architecture.endswith(ends)), None
        ),
        "base_model_name_or_path": base or None,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": wider,
        "alpha_pattern": {module: scale * each for module, each in wider.items()},
        "target_modules": sorted(parts),
        "modules_to_save": sorted(modules) or None,
        "fan_in_fan_out": bool(family.inputs_first),
    }
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    write_tensors(folder / "adapter_model.safetensors", named, metadata={"format": "pt"})
    write_whole(folder / ADAPTER_CONFIG, json.dumps(config, indent=2).encode())


def _axes(axes: Mapping[str, Axes], names: Collection[str]) -> dict[str, Axes]:
    """Of the adapters, from those of the kernels that they adapt."""
    kernels = {
        n.removesuffix(DOWN): axes[n.removesuffix(DOWN) + ".kernel"]
        for n in names
        if n.endswith(DOWN)
    }
    downs: dict[str, Axes] = {layer + DOWN: (own[0], None) for layer, own in kernels.items()}
    return downs | {layer + UP: (None, own[1]) for layer, own in kernels.items()}


def _fused(
    parts: Mapping[int, tuple[np.ndarray, np.ndarray]], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """One adapter for a layer that is `count` of ours. Its rank is the sum of theirs."""
    ups = [
        np.kron(np.eye(count, dtype=np.float32)[:, [place]], up) for place, (_, up) in parts.items()
    ]
    return np.concatenate([down for down, _ in parts.values()]), np.concatenate(ups, axis=1)


def _digest(weights: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(repr((name, weights[name].shape)).encode())
        digest.update(np.ascontiguousarray(weights[name], "<f4").data)
    return digest.hexdigest()
