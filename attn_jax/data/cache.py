"""The one cache of what is made from a split: its tokens, and small facts about it.

Tokenising can be stopped at any moment, and goes on from there.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
import marshal
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np

from attn_jax import notices
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.files.splits import Split
from attn_jax.data.tokenizers import Tokenizer
from attn_jax.errors import UserError
from attn_jax.storage import (
    as_path,
    cache_folder,
    check_cache_is_writable,
    is_remote,
    replacing,
    write_whole,
)

_BLOCK = 2**22  # characters that the tokenizer's threads share out, and that a stop loses at most
_GROUP = 20_000  # records that a fingerprint takes at a time. Stored runs depend on it.
_SAID_EVERY = 30  # seconds, where no bar can be drawn

Fact = TypeVar("Fact")
Encode = Callable[[list[Any]], Sequence[Sequence[Sequence[int]]]]
"""From records to fields, each a list of sequences. No record may affect those of another."""


@dataclasses.dataclass
class _Done:
    """How far tokenising has come."""

    records: int = 0
    sequences: list[int] = dataclasses.field(default_factory=list)
    """In each field."""
    tokens: list[int] = dataclasses.field(default_factory=list)
    groups: list[list[int]] = dataclasses.field(default_factory=list)
    """The `sequences` after each group of records."""
    checksum: int = 0
    """Of the first field's tokens."""
    fingerprint: str = ""
    """Of all fields, once they are complete."""


def tokenised(
    split: Split,
    encode: Encode,
    settings: object,
    owner: object,
    *,
    dtype: str = "<i4",
    checksum: bool = False,
) -> tuple[list[Sequences], str]:
    """The split's fields, memory-mapped, and a fingerprint of their tokens.

    Args:
        settings: Whatever `encode` depends on, beside code.
        owner: The task, whose code makes the examples.
        checksum: Whether the fingerprint is that of the first field as one run of tokens.
    """
    private = any(
        not (is_remote(f) or os.stat(f).st_mode & stat.S_IROTH) for f in split.files if f.exists()
    )
    folder = cache_folder("tokens") / _key(split, (settings, dtype), owner, private=private)
    if not (done := _done(folder, dtype)).fingerprint:
        check_cache_is_writable(folder.parent)
        folder.mkdir(0o700 if private else 0o777, exist_ok=True)
        with _alone_in(folder):
            if not (done := _done(folder, dtype)).fingerprint:  # another may have got further
                _write(split, encode, folder, done, dtype)
    fingerprint = f"{done.checksum:08x}:{done.tokens[0]}" if checksum else done.fingerprint
    return _fields(folder, done, dtype), fingerprint


def token_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<i4"


def remembered(
    split: Split, settings: object, compute: Callable[[], Fact], owner: object = None
) -> Fact:
    """What `compute` finds in the split, as JSON holds it. It is computed once, as tokens are."""
    name = _key(split, settings, owner, private=True) + ".json"  # it may quote the data
    with contextlib.suppress(OSError, ValueError, UserError):
        return json.loads((cache_folder("facts") / name).read_bytes())
    content = json.dumps(compute())
    with contextlib.suppress(OSError, UserError), replacing(cache_folder("facts") / name) as draft:
        draft.touch(0o600)
        draft.write_text(content)
    return json.loads(content)


def code_digest(owner: object) -> str:
    """Of the code that makes examples: the package's, and that of the user's classes behind `owner`."""
    digest = hashlib.sha256(_own_code())
    for cls in _foreign_classes(owner):
        digest.update(cls.__qualname__.encode())
        with contextlib.suppress(OSError, TypeError):  # a notebook's cell has no file
            digest.update(Path(inspect.getfile(cls)).read_bytes())
        for member in vars(cls).values():
            is_plain = isinstance(member, str | int | float | tuple)
            code = getattr(member, "__code__", repr(member) if is_plain else None)
            digest.update(marshal.dumps(code, 2))
    return digest.hexdigest()


def private_key() -> int:
    """Keeps apart what only its user can read, in a cache that several share."""
    return os.getuid() if hasattr(os, "getuid") else 0


def _key(split: Split, settings: object, owner: object, *, private: bool) -> str:
    facts = (split.digest, settings, code_digest(owner), private and private_key())
    key = hashlib.sha256(repr(facts).encode())
    # A user's code may change the records by anything at all, so only they themselves can tell.
    for record in split if _foreign_classes(owner) else ():
        key.update(repr(record).encode(errors="replace"))
    return key.hexdigest()[:32]


def _foreign_classes(owner: object) -> list[type]:
    ours = ("attn_jax", "builtins")
    return [cls for cls in type(owner).__mro__ if cls.__module__.partition(".")[0] not in ours]


