"""Writes a model into a new folder, whole or not at all."""

import functools
import importlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import tomli_w
from etils import epath

from attn_jax.config.loading import FORMAT
from attn_jax.config.tables import flatten, nested, to_table
from attn_jax.data.tokenizers.sentence_piece import SentencePieceTokenizer
from attn_jax.errors import UserError, suggestion
from attn_jax.models.weights import Axes
from attn_jax.pretrained.adapters import Adapters, write_peft
from attn_jax.pretrained.families.family import Kind
from attn_jax.pretrained.folder import CONFIG, WEIGHTS, StoredModel, write_tensors
from attn_jax.storage import (
    PathLike,
    as_path,
    children,
    is_remote,
    replacing,
    unwinding_on_signals,
    write_whole,
)

FORMATS = ("attn-jax", "huggingface", "peft", "stablehlo")
# All that an export says of its run: what running and scoring it need. None of these holds a path.
_SHARED_KEYS = re.compile(
    r"(model|task|decode|embed)\..*|tasks\.\w+\.\w+|tokenizer\.(kind|size)"
    r"|train\.(steps|epochs|minutes|seed)"
    r"|(tasks\.\w+\.)?data\.(corpus|source|target|pairs|columns|label|prefix|special_tokens"
    r"|row_length|target_length|too_long|edition|classes|found_columns|found_labels"
    r"|chat_template)"
)


def save_model(
    model: StoredModel,
    name: PathLike,
    format: str,
    kinds: Mapping[str, Kind],
    axes: Mapping[str, Axes],
    adapters: Adapters | None,
    task: str | None = None,
) -> None:
    if format not in FORMATS:
        raise UserError(f"Unknown format {format!r}. {suggestion(format, FORMATS)}")
    if format == "attn-jax" and task is not None:
        raise UserError("This format keeps all of a model's tasks. Leave the task out.")
    write: Callable[..., None] = _write_ours
    if format == "huggingface":
        from attn_jax.pretrained.exporting import write_folder

        write = functools.partial(write_folder, kinds=kinds, axes=axes, name=task)
    if format == "peft":
        if adapters is None:
            raise UserError(
                "PEFT's format holds adapters. Load a run that was trained with lora.rank."
            )
        write = functools.partial(write_peft, kinds=kinds, axes=axes, name=task, adapters=adapters)
    _fill(name, lambda folder: write(folder, model))


def save_files(files: Mapping[str, bytes], name: PathLike) -> None:
    def write(folder: epath.Path) -> None:
        for file, content in files.items():
            write_whole(folder / file, content)

    _fill(name, write)


def _fill(name: PathLike, write: Callable[[epath.Path], None]) -> None:
    folder = as_path(name)
    if folder.exists() and (not folder.is_dir() or children(folder)):
        raise UserError(f"{name} already exists. Name a new folder, or delete it first.")
    if not (is_remote(folder) or folder.exists()):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(folder)) as draft:
            write(as_path(draft))
        return
    # An empty folder may be a mount point or a link, so it is filled where it is.
    with unwinding_on_signals():
        try:
            write(folder)
        except BaseException:
            for path in children(folder):
                path.rmtree() if path.is_dir() else path.unlink()
            raise


def _write_ours(folder: epath.Path, model: StoredModel) -> None:
    for name, content in model.tokenizer.files.items():
        is_proto = name == SentencePieceTokenizer.FILE
        write_whole(folder / "tokenizer" / name, _without_paths(content) if is_proto else content)
    write_tensors(folder / WEIGHTS, model.weights)
    keys = {k: v for k, v in flatten(to_table(model.config)) if _SHARED_KEYS.fullmatch(k)}
    # Last, since it is what makes the folder a model.
    write_whole(folder / CONFIG, tomli_w.dumps({"format": FORMAT} | nested(keys)).encode())


def _without_paths(content: bytes) -> bytes:
    """A SentencePiece model that a user trained records the files that it was trained on."""
    proto = importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto()
    proto.ParseFromString(content)
    size = proto.ByteSize()
    for field in ("input", "model_prefix", "seed_sentencepieces_file"):
        if field in proto.trainer_spec.DESCRIPTOR.fields_by_name:
            proto.trainer_spec.ClearField(field)
    for spec in (proto.normalizer_spec, proto.denormalizer_spec):
        if spec.HasField("normalization_rule_tsv"):
            spec.ClearField("normalization_rule_tsv")
    return content if proto.ByteSize() == size else proto.SerializeToString()
