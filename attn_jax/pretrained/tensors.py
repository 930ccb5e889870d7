"""The weights of a Hugging Face model, under the names that PyTorch gives them. Never a pickle."""

import re
from pathlib import PurePosixPath

import numpy as np
from etils import epath
from flax import serialization, traverse_util

from attn_jax.errors import UserError, first_line
from attn_jax.pretrained.folder import Tensors, read_tensors
from attn_jax.pretrained.sources import Source


def read_weights(source: Source) -> Tensors:
    for file, read in (("model.safetensors", read_tensors), ("flax_model.msgpack", _read_flax)):
        if (whole := source.fetch(file)) is not None:
            return read(whole)
        tensors: Tensors = {}
        for shard in sorted(set(source.json(f"{file}.index.json").get("weight_map", {}).values())):
            if (
                PurePosixPath(shard).name != shard
                or "\\" in shard
                or not (path := source.fetch(shard))
            ):
                raise UserError(f"Its index names {shard}, which is not a file in its folder.")
            tensors |= read(path)
        if tensors:
            return tensors
    raise UserError(
        "It has no model.safetensors and no flax_model.msgpack, and a pickle such as "
        "pytorch_model.bin is never loaded. Save it again with Transformers, or name a revision "
        "that has safetensors, as in NAME@refs/pr/1."
    )


def _read_flax(path: epath.Path) -> Tensors:
    """Flax has the same tree, with its own names for the leaves, and its kernels transposed."""
    try:
        flat = traverse_util.flatten_dict(serialization.msgpack_restore(path.read_bytes()), sep=".")
        arrays = {name: np.asarray(array, np.float32) for name, array in flat.items()}
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Fetch it again.") from None
    return {
        re.sub(r"\.(kernel|scale|embedding)$", ".weight", name): (
            array.T if name.endswith(".kernel") else array
        )
        for name, array in arrays.items()
    }
