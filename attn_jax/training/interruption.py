"""Turns SIGTERM and Ctrl-C into a request that the loop can honour between steps."""

import signal
import threading
from typing import Any


class StopRequest:
    """While entered, `signal` is the number of the signal that came, or 0. A second Ctrl-C raises."""

    def __enter__(self) -> "StopRequest":
        self.signal = 0
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
