"""What there is to say about a family of Hugging Face models: settings, and names of weights."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

Json = dict[str, Any]


class Kind(Protocol):
    """What a task's class says of Hugging Face. `Task` describes each."""

    needs_decoder: bool
    needs_encoder: bool
    huggingface_heads: Mapping[str, tuple[str, Mapping[str, str]]]

    def from_huggingface(self, config: Json, head: Callable[[str], Any]) -> Any: ...

    def to_huggingface(self, settings: Any) -> Json: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    fixed: Mapping[str, Any]
    """The `model` keys that every member has."""
    keys: Mapping[str, str]
    """From the keys of `config.json` to our `model` keys. Two that lead to one must agree."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Of `config.json`."""
    required: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Keys of `config.json` that we follow at this value only."""
    read: Callable[[Json], Json] = lambda config: {}
    """The `model` keys that take more than renaming."""
    write: Callable[[Any], Json] = lambda model: {}
    """The reverse of `read`."""
    position_offset: Callable[[Json], int] = lambda config: 0
    """Unused rows at the start of a position table."""
    pooler_activation: str = "tanh"
    read_task: Callable[[Json], Json] = lambda config: {}
    """The `task` keys in which its heads differ from BERT's."""
    write_task: Callable[[Any], Json] = lambda task: {}
    """The reverse of `read_task`."""
    tokenizer_class: str | None = None
    """Where the model's files name none, and it matters."""

    suits: Callable[[Any], bool] = lambda tokenizer: True
    """For an export, where only the tokenizer tells this family from a later one."""

    prefix: str
    """Of the body's tensors. A checkpoint without a head lacks it."""
    names: Mapping[str, str]
    """From our layers and tables to theirs. `#` is a layer's number, and `~` the prefix."""
    embeddings: Mapping[str, tuple[str, ...]]
    """For the source, the target and the output: the tensors that may hold the matrix."""
    unused: str = ""
    """A pattern of tensors that may be left over."""
    zero_if_absent: str = ""
    """A pattern of biases that a model may lack."""
    fused: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Layers that are so many of ours in one. `names` calls their parts `layer/0`, `layer/1` and so on."""
    inputs_first: str = ""
    """A pattern of kernels that are stored as `[inputs, outputs]`, which is unlike PyTorch's."""

    def task_settings(self, config: Json) -> Json:
        """The `task` keys that give a head the form that it has in this family."""
        berts = {
            "pooling": "first",
            "pooler_activation": self.pooler_activation,
            "head_norm": False,
        }
        return berts | self.read_task(config)

    def unfused(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        parted = dict[str, np.ndarray]()
        for name, tensor in tensors.items():
            layer, _, kind = name.rpartition(".")
            tensor = self._turned(name, tensor)
            if count := self.fused.get(layer.rpartition(".")[2]):
                parted |= {
                    f"{layer}/{n}.{kind}": part
                    for n, part in enumerate(np.array_split(tensor, count))
                }
            else:
                parted[name] = tensor
        return parted

    def fused_again(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The reverse of `unfused`."""
        parts = dict[str, list[np.ndarray]]()
        for name in sorted(tensors):
            parts.setdefault(re.sub(r"/\d", "", name), []).append(tensors[name])
        return {
            name: self._turned(name, np.concatenate(each) if each[1:] else each[0])
            for name, each in parts.items()
        }

    def _turned(self, name: str, tensor: np.ndarray) -> np.ndarray:
        return tensor.T if re.fullmatch(self.inputs_first, name) else tensor

    def their_name(self, name: str, kind: Kind, *, gated: bool = False) -> str | None:
        """The tensor for one of our weights, other than the embedding matrices."""
        names = self.names
        if name.startswith("heads."):
            names, name = kind.huggingface_heads[self.model_type][1], name.split(".", 2)[2]
        number = re.search(r"\.(\d+)\.", name)
        general = name.replace(number[0], ".#.") if number else name
        layer, _, part = general.rpartition(".")
        if gated and f"{layer} beside a gate" in names:
            layer += " beside a gate"
        if general in names:
            found = names[general]
        elif layer in names:
            found = names[layer] + (".bias" if part == "bias" else ".weight")
        else:
            return None
        return self.expanded(found).replace("#", number[1] if number else "")

    def expanded(self, name: str) -> str:
        return name.replace("~", self.prefix)


def below(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {ours + name: theirs + other for name, other in names.items()}


def attention(ours: str, theirs: str, *projections: str) -> dict[str, str]:
    names = dict(zip(("query", "key", "value", "output"), projections, strict=True))
    return below(f"{ours}.", f"{theirs}.", names)
