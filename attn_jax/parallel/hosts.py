"""Several hosts that run the same command."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from attn_jax import notices
from attn_jax.errors import UserError, first_line
from attn_jax.parallel import launchers

Result = TypeVar("Result")
_ALONE = "If each process is to work alone, pass --num-processes 1."
_stays_alone = False


def connect(
    *,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Joins the other hosts. Call it before JAX is first used.

    What is not given is found on Cloud TPU, and under Slurm, `mpirun` and Kubernetes; elsewhere
    nothing is contacted. With `num_processes=1` this process works alone, now and in later calls.
    """
    global _stays_alone
    if coordinator is None and process_id in (None, 0) and num_processes == 1:
        _stays_alone = True
    given = (coordinator, num_processes, process_id) != (None, None, None)
    if jax.distributed.is_initialized() or (_stays_alone and coordinator is None):
        return
    launch = launchers.detect()
    if launch is None and not given:
        return
    if launch is not None:
        num_processes = launch.processes if num_processes is None else num_processes
        process_id = launch.number if process_id is None else process_id
    complete = None not in (coordinator, num_processes, process_id)
    if not complete and (launch is None or not launch.findable):
        if launch is None:
            raise UserError(
                "--coordinator, --num-processes and --process-id go together: give all three."
            )
        raise UserError(
            f"This process {process_id} of {launch.name} cannot find the others. {launch.cure} {_ALONE}"
        )
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise UserError(f"--coordinator takes HOST:PORT, not {coordinator}.")
    if process_id is not None and num_processes is not None and not 0 <= process_id < num_processes:
        raise UserError(
            f"--process-id counts from 0 and stays below {num_processes}: {process_id}."
        )
    # The training loop handles SIGTERM itself, in the same way for one host as for many.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=launch and launch.gpus,
            cluster_detection_method=launch.method if launch and not complete else "deactivate",
        )
    except RuntimeError as error:
        if "before any JAX" not in str(error):
            raise UserError(
                f"Could not join the other hosts: {first_line(error)} {_ALONE}"
            ) from error
        # One host of a TPU, as in a notebook, has nobody to join.
        if given or num_processes or jax.process_count() > 1:
            raise UserError("Call attn_jax.parallel.connect() before JAX is first used.") from None
    if not is_first():
        notices.silence()


def is_first() -> bool:
    return jax.process_index() == 0


def on_every_host(action: Callable[[], Result]) -> Result:
    """All hosts act, and wait for each other. If one fails they all do, rather than hang."""
    failed = True
    try:
        result = action()
        failed = False
    finally:
        failures = (
            multihost_utils.process_allgather(np.int32(failed)) if jax.process_count() > 1 else 0
        )
    if np.any(failures):
        raise UserError(f"Host {np.argmax(failures)} has stopped. Its message says why.")
    return result


def on_first_host(action: Callable[[], Result]) -> Result | None:
    return on_every_host(lambda: action() if is_first() else None)


def from_every_host(value: Any) -> list[Any]:
    """Each host's `value`, which JSON can hold, in the hosts' order. All must call this together."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(np.int32(len(text))).max()
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def to_host(arrays: Any) -> Any:
    """Whole NumPy arrays on every host. All hosts must call this together."""

    def gather(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(gather, arrays)
