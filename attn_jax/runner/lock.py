"""Keeps a second run out of a folder, and lets go however the first one ends."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from attn_jax import notices
from attn_jax.errors import UserError
from attn_jax.storage import is_remote

NAME = ".lock"
HEARTBEAT_SECONDS = 10.0


class FolderInUse(UserError):
    """Another process holds the lock."""


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    taken = FolderInUse(f"Another run is using {folder}. Stop it, or choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    if is_remote(folder):
        with _leased(folder / NAME, taken):
            yield
        return
    try:
        lock = filelock.FileLock(folder / NAME).acquire(timeout=0)
    except filelock.Timeout:
        raise taken from None
    with lock:
        yield


def check_is_shared(folder: epath.Path) -> None:
    """While the first host holds the lock."""
    if not (folder / NAME).exists():
        raise UserError(
            f"This host does not see the first host's {folder}. Put --out in a bucket or on a "
            "shared disk, or pass --num-processes 1 for a run on each."
        )


@contextlib.contextmanager
def _leased(path: epath.Path, taken: UserError) -> Iterator[None]:
    """An object store has no locks. A live run keeps changing a file; a killed one does not."""

    def beat() -> str:
        path.write_text(mark := uuid.uuid4().hex)
        return mark

    def read() -> str | None:
        return path.read_text() if path.exists() else None

    if (before := read()) is not None:
        notices.say(
            f"Waiting {3 * HEARTBEAT_SECONDS:.0f} s to see whether an earlier run is alive."
        )
        for _ in range(6):
            time.sleep(HEARTBEAT_SECONDS / 2)
            if read() not in (before, None):
                raise taken
    mark = beat()
    time.sleep(HEARTBEAT_SECONDS / 5)
    if read() != mark:  # two started together, and the later writer wins
        raise taken

    def keep_beating() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(
                Exception
            ):  # of the store's client; one lost beat does no harm
                beat()

    ended = threading.Event()
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        ended.set()
        heart.join()
        path.unlink(missing_ok=True)
