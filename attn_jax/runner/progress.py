"""Which of many runs is going, and how long the rest will take."""

import contextlib
import time
from collections.abc import Iterator

from tqdm import tqdm

from attn_jax import notices


class Progress:
    def __init__(self, runs: int, *, is_brief: bool = False) -> None:
        self.runs = runs
        """Of this process. A search that widens adds to them."""
        self.is_brief = is_brief
        """Whether a run's one line is all that is said of it."""
        self.heading = ""
        self._done, self._seconds = 0, 0.0

    @contextlib.contextmanager
    def run(self, name: str) -> Iterator[None]:
        self.runs, left = max(self.runs, self._done + 1), ""
        if self._done:
            seconds = (self.runs - self._done) * self._seconds / self._done
            left = f" About {tqdm.format_interval(seconds)} left."
        notices.say(f"Run {self._done + 1} of {self.runs}: {self.heading}{name}.{left}")
        start = time.monotonic()
        yield
        self._done, self._seconds = self._done + 1, self._seconds + time.monotonic() - start
