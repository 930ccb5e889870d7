"""A trace of a few steps, for XProf or Perfetto."""

import contextlib
from typing import Any

import jax
from etils import epath

from attn_jax import notices
from attn_jax.storage import is_remote

_STEPS = 5


class Profile(contextlib.ExitStack):
    def __init__(self, folder: epath.Path, first_step: int | None) -> None:
        super().__init__()
        self._folder, self._first = folder, first_step

    def before_step(self, step: int, state: Any) -> None:
        if self._first is None or step not in (self._first, self._first + _STEPS):
            return
        jax.block_until_ready(state)  # so that the trace holds whole steps
        if step == self._first:
            notices.say(f"Tracing {_STEPS} steps into {self._folder}.")
            # JAX makes Perfetto's copy on a local disk only.
            self.enter_context(
                jax.profiler.trace(
                    str(self._folder), create_perfetto_trace=not is_remote(self._folder)
                )
            )
        else:
            self.close()
