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

from attn_jax.cli import compilation_cache
from attn_jax.cli.importing import import_code
from attn_jax.config import Config, MeshConfig
from attn_jax.parallel import connect, launchers, machine
from attn_jax.parallel.machine import memory_bytes

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MOST_DEVICES = 16
_BYTES_A_PARAMETER = 24  # a weight, two moments, two gradients, and activations


def set_up(arguments: argparse.Namespace) -> None:
    if not machine.expects_accelerator():
        keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, as for output files
    for name in ("absl", "asyncio"):  # Orbax logs each error that it raises, once for each array
        logging.getLogger(name).setLevel(logging.CRITICAL)
    if getattr(arguments, "tpu", None) or getattr(arguments, "gpu", None):
        jax.config.update("jax_platforms", "cpu")  # or JAX would look for those devices
    elif hasattr(arguments, "coordinator"):
        connect(
            coordinator=arguments.coordinator,
            num_processes=1 if _is_a_job_of_its_own(arguments) else arguments.num_processes,
            process_id=arguments.process_id,
        )
    # Only the first host writes to the cache. Were it alone to find a program there, the others
    # would wait for ever for its share of the GPU autotuning.
    if not jax.distributed.is_initialized():
        compilation_cache.switch_on()
    for name in getattr(arguments, "imports", ()):
        import_code(name)


def _is_a_job_of_its_own(arguments: argparse.Namespace) -> bool:
    """`mpirun` and Kubernetes also hand out files to translate, and the shards of a study."""
    launch = launchers.detect()
    given = (arguments.coordinator, arguments.num_processes, arguments.process_id) != (None,) * 3
    whole = (
        arguments.command in ("train", "check", "sweep", "compare")
        and getattr(arguments, "shard", (0, 1))[1] == 1
    )
    return not (launch is None or launch.always_together or given or whole)


def devices_for_training(config: Config) -> int:
    """At most. Each holds a copy of the weights and the optimizer's state, so a large model gets one."""
    model = config.model
    layer = 6 * model.d_model**2 + 2 * model.d_model * model.d_ff
    parameters = (model.encoder_layers + model.decoder_layers) * layer
    parameters += config.tokenizer.size * model.d_model
    fits = _cores() * _BYTES_A_PARAMETER * parameters <= (memory_bytes() or 2**32) / 4
    rows = config.train.batch_tokens // config.train.microbatches // config.data.row_length
    return max(1, rows // 2) if fits and config.init is None and config.mesh == MeshConfig() else 1


def give_each_core_a_device(most: int = _MOST_DEVICES) -> None:
    """Threads that share each product wait for each other: a core does better with rows of its own."""
    counted = "device_count" in os.environ.get("XLA_FLAGS", "")
    if not (
        counted or jax.config.values["jax_num_cpu_devices"] > 0 or jax.distributed.is_initialized()
    ):
        # It is too late where a program that uses JAX calls `main`.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(_cores(), most))


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_DEVICES)


def keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, and every step would fault them in again."""
    tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # a thread's own arena cannot hold a buffer over 64 MB
