"""TPU slices to plan for without having one: with their compiler, or else as an abstract mesh."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.experimental import topologies
from jax.sharding import AbstractDevice

from attn_jax.config import MeshConfig, ModelConfig
from attn_jax.errors import UserError
from attn_jax.parallel.mesh import AnyMesh, abstract_mesh, make_mesh


class _Generation(NamedTuple):
    device: AbstractDevice
    shapes: dict[int, str]
    """Of the chips, by the number in a slice's name."""
    devices_a_chip: int = 1


_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# These slices are named by their cores, two to a chip.
_CUBIC = {
    8: "2x2x1",
    16: "2x2x2",
    32: "2x2x4",
    64: "2x4x4",
    128: "4x4x4",
    256: "4x4x8",
    512: "4x8x8",
}
GENERATIONS = {
    "v4": _Generation(AbstractDevice("TPU v4", 2, "tpu"), _CUBIC),
    "v5e": _Generation(AbstractDevice("TPU v5 lite", 1, "tpu"), _FLAT),
    "v5p": _Generation(AbstractDevice("TPU v5", 2, "tpu"), _CUBIC),
    "v6e": _Generation(AbstractDevice("TPU v6 lite", 1, "tpu"), _FLAT),
    "tpu7x": _Generation(AbstractDevice("TPU7x", 1, "tpu"), _CUBIC, 2),
}
_MOST_SLICES = 256
# Without these, libtpu asks the cloud's metadata server where it is.
_DETACHED = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


class Slices(NamedTuple):
    count: int  # type: ignore[assignment]
    generation: str
    size: int

    @classmethod
    def named(cls, name: str) -> "Slices":
        """
        >>> Slices.named("2xv5litepod-16")
        Slices(count=2, generation='v5e', size=16)
        """
        spelled = name.lower().replace("v5litepod", "v5e")
        match = re.fullmatch(r"(?:([1-9]\d{0,2})x)?(\w+)-(\d{1,4})", spelled)
        found = cls(int(match[1] or 1), match[2], int(match[3])) if match else cls(1, "", 0)
        known = GENERATIONS.get(found.generation)
        if known is None or found.size not in known.shapes or found.count > _MOST_SLICES:
            names = (
                f"{g}-{{{','.join(map(str, each.shapes))}}}" for g, each in GENERATIONS.items()
            )
            raise UserError(
                f"Unknown TPU slice {name}. Choose from: {'; '.join(names)}. For up to "
                f"{_MOST_SLICES} of one kind, write 2xv5e-16."
            )
        return found

    def mesh(self, config: MeshConfig, model: ModelConfig) -> AnyMesh:
        """A program can be compiled for it if libtpu is installed, and else only lowered."""
        if has_compiler():
            return make_mesh(config, model, devices=self._devices())
        generation = GENERATIONS[self.generation]
        chips = math.prod(map(int, generation.shapes[self.size].split("x")))
        count = self.count * chips * generation.devices_a_chip
        return abstract_mesh(config, model, generation.device, count, self.count)

    def _devices(self) -> list[Any]:
        options: dict[str, Any] = {"num_slices": self.count} if self.count > 1 else {}
        if self.generation == "v4":
            options["chip_config_name"] = "megacore"
        if self.size == 1:
            options["chips_per_host_bounds"] = (1, 1, 1)
        topology = f"{self.generation}:{GENERATIONS[self.generation].shapes[self.size]}"
        try:
            with _environment(_DETACHED):
                return topologies.get_topology_desc(topology, "tpu", **options).devices
        except RuntimeError as error:
            if "lockfile" in str(error) or "in use" in str(error):
                raise UserError(
                    "Another process has the TPU library loaded. Let it end first."
                ) from None
            raise


def has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
