"""Settings for the whole process, which a command may make and an import may not."""

import argparse
import contextlib
import ctypes
import io
import logging
import os
import platform
import sys

import jax

from attn_jax.config import Config, MeshConfig
from attn_jax.parallel import connect
from attn_jax.storage import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SMALL_WIDTH, _MOST_DEVICES = 256, 16


def set_up(arguments: argparse.Namespace) -> None:
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, as for output files
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax's notes on its own workings
    cache_compilations()
    if getattr(arguments, "tpu", None):
        jax.config.update("jax_platforms", "cpu")  # or JAX would look for the TPU
    elif arguments.command != "plan":
        connect(
            coordinator=arguments.coordinator,
            num_processes=arguments.num_processes,
            process_id=arguments.process_id,
        )


def cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # a read-only home costs time, and no more
            jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def devices_for_training(config: Config) -> int:
    """At most. Each holds a copy of the weights and the optimizer's state, so a large model gets one."""
    small = config.init is None and config.model.d_model <= _SMALL_WIDTH
    rows = config.train.batch_tokens // config.train.microbatches // config.data.row_length
    return max(1, rows // 2) if small and config.mesh == MeshConfig() else 1


def give_each_core_a_device(most: int = _MOST_DEVICES) -> None:
    """Small products are too brief to share among threads: each core does better with rows of its own."""
    arranged = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if not (arranged or jax.distributed.is_initialized()):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(
            RuntimeError
        ):  # too late where a program that uses JAX calls `main`
            jax.config.update("jax_num_cpu_devices", min(cores or 1, most, _MOST_DEVICES))


def keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, and every step would fault them in again."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # a thread's own arena cannot hold a buffer over 64 MB
