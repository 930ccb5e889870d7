"""The one way in for text: files and pipes, compressed or not, as lines."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import zlib
from collections.abc import Iterator
from typing import Any

from attn_jax.data.files.markup import refuse_markup
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path

PACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED_SUFFIXES = tuple(PACKERS)
MAX_LINE = 10_000_000
"""Characters. Past this, the file is not one text a line, and reading on would only fill memory."""

_CHUNK = 1 << 18
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\x00": lzma.open}
_UNPACKERS |= {b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
    b"%PDF-": "a PDF. Save its text as a text file",
    b"PAR1\x15": "a Parquet file, where lines of text are due. Name it .parquet, if it is a table",
}
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKED = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")
# No text holds a zero, so that can mark the place of bytes that are not of the encoding.
codecs.register_error(_AS_ZERO := "attn_jax.zero", lambda error: ("\0", len(error.object)))  # type: ignore[attr-defined]


def read_lines(path: PathLike, *, encoding: str | None = None) -> Iterator[str]:
    """A file's lines, without their ends.

    Only LF and CRLF end a line (and CR, in a file without LF). Compression is known by content. A
    byte-order mark decides the encoding; without one it is `encoding`, or UTF-8.
    """
    with open_bytes(path) as file:
        for lines in _line_groups(file, str(path), encoding, MAX_LINE):
            yield from lines


def read_texts(
    path: PathLike, *, encoding: str | None = None, longest: int = MAX_LINE
) -> Iterator[str]:
    """As `read_lines`, for lines that go to a model: a file of XML or SGML is refused."""
    with open_bytes(path) as file:
        for lines in line_groups(file, str(path), encoding=encoding, longest=longest):
            yield from lines


def open_bytes(path: PathLike) -> Any:
    file = as_path(path)
    if not file.exists():
        raise UserError(f"{path} does not exist.")
    if file.is_dir():
        raise UserError(f"{path} is a folder. Name a file in it.")
    return file.open("rb")


def check_rereadable(path: PathLike) -> None:
    file = as_path(path)
    if os.path.exists(file) and not (os.path.isfile(file) or os.path.isdir(file)):
        raise UserError(f"{path} is a pipe, and it has to be read twice. Save it as a file.")


def line_groups(
    stream: Any, name: str, *, encoding: str | None = None, longest: int = MAX_LINE
) -> Iterator[list[str]]:
    """The lines of a binary stream, as many at a time as have arrived: a typed line is a group."""
    groups = _line_groups(stream, name, encoding, longest)
    for lines in groups:
        refuse_markup(lines, name)
        yield lines
        if any(map(str.strip, lines)):
            break
    yield from groups


def _line_groups(stream: Any, name: str, encoding: str | None, longest: int) -> Iterator[list[str]]:
    first = next(chunks := _chunks(stream, name), b"")
    marked = (each for each in _MARKED if first.startswith("\ufeff".encode(each)))
    encoding, count, rest, ending = next(marked, encoding or "utf-8"), 0, "", ""
    for text in _decoded(itertools.chain([first], chunks), name, encoding):
        text, zero, _ = text.partition("\0")
        rest += text
        if ending and ending not in text and not zero and len(rest) <= longest:
            continue
        if not ending and ("\n" in rest or len(rest) >= _CHUNK):
            ending = "\r" if "\n" not in rest and "\r" in rest[:-1] else "\n"
        *lines, rest = rest.split(ending or "\n")
        count += len(lines)
        if zero:
            raise UserError(
                f"{name}, line {count + 1}, is not valid {encoding}, or holds a zero byte. If it is "
                "text, name its encoding with --encoding (or data.encoding in a config), such as "
                "cp1252, or utf-16-le for UTF-16 without a mark."
            )
        if len(rest) > longest:
            raise UserError(
                f"{name}, line {count + 1}, is over {longest:,} characters long. Put one text on each line."
            )
        if lines:
            yield _trimmed(lines)
    if rest:
        yield _trimmed(rest.removesuffix("\r").split("\r") if not ending else [rest])


def _trimmed(lines: list[str]) -> list[str]:
    # A byte-order mark starts the file, and later lines too where files were joined with `cat`.
    return [line.rstrip("\r").lstrip("\ufeff") for line in lines]


def _chunks(stream: Any, name: str) -> Iterator[bytes]:
    buffered = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    start = buffered.peek(10)
    for magic, unpack in _UNPACKERS.items():
        if start.startswith(magic):
            buffered = unpack(buffered)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise UserError(f"{name} is {what}.")
    try:
        yield from iter(lambda: buffered.read1(_CHUNK), b"")
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise UserError(f"{name} is damaged or cut short ({error}). Fetch it again.") from None


def _decoded(chunks: Iterator[bytes], name: str, encoding: str) -> Iterator[str]:
    try:
        "".encode(encoding)  # which refuses codecs such as hex
        yield from codecs.iterdecode(chunks, encoding, _AS_ZERO)
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{name}: {error}. Try the encoding utf-8, cp1252 or utf-16-le.") from None
