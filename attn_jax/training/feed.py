"""Brings each step's rows to the devices, ahead of time. A host makes only the rows of its own."""

import collections
import dataclasses
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from attn_jax.errors import UserError
from attn_jax.parallel.mesh import whole_rows
from attn_jax.parallel.rules import batch_sharding

_AHEAD = 4
_EMPTY_WORTH_SAYING = 0.02


@dataclasses.dataclass(frozen=True)
class Source:
    """An endless numbered run of rows. Step s has the numbers from (s - 1) · `rows_per_step` on."""

    rows_per_step: int
    batch: Callable[[np.ndarray], Any]
    blank: Any
    """One row of padding, which fills up a batch that the devices cannot divide."""


@dataclasses.dataclass(frozen=True)
class Feed:
    sources: Mapping[str, Source]
    microbatches: int
    mesh: Mesh

    def shapes(self) -> dict[str, Any]:
        def shapes_of(source: Source) -> Any:
            leading = self._numbers(source).shape
            return jax.tree.map(
                lambda row: jax.ShapeDtypeStruct(leading + row.shape[1:], row.dtype), source.blank
            )

        return {name: shapes_of(source) for name, source in self.sources.items()}

    def note_on_empty_rows(self) -> str | None:
        """What the devices would compute for nothing, and the cure."""
        each = whole_rows(1, self.mesh) * self.microbatches
        for source in self.sources.values():
            rows, slots = source.rows_per_step, self._numbers(source).size
            if slots - rows > slots * _EMPTY_WORTH_SAYING:
                return (
                    f"{slots - rows} of a step's {slots} rows are empty. To fill them, make "
                    f"train.batch_tokens a multiple of {each} × data.row_length."
                )
        return None

    def batches(self, first_step: int) -> Generator[dict[str, Any], None, None]:
        def load(step: int) -> dict[str, Any]:
            return {name: self._load(name, source, step) for name, source in self.sources.items()}

        with ThreadPoolExecutor(1, "attn-jax-feed") as worker:
            coming = collections.deque(worker.submit(load, first_step + n) for n in range(_AHEAD))
            for step in range(first_step + _AHEAD, 2**63):
                coming.append(worker.submit(load, step))
                yield coming.popleft().result()

    def _numbers(self, source: Source) -> np.ndarray:
        """`[microbatch, row]`: each row's number within a step, or -1 for padding."""
        each = -(-source.rows_per_step // self.microbatches)
        numbers = np.arange(self.microbatches * each).reshape(-1, each)
        numbers[numbers >= source.rows_per_step] = -1
        return np.pad(
            numbers, [(0, 0), (0, whole_rows(each, self.mesh) - each)], constant_values=-1
        )

    def _load(self, name: str, source: Source, step: int) -> Any:
        numbers, sharding = self._numbers(source), batch_sharding(self.mesh, axis=1)
        parts = sharding.addressable_devices_indices_map(numbers.shape).values()
        own = np.unique([numbers[part] for part in parts])
        own = own[own >= 0]
        rows = source.batch(own + (step - 1) * source.rows_per_step) if len(own) else source.blank
        places = np.where(numbers >= 0, np.searchsorted(own, numbers), -1)

        def put(array: np.ndarray, blank: np.ndarray) -> jax.Array:
            if len(own) and array.shape != (len(own), *blank.shape[1:]):
                raise UserError(
                    f"At step {step}, task {name} gave an array of shape {array.shape} where "
                    f"{(len(own), *blank.shape[1:])} was due. A step is compiled for one shape: pad it."
                )
            padded = np.concatenate([array, blank], dtype=blank.dtype)
            shape = numbers.shape + blank.shape[1:]

            def rows_of(part: Any) -> np.ndarray:
                return padded[places[part[:2]]]

            return jax.make_array_from_callback(shape, sharding, rows_of)

        return jax.tree.map(put, rows, source.blank)
