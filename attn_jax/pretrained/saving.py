"""Writes a model into a new folder, whole or not at all."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from etils import epath

from attn_jax.config import Config, DataConfig, TaskConfig
from attn_jax.errors import UserError, suggestion
from attn_jax.models.weights import Axes
from attn_jax.pretrained.adapters import Adapters, write_peft
from attn_jax.pretrained.families.family import Kind
from attn_jax.pretrained.folder import StoredModel, write_model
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


def save_model(
    model: StoredModel,
    name: PathLike,
    format: str,
    kinds: Mapping[str, Kind],
    axes: Mapping[str, Axes],
    adapters: Adapters | None,
) -> None:
    if format not in FORMATS:
        raise UserError(f"Unknown format {format!r}. {suggestion(format, FORMATS)}")
    write: Callable[..., None] = write_model
    if format == "huggingface":
        from attn_jax.pretrained.exporting import write_folder

        write = functools.partial(write_folder, kinds=kinds, axes=axes)
    if format == "peft":
        if adapters is None:
            raise UserError(
                "PEFT's format holds adapters. Load a run that was trained with lora.rank."
            )
        write = functools.partial(write_peft, kinds=kinds, axes=axes, adapters=adapters)
    _fill(name, lambda folder: write(folder, model._replace(config=_shareable(model.config))))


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


def _shareable(config: Config) -> Config:
    """Without the paths of the machine that trained it."""

    def data(data: DataConfig) -> DataConfig:
        return dataclasses.replace(data, path=None)

    def task(task: TaskConfig) -> TaskConfig:
        return dataclasses.replace(task, data=task.data and data(task.data))

    return dataclasses.replace(
        config,
        init=None,
        data=data(config.data),
        tasks={name: task(settings) for name, settings in config.tasks.items()},
        tokenizer=dataclasses.replace(config.tokenizer, path=None, vectors=None),
    )
