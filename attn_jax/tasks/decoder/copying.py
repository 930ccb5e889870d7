"""Copying (Jelassi et al., 2024): after a blank, repeat the random symbols that came before it.

7 201 7 54 . 7   201 7     the row
           7 201 7   54    the targets
"""

import numpy as np

from attn_jax.tasks.base import register_task
from attn_jax.tasks.decoder.diagnostic import BLANK, Diagnostic


@register_task("copying")
class Copying(Diagnostic):
    """In a row with room to spare, the string starts anywhere, so that no position gives it away."""

    reads = ("task.copied", "task.symbols")
    difficulty, tokens_a_target = "copied", 2

    def generate_rows(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        size, length = self.targets, self.data.row_length
        string = (noise[:, :size] * self.settings.symbols).astype(int)
        first = (noise[:, -1:] * (length - 2 * size + 1)).astype(int) + np.arange(size)

        symbols = np.full((len(noise), length), BLANK)
        np.put_along_axis(symbols, first, string, axis=1)
        np.put_along_axis(symbols, first[:, 1:] + size, string[:, :-1], axis=1)
        return symbols, first + size, string
