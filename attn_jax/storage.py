"""Paths that may be local or on Cloud Storage, and the cache folder."""

import contextlib
import errno
import os
import shutil
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from etils import epath

from attn_jax.errors import UserError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def is_storage_failure(error: BaseException) -> bool:
    """Whether a disk or a bucket failed us. The clients of buckets have errors of their own."""
    return isinstance(error, OSError) or type(error).__module__.startswith(
        ("gcsfs", "google.", "aiohttp")
    )


def as_path(path: PathLike) -> epath.Path:
    """An absolute path, with `~` expanded."""
    name = os.fspath(path)
    if not is_remote(name):
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    if not name.startswith("gs://"):
        raise UserError(f"{name} is neither a local path nor a gs:// one.")
    import fsspec

    # Other hosts, and Orbax's own client, write here too, so a remembered listing would be wrong.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(name)


def children(folder: epath.Path) -> list[epath.Path]:
    """What is in a folder, if it exists."""
    listed = sorted(folder.iterdir()) if folder.exists() else []
    # In a bucket, an empty object may stand for the folder, and is listed as a child of the same name.
    return [path for path in listed if path.name != folder.name or path.exists()]


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """To or from a bucket, without holding all of it in memory."""
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing, 2**24)


@contextlib.contextmanager
def local_copy(path: epath.Path) -> Iterator[epath.Path]:
    """For libraries that open local files only."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy_file(path, copy := epath.Path(folder) / path.name)
        yield copy


def write_whole(path: epath.Path, content: bytes) -> None:
    """Writes a file such that a reader, or a kill, never meets half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(path):
        path.write_bytes(content)  # an object appears only when its upload is complete
        return
    with replacing(Path(path)) as draft, draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """A name for a local file or folder, which becomes `path` if the block succeeds.

    A file keeps its mode. A `shared` folder may be made by another process meanwhile, with the same content.
    """
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    with unwinding_on_signals():
        try:
            if replaces_file := path.is_file():
                draft.touch(0o600)
            yield draft
            if replaces_file:
                with contextlib.suppress(OSError):  # some mounts have no modes
                    shutil.copymode(path, draft)
            try:
                draft.replace(path)
            except OSError as error:
                if not (shared and error.errno in (errno.ENOTEMPTY, errno.EEXIST)):
                    raise
        except OSError as error:
            if error.errno and (error.filename is None or str(draft) in str(error.filename)):
                error.filename, error.filename2 = str(path), None  # nobody knows the draft's name
            raise
        finally:
            with contextlib.suppress(OSError):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and a hang-up, which would end the process at once, let it clean up first."""
    numbers = [number for number in ending_signals() if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def ending_signals() -> list[int]:
    """Those that this thread can handle. Under `nohup`, a hang-up stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        return []
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGHUP] if hangs_up else [signal.SIGTERM]


def move_folder(source: epath.Path, target: epath.Path) -> None:
    """In a bucket, which cannot rename, file by file."""
    if not is_remote(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
        return
    for path in children(source):
        (move_folder if path.is_dir() else copy_file)(path, target / path.name)
    if source.exists():
        source.rmtree()


def cache_folder(name: str) -> Path:
    """A folder for what can be made again: in `$ATTN_JAX_CACHE`, or the user's cache.

    It holds copies of the user's data, so nobody else may enter it.
    """
    root = os.environ.get("ATTN_JAX_CACHE") or platformdirs.user_cache_dir("attn-jax")
    folder = Path(root).expanduser().absolute() / name
    if not os.path.isdir(folder):
        check_cache_is_writable(folder)
    with contextlib.suppress(OSError):  # it may be read-only, or another user's
        folder.chmod(folder.stat().st_mode & 0o700)
    return folder


def check_cache_is_writable(folder: PathLike) -> None:
    """Before the work of filling it. One that is filled already may well be read-only."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"The cache {folder} cannot be written ({error.strerror}). Set ATTN_JAX_CACHE to a "
            "folder that can."
        ) from None


def check_is_new_or_ours(folder: epath.Path, marker: str, what: str) -> None:
    """Refuses to write among files that are not those of `what`, which has the file `marker`."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and {what} needs a folder.")
    names = [path.name for path in children(folder)]
    if marker not in names and any(not name.startswith(".") for name in names):
        raise UserError(f"{folder} is not empty, and is not {what}. Choose a new folder.")
