"""Our model folder: `config.toml`, `tokenizer/` and `model.safetensors`. A finished run is one too."""

import os
import re
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from attn_jax.config import Config
from attn_jax.config.loading import dumps, loads
from attn_jax.data import Tokenizer
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path, is_remote, local_copy, write_whole

CONFIG, WEIGHTS, RECORD = "config.toml", "model.safetensors", "run.json"
_MARKERS = (CONFIG, "config.json", "study.json")
# Ours, and Hugging Face's.
_MODEL_FILES = re.compile(
    r"(tokenizer|checkpoints|scores|tensorboard)/.*|config\.toml|metrics\.jsonl|(vocab|merges)\.txt"
    r"|(run|base|study|test|vocab|tokenizer|added_tokens|special_tokens_map|\w*config|[^/]*\.index)\.json"
    r"|[^/]*\.(safetensors|msgpack|model|spm|bin)"
)
Tensors = dict[str, np.ndarray]


class StoredModel(NamedTuple):
    config: Config
    tokenizer: Tokenizer
    weights: Tensors


def is_run(folder: epath.Path) -> bool:
    return (folder / RECORD).exists()


def check_is_no_model_file(name: PathLike) -> None:
    """Before a file is written. Other files may well be kept in a model's folder."""
    given = as_path(name)
    for path in {given, given if is_remote(given) else as_path(os.path.realpath(given))}:
        for folder in path.parents if path.exists() else ():
            inside = "/".join(path.parts[len(folder.parts) :])
            if _MODEL_FILES.fullmatch(inside) and any((folder / m).exists() for m in _MARKERS):
                raise UserError(f"{name} is a file of {folder}. Write to another file.")


def read_config(folder: epath.Path) -> Config:
    return loads((folder / CONFIG).read_bytes(), str(folder / CONFIG))


def write_config(folder: epath.Path, config: Config) -> None:
    write_whole(folder / CONFIG, dumps(config).encode())


def write_tokenizer(folder: epath.Path, tokenizer: Tokenizer) -> None:
    for name, content in tokenizer.files.items():
        write_whole(folder / "tokenizer" / name, content)


def read_tensors(path: epath.Path) -> Tensors:
    """In float32, whatever precision they were stored in."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    try:
        with local_copy(path) as file:  # from bytes, safetensors reads no bfloat16
            tensors = safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Fetch it again.") from None
    return {name: tensors.pop(name).astype(np.float32, copy=False) for name in list(tensors)}


def write_tensors(
    path: epath.Path, tensors: Tensors, *, metadata: dict[str, str] | None = None
) -> None:
    # safetensors writes an array's memory as it lies, which would scramble a transposed one.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_whole(path, safetensors.numpy.save(contiguous, metadata))


def read_model(folder: epath.Path) -> StoredModel:
    return StoredModel(read_config(folder), load_tokenizer(folder), read_tensors(folder / WEIGHTS))
