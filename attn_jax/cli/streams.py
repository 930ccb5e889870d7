"""Lines in and lines out, for the commands that are filters."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attn_jax.data.batching.sequences import in_chunks
from attn_jax.data.files.text import PACKERS, line_groups, open_bytes, read_texts
from attn_jax.errors import UserError
from attn_jax.parallel import hosts
from attn_jax.storage import as_path, is_remote, replacing

_GROUP = 4096  # lines: enough to sort into even batches, and few enough to bound the memory
_BULK_BYTES = 8192
_READ = {
    "shortlist": "the shortlist",
    "glossary": "the glossary",
    "context_file": "the context",
    "source": "the source",
    "reference": "the reference",
    "data": "the data",
}


def files_read(arguments: argparse.Namespace) -> dict[str, str | None]:
    """The files of text that a command reads, by what each is to it. None is standard input."""
    found = {what: name for flag, what in _READ.items() if (name := getattr(arguments, flag, None))}
    if hasattr(arguments, "input") and not getattr(arguments, "texts", None):
        found["the input"] = named(arguments.input)
    return found


def check_input(arguments: argparse.Namespace) -> None:
    """Before the model is loaded, which takes a while."""
    source, texts = named(arguments.input), getattr(arguments, "texts", None)
    if texts and arguments.input is not None:
        raise UserError("There are texts in the command, and --input too. Give one or the other.")
    if source and (not as_path(source).exists() or as_path(source).is_dir()):
        open_bytes(source)
    if not (source or texts) and jax.process_count() > 1:
        raise UserError("With several hosts, give each the same file as --input.")


def is_rereadable(name: str | None) -> bool:
    return os.path.isfile(os.path.expanduser(named(name) or ""))


def is_bulk(name: str | None) -> bool:
    """Whether the input is a local file with enough in it to keep every core busy."""
    try:
        return (
            os.stat(os.path.expanduser(named(name) or "") or sys.stdin.fileno()).st_size
            >= _BULK_BYTES
        )
    except (OSError, io.UnsupportedOperation):
        return False


def numbered_groups(arguments: argparse.Namespace) -> Iterator[tuple[list[str], range]]:
    """The input's lines, with their numbers."""
    first = 1
    for lines in _groups(arguments):
        yield lines, range(first, first + len(lines))
        first += len(lines)


def _groups(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """From a pipe or a terminal, whatever has arrived is answered without waiting for more."""
    if getattr(arguments, "texts", None):
        yield arguments.texts
    elif source := named(arguments.input):
        yield from in_chunks(read_texts(source, encoding=arguments.encoding), _GROUP)
    else:
        for lines in line_groups(sys.stdin.buffer, "standard input", encoding=arguments.encoding):
            yield from in_chunks(lines, _GROUP)


@contextlib.contextmanager
def output_lines(arguments: argparse.Namespace) -> Iterator[Callable[[Iterable[str]], None]]:
    """A function that writes lines in UTF-8. A file appears only once it is complete."""
    with contextlib.ExitStack() as stack:
        file = _open_output(named(arguments.output) if hosts.is_first() else os.devnull, stack)

        def write(lines: Iterable[str]) -> None:
            file.write("".join(f"{line}\n" for line in lines).encode())
            file.flush()

        yield write


@contextlib.contextmanager
def output_vectors(
    arguments: argparse.Namespace, width: int
) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that writes rows of float32: to a `.npy` file, or else as a JSON array a line."""
    name = named(arguments.output) or ""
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


def named(name: str | None) -> str | None:
    return None if name in ("-", "/dev/stdin", "/dev/stdout") else name
