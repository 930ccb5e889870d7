"""Messages for the person who waits. They go to standard error, and results do not."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_silent = _quiet = _pipe_closed = False


def silence() -> None:
    """For every host but the first, which would only repeat it."""
    global _silent
    _silent = True


@contextlib.contextmanager
def quiet(wanted: bool = True) -> Iterator[None]:
    """For work whose caller reports on it. Progress bars stay."""
    global _quiet
    before, _quiet = _quiet, _quiet or wanted
    try:
        yield
    finally:
        _quiet = before


def say(message: str) -> None:
    if not (_silent or _quiet):
        write(message)


def write(message: str) -> None:
    """On every host. A log that cannot be written must never cost a run."""
    global _pipe_closed
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError as error:
        _pipe_closed |= error.errno == errno.EPIPE
        if error.errno in (errno.EPIPE, errno.EIO):  # for good: the flush at exit would fail too
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


def reader_has_gone() -> bool:
    return _pipe_closed


def progress_bar(description: str, **options: Any) -> tqdm:
    """A bar on a terminal; elsewhere it draws nothing."""
    hidden = _silent or not sys.stderr.isatty()
    return tqdm(desc=description, disable=hidden, leave=False, dynamic_ncols=True, **options)
