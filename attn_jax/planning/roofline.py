"""Each kernel takes as long as the slowest of its arithmetic, its memory traffic and its launch."""

import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from attn_jax.planning.chips import Chip

PARTS = ("attention", "feed_forward", "vocabulary", "optimizer", "collectives", "rest")
# Assumed, and not measured: the share of each of the makers' rates that a good kernel reaches.
_REACHED = 0.8
_LAUNCH_SECONDS, _COLLECTIVE_SECONDS = 2e-6, 1e-5
_SCOPE = re.compile(r"(attention|feed_forward|vocabulary|optimizer)\b")


class Work(NamedTuple):
    """One kernel on one device, which runs so many `times` a step."""

    part: str
    flops: float = 0
    moved: float = 0
    """Bytes read and written."""
    times: float = 1
    opaque: bool = False
    """It is cuDNN's or Pallas's, so a compiled program does not show its arithmetic."""


class Exchange(NamedTuple):
    """One collective, likewise."""

    kind: str
    """As XLA names it, such as "all-reduce"."""
    size: float
    """Bytes of the whole array: the larger of its input and its output."""
    devices: int
    times: float = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network:
    """How the devices are joined."""

    islands: int = 1
    """Slices of a TPU, or hosts of GPUs. Within one, devices have their fast links."""
    devices: int
    outermost: int
    """The size of the mesh's axis that spans the islands."""

    def islands_of(self, devices: int) -> int:
        """How many a collective of so many devices spans."""
        spans = devices == self.outermost or devices > self.devices // self.islands
        return min(self.islands, devices) if spans else 1


def part_of(scope: str) -> str:
    """The part that an operation under these named scopes belongs to.

    >>> part_of("transpose(jvp(decoder_0))/cross_attention/linear"), part_of("encoder_1/norm")
    ('attention', 'rest')
    """
    return found[1] if (found := _SCOPE.search(scope)) else "rest"


def seconds_by_part(
    items: Iterable[Work | Exchange], chip: Chip, network: Network, *, float32: bool
) -> dict[str, float]:
    """Nothing is taken to overlap, so the parts add up to the step."""
    seconds, rate = dict.fromkeys(PARTS, 0.0), chip.float32_flops if float32 else chip.flops
    for item in items:
        if isinstance(item, Exchange):
            seconds["collectives"] += item.times * _exchange_seconds(item, chip, network)
        else:
            busy = max(item.flops / rate, item.moved / chip.bandwidth) / _REACHED
            seconds[item.part] += item.times * max(busy, _LAUNCH_SECONDS)
    return seconds


def _exchange_seconds(exchange: Exchange, chip: Chip, network: Network) -> float:
    """A ring within each island, and then one between them for each device's share."""
    islands = network.islands_of(exchange.devices)
    near = exchange.devices / islands
    one_way = (1 - 1 / near) / chip.link + (1 - 1 / islands) / near / chip.network
    passes = 2 if exchange.kind == "all-reduce" else 1
    return _COLLECTIVE_SECONDS + passes * exchange.size * one_way / _REACHED
