"""What known chips can do."""

from typing import NamedTuple

from attn_jax.parallel.machine import GIB


class Chip(NamedTuple):
    """The makers' figures for what JAX counts as one device. Rates are for a second."""

    flops: float
    """In dense bfloat16."""
    memory: int
    bandwidth: float
    """Of the memory, in bytes."""
    float32_flops: float
    link: float
    """Bytes that it sends to others in its slice or host: over NVLink, PCIe, or one ring of a TPU."""
    network: float = 25e9
    """And to those beyond. For a GPU that depends on the cluster, and this is 200 Gbit/s."""


def _tpu(flops: float, gib: int, bandwidth: float, link: float, network: float) -> Chip:
    """A float32 product takes six passes in bfloat16."""
    return Chip(flops, gib * GIB, bandwidth, flops / 6, link, network)


# By JAX's whole `device_kind`: an L40S is no L4, and a PCIe card is slower than its namesake.
CHIPS = {
    "TPU v4": _tpu(275e12, 32, 1200e9, 90e9, 6e9),
    **dict.fromkeys(("TPU v5 lite", "TPU v5e"), _tpu(197e12, 16, 819e9, 90e9, 3e9)),
    **dict.fromkeys(("TPU v5", "TPU v5p"), _tpu(459e12, 95, 2765e9, 180e9, 6e9)),
    **dict.fromkeys(("TPU v6 lite", "TPU v6e"), _tpu(918e12, 32, 1640e9, 180e9, 12e9)),
    "TPU7x": _tpu(2307e12 / 2, 96, 7400e9 / 2, 180e9, 6e9),  # each chip is two devices
    "NVIDIA A100-PCIE-40GB": Chip(312e12, 40 * GIB, 1555e9, 19.5e12, 32e9),
    "NVIDIA A100-SXM4-40GB": Chip(312e12, 40 * GIB, 1555e9, 19.5e12, 300e9),
    "NVIDIA A100 80GB PCIe": Chip(312e12, 80 * GIB, 1935e9, 19.5e12, 32e9),
    "NVIDIA A100-SXM4-80GB": Chip(312e12, 80 * GIB, 2039e9, 19.5e12, 300e9),
    "NVIDIA H100 PCIe": Chip(756e12, 80 * GIB, 2000e9, 51e12, 64e9),
    "NVIDIA H100 NVL": Chip(835e12, 94 * GIB, 3900e9, 60e12, 64e9),
    "NVIDIA H100 80GB HBM3": Chip(989e12, 80 * GIB, 3350e9, 67e12, 450e9),
    "NVIDIA H200 NVL": Chip(835e12, 140 * GIB, 4800e9, 60e12, 64e9),
    "NVIDIA H200": Chip(989e12, 140 * GIB, 4800e9, 67e12, 450e9),
    "NVIDIA B200": Chip(2250e12, 179 * GIB, 7700e9, 75e12, 900e9),
    "NVIDIA L4": Chip(121e12, 22 * GIB, 300e9, 30e12, 32e9),
    "NVIDIA L40S": Chip(362e12, 45 * GIB, 864e9, 92e12, 32e9),
}
