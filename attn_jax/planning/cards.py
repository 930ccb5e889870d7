"""GPUs to plan for without having one: with their compiler, or else as an abstract mesh."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

from jax.experimental import topologies
from jax.sharding import AbstractDevice

from attn_jax.config import MeshConfig, ModelConfig
from attn_jax.errors import UserError
from attn_jax.parallel.mesh import AnyMesh, abstract_mesh, make_mesh
from attn_jax.planning.chips import CHIPS


class _Card(NamedTuple):
    kind: str
    capability: float
    cores: int
    gigahertz: float
    shared_kib: int
    cache_mib: int


CARDS = {
    "a100": _Card("NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 164, 40),
    "h100": _Card("NVIDIA H100 80GB HBM3", 9, 132, 1.98, 228, 50),
    "h200": _Card("NVIDIA H200", 9, 132, 1.98, 228, 50),
    "b200": _Card("NVIDIA B200", 10, 148, 1.96, 228, 126),
    "l4": _Card("NVIDIA L4", 8.9, 58, 2.04, 100, 48),
}
_A_HOST, _MOST = 8, 1024
_CUDNN = 9, 10


class Cards(NamedTuple):
    name: str
    size: int

    @classmethod
    def named(cls, name: str) -> "Cards":
        """
        >>> Cards.named("H100-8"), Cards.named("a100")
        (Cards(name='h100', size=8), Cards(name='a100', size=1))
        """
        match = re.fullmatch(r"(\w+)(?:-([1-9]\d{0,3}))?", name.lower())
        found = cls(match[1], int(match[2] or 1)) if match else cls("", 0)
        whole_hosts = found.size <= _A_HOST or found.size % _A_HOST == 0
        if found.name not in CARDS or found.size > _MOST or not whole_hosts:
            raise UserError(
                f"Unknown GPUs {name}. Write a card ({', '.join(CARDS)}) and how many, as in h100-8: "
                f"up to {_A_HOST}, or a multiple of that up to {_MOST:,}."
            )
        return found

    @property
    def hosts(self) -> int:
        return max(1, self.size // _A_HOST)

    def mesh(self, config: MeshConfig, model: ModelConfig) -> AnyMesh:
        """A program can be compiled for it if JAX's CUDA plugin is installed, and else only traced."""
        card = CARDS[self.name]
        if not has_compiler():
            device = AbstractDevice(card.kind, card.cores, "cuda")
            return abstract_mesh(config, model, device, self.size)
        topology = f"1x{self.hosts}x{self.size // self.hosts}"
        try:
            found = topologies.get_topology_desc(
                self.name, "cuda", target_config=_description(card), topology=topology
            )
        except NotImplementedError:
            raise UserError(
                "JAX's CUDA plugin did not start, as happens where it finds no GPU. Start Python with "
                "JAX_PLATFORMS=cpu, which loads only its compiler, or use the command attn-jax plan."
            ) from None
        return make_mesh(config, model, devices=found.devices)

    @contextlib.contextmanager
    def as_if_attached(self) -> Iterator[None]:
        """JAX's wrapper of cuDNN asks a local GPU what it is, as does Mosaic, with no argument for that.

        XLA needs a card to build cuDNN's kernels too. Under other names, it leaves them as black boxes.
        """
        cudnn = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
        capability, names = CARDS[self.name].capability, cudnn._custom_name_maps  # noqa: SLF001
        of_cudnn = mock.patch.multiple(
            cudnn,
            _custom_name_maps={key: f"planned{name}" for key, name in names.items()},
            check_cudnn_version=lambda: 10000 * _CUDNN[0] + 100 * _CUDNN[1],
            check_compute_capability=lambda least: capability >= float(least),
            is_cuda_compute_capability_equal=lambda other: capability == float(other),
        )
        mosaic = (
            importlib.import_module("jax.experimental.mosaic.gpu.utils")
            if has_compiler()
            else cudnn
        )
        architecture = divmod(round(10 * capability), 10)
        with (
            of_cudnn,
            mock.patch.object(mosaic, "_infer_arch", return_value=architecture, create=True),
        ):
            yield


def has_compiler() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _description(card: _Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    chip, newer = CHIPS[card.kind], card.capability >= 9
    major, minor = divmod(round(10 * card.capability), 10)
    sizes = {
        "core_count": card.cores,
        "fpus_per_core": 128 if newer else 64,
        "clock_rate_ghz": card.gigahertz,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": (card.shared_kib - 1) * 1024,
        "shared_memory_per_core": card.shared_kib * 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "device_memory_size": chip.memory,
        "memory_bandwidth": int(chip.bandwidth),
        "l2_cache_size": card.cache_mib * 2**20,
    }
    features = "feature_extension: ACCELERATED_FEATURES" * newer
    return f"""
        gpu_device_info {{
            {" ".join(f"{name}: {value}" for name, value in sizes.items())}
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        }}
        platform_name: "CUDA" device_description_str: "{card.kind}"
        dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }}
    """
