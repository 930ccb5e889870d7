"""Messages for the person who waits. They go to standard error, and results do not."""

import sys
from typing import Any

from tqdm import tqdm

_silent = False


def silence() -> None:
    """For every host but the first, which would only repeat it."""
    global _silent
    _silent = True


def say(message: str) -> None:
    if not _silent:
        tqdm.write(message, file=sys.stderr)


def progress_bar(description: str, **options: Any) -> tqdm:
    """A bar on a terminal; elsewhere it draws nothing."""
    hidden = _silent or not sys.stderr.isatty()
    return tqdm(desc=description, disable=hidden, leave=False, dynamic_ncols=True, **options)
