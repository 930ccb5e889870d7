"""Running text of any size as one array of tokens on disk. Making it can be stopped, and goes on."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
from jaxtyping import Int

from attn_jax import notices
from attn_jax.data.documents import Documents, Part
from attn_jax.data.tokenizers import Tokenizer
from attn_jax.errors import UserError
from attn_jax.storage import as_path, cache_folder, check_cache_is_writable, write_whole

_PIECE = 2**14  # characters. A longer document is tokenised in pieces, which are parted at a line.
_BLOCK = 2**22  # characters that the tokenizer's threads share out, and that a stop loses at most
_LAYOUT = 1  # part of the cache key: raise it when what is cached changes
_SAID_EVERY = 30  # seconds, where no bar can be drawn

Piece = tuple[str, bool]
"""A text, and whether its document ends with it."""


@dataclasses.dataclass
class _Done:
    """How far tokenising has come."""

    parts: int = 0
    pieces: int = 0
    """Of the part after those."""
    tokens: int = 0
    checksum: int = 0


def token_stream(
    documents: Documents, tokenizer: Tokenizer, *, ended: bool, special: bool = False
) -> tuple[Int[np.ndarray, " tokens"], str]:
    """All tokens, memory-mapped, and their fingerprint.

    Args:
        ended: Whether the end token follows each document; else a line break does.
        special: Whether a text that spells a special token means it.
    """
    key = repr((_LAYOUT, documents.digest, tokenizer.digest, ended, special))
    folder = cache_folder("corpora") / hashlib.sha256(key.encode()).hexdigest()[:32]
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<i4")
    if (done := _done(folder, dtype)).parts < len(documents.parts):
        check_cache_is_writable(folder)
        with _alone_in(folder):
            done = _done(folder, dtype)  # another process may have got further meanwhile
            encode = functools.partial(_encoded, tokenizer, ended=ended, special=special)
            _write(documents, encode, folder, done, dtype)
    if not done.tokens:
        raise UserError(f"{documents.name} has only blank lines.")
    tokens = np.memmap(folder / "tokens", dtype, "r", shape=done.tokens)
    return np.asarray(tokens), f"{done.checksum:08x}:{done.tokens}"


def pieces_of(part: Part) -> Iterator[Piece]:
    """The lines of a plain file lose the spaces around them. Any other document stays as it is."""
    if not part.by_lines:
        yield from ((text, True) for text in part.read() if text.strip())
        return
    lines, size = list[str](), 0
    for line in itertools.chain(map(str.strip, part.read()), [""]):
        if lines and (not line or size > _PIECE):
            yield "\n".join(lines) + "\n" * bool(line), not line
            lines, size = [], 0
        if line:
            lines.append(line)
            size += len(line)


def _blocks(documents: Documents, done: _Done) -> Iterator[tuple[list[Piece], int, int]]:
    """What is left, with the `parts` and the `pieces` that are done after each block."""
    block, size, skipped = list[Piece](), 0, done.pieces
    for number, part in list(enumerate(documents.parts))[done.parts :]:
        for count, piece in enumerate(
            itertools.islice(pieces_of(part), skipped, None), skipped + 1
        ):
            block.append(piece)
            if (size := size + len(piece[0])) >= _BLOCK:
                yield block, number, count
                block, size = [], 0
        skipped = 0
    yield block, len(documents.parts), 0


def _encoded(
    tokenizer: Tokenizer, block: list[Piece], *, ended: bool, special: bool
) -> Iterator[int]:
    encode = tokenizer.encode_prompts if special else tokenizer.encode
    encoded = encode([text + "\n" * (ends and not ended) for text, ends in block]) if block else []
    for ids, (_, ends) in zip(encoded, block, strict=True):
        ids += [tokenizer.end] * (ends and ended)
    return itertools.chain.from_iterable(encoded)


def _write(
    documents: Documents,
    encode: Callable[[list[Piece]], Iterator[int]],
    folder: Path,
    done: _Done,
    dtype: np.dtype,
) -> None:
    """The record follows the tokens, so after any kill it names only what the disk has."""
    if done.parts == (parts := len(documents.parts)):
        return
    if done.tokens:
        notices.say(f"Tokenising goes on after {done.tokens:,} tokens.")
    bar = notices.progress_bar("Tokenising", unit=" tokens", unit_scale=True, initial=done.tokens)
    with contextlib.closing(bar), (folder / "tokens").open("ab") as file:
        file.truncate(done.tokens * dtype.itemsize)
        said = time.monotonic()
        for block, whole_parts, pieces in _blocks(documents, done):
            tokens = np.fromiter(encode(block), dtype)
            done.parts, done.pieces = whole_parts, pieces
            file.write(tokens.tobytes())
            file.flush()
            os.fsync(file.fileno())
            done.tokens += len(tokens)
            done.checksum = zlib.crc32(tokens.tobytes(), done.checksum)
            write_whole(as_path(folder / "done.json"), json.dumps(vars(done)).encode())
            place = f"file {min(done.parts + 1, parts):,} of {parts:,}"
            bar.set_postfix_str(place, refresh=False)
            bar.update(len(tokens))
            if bar.disable and time.monotonic() > said + _SAID_EVERY:
                notices.say(f"Tokenising: {done.tokens:,} tokens, {place}.")
                said = time.monotonic()


def _done(folder: Path, dtype: np.dtype) -> _Done:
    """Nothing, where the cache is new or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        done = _Done(**json.loads((folder / "done.json").read_bytes()))
        if (folder / "tokens").stat().st_size >= done.tokens * dtype.itemsize:
            return done
    return _Done()


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        notices.say("Waiting for another process, which is tokenising the same text.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
