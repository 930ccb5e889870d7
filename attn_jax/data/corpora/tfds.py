"""TensorFlow Datasets as a source of text, read without TensorFlow."""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from attn_jax.data.corpora import tfds_preparing
from attn_jax.data.files.splits import MissingSplit, Split, spellings
from attn_jax.errors import UserError, first_line, suggestion
from attn_jax.storage import as_path, cache_folder, is_remote

_READ_AT_ONCE = 4096


def feature_names(name: str) -> tuple[list[str], list[str]]:
    """The names of a data set's text features, and of its class labels."""
    kinds, features = _library().features, _builder(name).info.features
    return (
        [key for key, feature in features.items() if isinstance(feature, kinds.Text)],
        [key for key, feature in features.items() if isinstance(feature, kinds.ClassLabel)],
    )


def open_split(name: str, split: str, features: Sequence[str]) -> Split:
    """Records of these features. A class label comes as its name."""
    builder = _builder(name)
    info = builder.info
    for feature in features:
        if feature not in info.features:
            raise UserError(
                f"{name} has no feature {feature}. {suggestion(feature, info.features.keys())} The "
                "keys data.source, data.target, data.columns and data.label choose features."
            )
    if tfds_preparing.make_ready(builder, _bucket(name)):
        info = (builder := _builder(name)).info
    # A split may carry a slice, as in train[:1%].
    found = next((s for s in spellings(split) if re.split(r"[\[+]", s)[0] in info.splits), None)
    if found is None:
        raise MissingSplit(f"{name} has no split {split}. {suggestion(split, info.splits)}")
    if info.file_format is None or info.file_format.value != "array_record":
        raise UserError(
            f"{builder.data_dir} was prepared in a format that needs TensorFlow. Prepare it again "
            'with file_format="array_record", or point TFDS_DATA_DIR at another folder.'
        )

    def as_text(feature: str, value: Any) -> str:
        if hasattr(info.features[feature], "int2str"):
            return info.features[feature].int2str(int(value)) if value >= 0 else ""
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

    def read() -> Iterator[tuple[str, ...]]:
        source = builder.as_data_source(split=found)
        for start in range(0, len(source), _READ_AT_ONCE):
            indices = list(range(start, min(start + _READ_AT_ONCE, len(source))))
            for record in source.__getitems__(indices):
                yield tuple(as_text(feature, record[feature]) for feature in features)

    parts = re.findall(r"(?:^|\+)\s*([\w-]+)", found)
    shards = sorted(
        {s for n in parts for s in as_path(builder.data_dir).glob(f"*-{n}.array_record*")}
    )
    return Split(f"{name} ({found})", read, shards, (found, tuple(features)))


def _library() -> Any:
    try:
        return importlib.import_module("tensorflow_datasets")
    except ImportError:
        raise UserError('data.tfds needs the tfds extra: pip install ".[tfds]".') from None


def _is_folder(name: str) -> bool:
    return bool((as_path(name) / tfds_preparing.INFO).exists())


def _bucket(name: str) -> str | None:
    """`$TFDS_DATA_DIR`, where that is in a bucket. ArrayRecord cannot write there."""
    root = os.environ.get("TFDS_DATA_DIR", "")
    return root if is_remote(root) and not _is_folder(name) else None


def _builder(name: str) -> Any:
    tfds = _library()
    if _is_folder(name):
        return tfds.builder_from_directory(str(as_path(name)))
    if wmt := re.match(r"wmt\d\d", name):  # TFDS does not find these builders by itself
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"tensorflow_datasets.translate.{wmt[0]}")
    try:
        return tfds.builder(name, data_dir=cache_folder("tfds") if _bucket(name) else None)
    except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
        raise UserError(
            f"data.tfds: {name} is no prepared folder and no data set: {first_line(error)}"
        ) from None
