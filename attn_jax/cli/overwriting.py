"""Refuses, before any work, to write a command's output over a file that it or its model needs."""

import argparse
import contextlib
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import TextIO

from etils import epath

from attn_jax.cli import streams
from attn_jax.config import DataConfig
from attn_jax.config.schema import named_tasks
from attn_jax.data.examples import directions
from attn_jax.data.examples.tagged import Tagged
from attn_jax.data.files.finding import find_files
from attn_jax.errors import UserError
from attn_jax.pretrained import folder as model_folder
from attn_jax.storage import PathLike, as_path, is_remote
from attn_jax.tasks.base import KINDS, Task
from attn_jax.tasks.running_text import Corpus

# A study's folder does not say which file it came from, nor does a module what else it reads.
_WRITTEN_BY_HAND = {".toml": "a config or a study", ".py": "code"}


def check_output(arguments: argparse.Namespace) -> None:
    """The commands that write a folder take only a new one, or their own."""
    if arguments.command in ("report", "attention") or vars(arguments).get("by_position"):
        target = arguments.out
    elif hasattr(arguments, "output"):
        target = streams.named(arguments.output)
    else:
        return
    if target is not None:
        if not (path := as_path(target)).exists():
            return
        if path.is_dir():
            raise UserError(f"{target} is a folder. Name a file to write.")
        model_folder.check_is_no_model_file(target)
        if what := _WRITTEN_BY_HAND.get(os.path.splitext(os.path.realpath(path))[1]):
            raise UserError(f"{target} is {what}. Write to another file.")
    for what, name in _needed(arguments, named=target is not None):
        if _same(name, target):
            raise UserError(f"{target or 'The output'} is {what} too. Write to another file.")


def _needed(arguments: argparse.Namespace, *, named: bool) -> Iterator[tuple[str, PathLike | None]]:
    yield from streams.files_read(arguments).items()
    for name in arguments.imports:
        yield "imported", getattr(sys.modules.get(name), "__file__", None) or name
    # The shell has emptied a file that it redirects to, so that is past saving.
    for folder in _model_folders(arguments) if named else ():
        for name in _data_of(folder):
            yield f"data of {folder}", name


def _model_folders(arguments: argparse.Namespace) -> list[epath.Path]:
    from attn_jax.runner import study_folder  # slow to import, and most outputs are new files

    names = vars(arguments).get("folders") or vars(arguments).get("models") or [arguments.model]
    folders = list(map(as_path, names))
    for study in [folder for folder in folders if (folder / study_folder.MANIFEST).exists()]:
        folders += [run for entry in study_folder.read(study) for run in entry.runs]
    return [folder for folder in folders if (folder / model_folder.CONFIG).exists()]


def _data_of(run: epath.Path) -> list[PathLike]:
    """By their names alone, so that a large corpus costs nothing."""
    from attn_jax.runner import record

    config, found = model_folder.read_config(run), list[PathLike]()
    began_in = record.read(run).get("working_folder", ".") if model_folder.is_run(run) else "."
    with contextlib.chdir(began_in if os.path.isdir(began_in) else "."):
        found += map(as_path, filter(None, (config.tokenizer.path, config.tokenizer.vectors)))
        for task in named_tasks(config).values():
            corpora = (own := task.data or config.data), *directions.corpora(own).values()
            for data in (
                each for one in corpora for each in directions.for_each_pair(one).values()
            ):
                found += _splits(data, any_names=issubclass(KINDS.get(task.kind, Task), Corpus))
    return found


def _splits(data: DataConfig, *, any_names: bool) -> Iterator[epath.Path]:
    for split in (data.train, data.validation, data.test or "test"):
        for language in (data.source, data.target):
            name = directions.split_of_pair(data, split).replace("{lang}", language)
            suffixes = (f".{language}", f".{language}.txt", *Tagged.suffixes)  # tables' too
            with contextlib.suppress(UserError):  # it is not there, and cannot be lost
                yield from find_files(data, name, suffixes, any_names=any_names)


def _same(read: PathLike | None, written: PathLike | None) -> bool:
    if read and written and (is_remote(read) or is_remote(written)):
        return as_path(read) == as_path(written)
    files = _status(read, sys.stdin), _status(written, sys.stdout)
    return bool(files[0] and files[1] and os.path.samestat(files[0], files[1]))


def _status(name: PathLike | None, otherwise: TextIO) -> os.stat_result | None:
    """The status of a regular file, which its links share. A device or a pipe loses nothing."""
    with contextlib.suppress(OSError, io.UnsupportedOperation):
        status = os.stat(as_path(name)) if name else os.fstat(otherwise.fileno())
        return status if stat.S_ISREG(status.st_mode) else None
    return None
