"""Turns SIGTERM, Ctrl-C and a hang-up into a request that the loop can honour between steps."""

import signal
from typing import Any

from attn_jax import notices
from attn_jax.storage import ending_signals

_SIGPIPE = 13


class StopRequest:
    """Listens while it is entered. A second Ctrl-C raises."""

    def __enter__(self) -> "StopRequest":
        self._signal, numbers = 0, ending_signals()
        numbers += [signal.SIGINT] * bool(numbers)
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    @property
    def signal(self) -> int:
        """The number of the signal that came, or 0. A closed pipe on the log counts as one."""
        return self._signal or _SIGPIPE * notices.reader_has_gone()

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
