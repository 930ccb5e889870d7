"""Lines in and lines out, for the commands that are filters."""

import argparse
import contextlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attn_jax.data.sequences import in_chunks
from attn_jax.data.text import PACKERS, line_groups, open_bytes, read_texts
from attn_jax.errors import UserError
from attn_jax.parallel import hosts
from attn_jax.pretrained.folder import check_is_no_model_file
from attn_jax.storage import as_path, is_remote, replacing

_GROUP = 4096  # lines: enough to sort into even batches, and few enough to bound the memory
_BULK_BYTES = 8192


def check_files(arguments: argparse.Namespace) -> None:
    """Before the model is loaded, which takes a while."""
    source, target = _named(arguments.input), _named(arguments.output)
    if source:
        if not as_path(source).exists() or as_path(source).is_dir():
            open_bytes(source)
    elif jax.process_count() > 1 and not getattr(arguments, "texts", None):
        raise UserError("With several hosts, give each the same file as --input.")
    _check_is_not_read(target, source, "the input")
    for name in ("shortlist", "glossary"):
        if file := getattr(arguments, name, None):
            _check_is_not_read(target, file, f"the {name}")
    if target:
        check_is_no_model_file(target)
    if target and as_path(target).is_dir():
        raise UserError(f"{target} is a folder. Name a file for --output.")


def _check_is_not_read(target: str | None, source: str | None, what: str) -> None:
    same = bool(source and target and is_remote(target) and as_path(source) == as_path(target))
    with contextlib.suppress(OSError, io.UnsupportedOperation):
        read = os.stat(as_path(source)) if source else os.fstat(sys.stdin.fileno())
        written = os.stat(as_path(target)) if target else os.fstat(sys.stdout.fileno())
        same = stat.S_ISREG(read.st_mode) and os.path.samestat(read, written)
    if same:
        raise UserError(f"{target or 'The output'} is {what} too. Write to another file.")


def is_bulk(name: str | None) -> bool:
    """Whether the input is a local file with enough in it to keep every core busy."""
    try:
        return (
            os.stat(os.path.expanduser(_named(name) or "") or sys.stdin.fileno()).st_size
            >= _BULK_BYTES
        )
    except (OSError, io.UnsupportedOperation):
        return False


def input_groups(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """From a pipe or a terminal, whatever has arrived is answered without waiting for more."""
    if getattr(arguments, "texts", None):
        yield arguments.texts
    elif source := _named(arguments.input):
        yield from in_chunks(read_texts(source, encoding=arguments.encoding), _GROUP)
    else:
        for lines in line_groups(sys.stdin.buffer, "standard input", encoding=arguments.encoding):
            yield from in_chunks(lines, _GROUP)


@contextlib.contextmanager
def output_lines(arguments: argparse.Namespace) -> Iterator[Callable[[Iterable[str]], None]]:
    """A function that writes lines in UTF-8. A file appears only once it is complete."""
    with contextlib.ExitStack() as stack:
        file = _open_output(_named(arguments.output) if hosts.is_first() else os.devnull, stack)

        def write(lines: Iterable[str]) -> None:
            file.write("".join(f"{line}\n" for line in lines).encode())
            file.flush()

        yield write


@contextlib.contextmanager
def output_vectors(
    arguments: argparse.Namespace, width: int
) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that writes rows of float32: to a `.npy` file, or else as a JSON array a line."""
    name = _named(arguments.output) or ""
    if ".np" in name.lower()[-8:] and not name.lower().endswith(".npy"):
        raise UserError(f"{name} cannot be written as it goes. End its name in .npy, or in .jsonl.")
    if not (name.lower().endswith(".npy") and hosts.is_first()):
        with output_lines(arguments) as write:
            yield lambda rows: write(map(_as_json, rows))
        return
    with contextlib.ExitStack() as stack:
        file = _open_output(name, stack)
        if not file.seekable():
            raise UserError(
                f"{name} is a pipe, and a .npy file's header is written last. Use JSON Lines."
            )

        def write_header(count: int) -> int:  # NumPy leaves room in it for any count
            file.seek(0)
            about = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
            np.lib.format.write_array_header_1_0(file, about)
            return file.tell()

        start = write_header(0)
        yield lambda rows: file.write(rows.astype("<f4").tobytes())
        write_header((file.tell() - start) // (4 * width))


def _as_json(row: np.ndarray) -> str:
    """Nine digits give each float32 back exactly."""
    return "[" + ", ".join(["%.9g"] * len(row)) % tuple(row.tolist()) + "]"


def _open_output(name: str | None, stack: contextlib.ExitStack) -> Any:
    if name is None:
        return sys.stdout.buffer
    file: Any
    if is_remote(name):
        file = stack.enter_context(_uploading(name))
    else:
        path = Path(as_path(name))
        if not path.exists() or path.is_file():  # and not a device or a named pipe
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            path = stack.enter_context(replacing(path.resolve()))
        file = stack.enter_context(path.open("wb"))
    pack = PACKERS.get(os.path.splitext(name)[1])
    return stack.enter_context(pack(file, "wb")) if pack else file


@contextlib.contextmanager
def _uploading(name: str) -> Iterator[io.BytesIO]:
    yield (buffer := io.BytesIO())
    as_path(name).write_bytes(buffer.getvalue())


def _named(name: str | None) -> str | None:
    return None if name in ("-", "/dev/stdin", "/dev/stdout") else name
