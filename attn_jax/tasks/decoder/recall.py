"""Multi-query associative recall (Arora et al., 2023): say which value came after each key.

3 130 9 201 5 177 . 9 . . 5 . 3 .     the row: pairs, and then each key once more
                    201   177 130     the targets
"""

import numpy as np

from attn_jax.errors import UserError
from attn_jax.tasks.base import register_task
from attn_jax.tasks.decoder.diagnostic import BLANK, Diagnostic


@register_task("recall")
class Recall(Diagnostic):
    """The lower half of the symbols are keys, which never repeat among a row's pairs."""

    reads = ("task.pairs", "task.symbols")
    difficulty, tokens_a_target = "pairs", 3

    def check_settings(self) -> None:
        super().check_settings()
        if self.settings.symbols < 2 * self.targets:
            raise UserError(
                f"task.pairs={self.targets} needs task.symbols={2 * self.targets} or more."
            )

    def generate_rows(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        pairs, half, length = self.targets, self.settings.symbols // 2, self.data.row_length
        keys = noise[:, :half].argsort(axis=1)[:, :pairs]
        values = half + (noise[:, half : half + pairs] * half).astype(int)
        places = 2 * pairs + noise[:, -(length - 2 * pairs) :].argsort(axis=1)[:, :pairs]

        symbols = np.full((len(noise), length), BLANK)
        symbols[:, 0 : 2 * pairs : 2], symbols[:, 1 : 2 * pairs : 2] = keys, values
        np.put_along_axis(symbols, places, keys, axis=1)
        return symbols, places, values
