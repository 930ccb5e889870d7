"""Paths that may be local or on Cloud Storage, and the cache folder."""

import contextlib
import errno
import os
import shutil
import tempfile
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
    """What is in a folder, if it exists. In a bucket, an empty object may stand for the folder itself."""
    return sorted(path for path in folder.iterdir() if path != folder) if folder.exists() else []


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

    A `shared` folder may be made by another process meanwhile, with the same content.
    """
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        try:
            draft.replace(path)
        except OSError as error:
            if not (shared and error.errno in (errno.ENOTEMPTY, errno.EEXIST)):
                raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """A folder for what can be made again: in `$ATTN_JAX_CACHE`, or the user's cache."""
    root = os.environ.get("ATTN_JAX_CACHE") or platformdirs.user_cache_dir("attn-jax")
    folder = Path(root).expanduser().absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def check_is_new_or_ours(folder: epath.Path, marker: str, what: str) -> None:
    """Refuses to write among files that are not those of `what`, which has the file `marker`."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and {what} needs a folder.")
    names = [path.name for path in children(folder)]
    if marker not in names and any(not name.startswith(".") for name in names):
        raise UserError(f"{folder} is not empty, and is not {what}. Choose a new folder.")
