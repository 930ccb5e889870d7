"""Several hosts that run the same command."""

import glob
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from attn_jax import notices
from attn_jax.errors import UserError


def connect(
    *,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Joins the other hosts. Call it before JAX is first used.

    Without arguments, hosts are found on Cloud TPU and under Slurm; elsewhere nothing is contacted.
    """
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given):
        raise UserError(
            "--coordinator, --num-processes and --process-id go together: give all three."
        )
    if jax.distributed.is_initialized() or not (any(given) or in_cluster()):
        return
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise UserError(f"--coordinator takes HOST:PORT, not {coordinator}.")
    if process_id is not None and not 0 <= process_id < (num_processes or 0):
        raise UserError(
            f"--process-id counts from 0 and stays below {num_processes}: {process_id}."
        )
    # The training loop handles SIGTERM itself, in the same way for one host as for many.
    jax.config.update("jax_enable_preemption_service", False)
    detection = "deactivate" if any(given) else None
    try:
        jax.distributed.initialize(
            coordinator, num_processes, process_id, cluster_detection_method=detection
        )
    except RuntimeError as error:
        if "before any JAX" not in str(error):
            raise
        if any(given) or jax.process_count() > 1:  # one host, as in a notebook, has nobody to join
            raise UserError("Call attn_jax.parallel.connect() before JAX is first used.") from None
    if not is_first():
        notices.silence()


def in_cluster() -> bool:
    """Whether this process is one of several, as far as can be told without the network."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return True
    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        return False
    if "TPU_WORKER_HOSTNAMES" in os.environ:
        return "," in os.environ["TPU_WORKER_HOSTNAMES"]
    has_chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    return bool(has_chips) and importlib.util.find_spec("libtpu") is not None


def is_first() -> bool:
    return jax.process_index() == 0


def on_every_host(action: Callable[[], object]) -> None:
    """All hosts act, and wait for each other. If one fails they all do, rather than hang."""
    failed = True
    try:
        action()
        failed = False
    finally:
        failures = (
            multihost_utils.process_allgather(np.int32(failed)) if jax.process_count() > 1 else 0
        )
    if np.any(failures):
        raise UserError(f"Host {np.argmax(failures)} has stopped. Its message says why.")


def on_first_host(action: Callable[[], object]) -> None:
    on_every_host(lambda: is_first() and action())


def to_host(arrays: Any) -> Any:
    """Whole NumPy arrays on every host. All hosts must call this together."""

    def gather(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(gather, arrays)