@functools.cache
def _own_code() -> bytes:
    root = Path(__file__).parents[1]
    files = sorted(
        f for part in ("data", "inference", "tasks") for f in (root / part).rglob("*.py")
    )
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


def _blocks(split: Split, skipped: int) -> Iterator[list[Any]]:
    block, size = [], 0
    for count, record in enumerate(itertools.islice(split, skipped, None), skipped + 1):
        block.append(record)
        size += sum(len(part) for part in record if isinstance(part, str | list))
        if size >= _BLOCK or count % _GROUP == 0:
            yield block
            block, size = [], 0
    yield from [block] * bool(block)


def _write(split: Split, encode: Encode, folder: Path, done: _Done, dtype: str) -> None:
    """The record follows the tokens, so after any kill it names only what the disk has."""
    if done.records:
        notices.say(f"Tokenising goes on after {done.tokens[0]:,} tokens.")
    elif (folder / "done.json").exists():
        notices.say(f"The cache {folder} is damaged, and is made again.")
    said = time.monotonic()
    with notices.progress_bar("Tokenising", unit=" tokens", unit_scale=True) as bar:
        for block in _blocks(split, done.records):
            fields = list(map(Sequences.of, encode(block)))
            if not done.records:
                done.sequences, done.tokens = [0] * len(fields), [0] * len(fields)
            for n, field in enumerate(fields):
                _put(folder / f"{n}.ids", done.tokens[n], field.ids.astype(dtype))
                offsets = done.tokens[n] + field.offsets.astype("<i8")
                _put(folder / f"{n}.offsets", done.sequences[n], offsets)
                done.sequences[n] += len(field)
                done.tokens[n] += len(field.ids)
            done.checksum = zlib.crc32(fields[0].ids.astype(dtype).tobytes(), done.checksum)
            done.records += len(block)
            done.groups += [list(done.sequences)] * (done.records % _GROUP == 0)
            _record(folder, done)
            bar.update(done.tokens[0] - bar.n)
            if bar.disable and time.monotonic() > said + _SAID_EVERY:
                notices.say(f"Tokenising: {done.tokens[0]:,} tokens.")
                said = time.monotonic()
    if not done.records:
        raise UserError(f"{split.name} is empty, or has only blank lines.")
    done.fingerprint = _fingerprint(folder, done, dtype)
    _record(folder, done)


def _put(path: Path, start: int, array: np.ndarray) -> None:
    with path.open("ab") as file:
        file.truncate(start * array.itemsize)
        file.write(array.tobytes())
        file.flush()
        os.fsync(file.fileno())


def _record(folder: Path, done: _Done) -> None:
    write_whole(as_path(folder / "done.json"), json.dumps(vars(done)).encode())


def _fingerprint(folder: Path, done: _Done, dtype: str) -> str:
    digest, edges = hashlib.sha256(), [[0] * len(done.tokens), *done.groups, done.sequences]
    for firsts, afters in itertools.pairwise(edges):
        for n, field in enumerate(_fields(folder, done, dtype)):
            offsets = field.offsets[firsts[n] : afters[n] + 1]
            for start in range(offsets[0], offsets[-1], _BLOCK):  # read, since mapped pages stay
                count, at = min(_BLOCK, offsets[-1] - start), start * np.dtype(dtype).itemsize
                ids = np.fromfile(folder / f"{n}.ids", dtype, count, offset=at)
                digest.update(ids.astype("<i4").tobytes())
            digest.update(np.diff(offsets).astype("<i4").tobytes())
    return digest.hexdigest()


def _fields(folder: Path, done: _Done, dtype: str) -> list[Sequences]:
    def mapped(name: str, dtype: str, count: int) -> np.ndarray:
        return np.asarray(np.memmap(folder / name, dtype, "r", shape=count) if count else [], dtype)

    return [
        Sequences(mapped(f"{n}.ids", dtype, tokens), mapped(f"{n}.offsets", "<i8", sequences + 1))
        for n, (sequences, tokens) in enumerate(zip(done.sequences, done.tokens, strict=True))
    ]


def _done(folder: Path, dtype: str) -> _Done:
    """Nothing, where the cache is new or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        done = _Done(**json.loads((folder / "done.json").read_bytes()))
        _fields(folder, done, dtype)  # which fails if a file is cut short
        return done
    return _Done()


def _alone_in(folder: Path) -> contextlib.AbstractContextManager[Any]:
    lock = filelock.FileLock(folder / "lock")
    with contextlib.suppress(filelock.Timeout):
        return lock.acquire(blocking=False)
    notices.say("Waiting for another process, which is tokenising the same text.")
    return lock
