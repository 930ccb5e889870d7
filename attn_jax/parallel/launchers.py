"""Tells from the environment, without the network, whether this process is one of several."""

import importlib.util
import os
import re
from typing import NamedTuple

from attn_jax.parallel import machine

_NAME_THE_FIRST = "Add --coordinator HOST:PORT, with the host of process 0 and a free port."


class Launch(NamedTuple):
    """None stands for what JAX will find out, or nobody knows."""

    name: str
    processes: int | None = None
    number: int | None = None
    processes_here: int = 1
    gpus: list[int] | None = None
    """This process's share of those that it sees. Left to itself, JAX would take one."""
    method: str | None = None
    """JAX's name for its way to find process 0."""
    cure: str = ""
    """Where JAX has no such way."""

    @property
    def always_together(self) -> bool:
        return self.name in ("Slurm", "Cloud TPU")

    @property
    def findable(self) -> bool:
        return not self.cure or ("JAX_COORDINATOR_ADDRESS" in os.environ and bool(self.processes))


def detect() -> Launch | None:
    """The innermost launcher decides: `mpirun` within Slurm sets the variables of both."""
    for launcher in (_open_mpi, _mpich, _slurm, _tpu, _kubernetes):
        if (launch := launcher()) is not None:
            return None if launch.processes == 1 else launch
    return None


def processes_here() -> int:
    launch = detect()
    return 1 if launch is None else launch.processes_here


def _open_mpi() -> Launch | None:
    names = [f"OMPI_COMM_WORLD_{end}" for end in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
    # Before Open MPI 5, the environment has the launcher's address.
    return _mpi(names, "ompi" if "OMPI_MCA_orte_hnp_uri" in os.environ else None)


def _mpich() -> Launch | None:
    return _mpi(["PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"], None)


def _mpi(names: list[str], method: str | None) -> Launch | None:
    if not all(name in os.environ for name in names):
        return None
    processes, number, here, place = (int(os.environ[name]) for name in names)
    method = method or ("mpi4py" if importlib.util.find_spec("mpi4py") else None)
    cure = "" if method else f"{_NAME_THE_FIRST} Or pip install mpi4py."
    return Launch("mpirun", processes, number, here, _share(here, place), method, cure)


def _slurm() -> Launch | None:
    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}", "0"))

    if number("STEP_NUM_TASKS") <= 1:
        return None
    # Such as "2(x3),1": three nodes with two tasks, and a fourth with one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
    here, visible = tasks[number("NODEID")] if tasks else 1, machine.visible_gpus()
    # With --gpus-per-task or --gpu-bind, a task sees only its own GPUs.
    each = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    bound = each == str(visible) or number("GPUS_ON_NODE") > visible
    gpus = _share(1, 0) if bound else _share(here, number("LOCALID"))
    return Launch("Slurm", number("STEP_NUM_TASKS"), number("PROCID"), here, gpus, "slurm")


def _tpu() -> Launch | None:
    if not machine.may_use("tpu"):
        return None
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if hosts is None:  # a TPU VM, whose metadata server knows the rest
        return Launch("Cloud TPU") if machine.expects_tpu() else None
    several = "," in hosts or int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) > 1
    return Launch("Cloud TPU") if several else None


def _kubernetes() -> Launch | None:
    """Only the cluster knows how many pods an indexed Job has."""
    if not {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= os.environ.keys():
        return None
    cure = f'{_NAME_THE_FIRST[:-1]}, and --num-processes. Or pip install ".[kubernetes]".'
    return Launch(
        "a Kubernetes Job",
        number=int(os.environ["JOB_COMPLETION_INDEX"]),
        cure="" if importlib.util.find_spec("kubernetes") else cure,
    )


def _share(processes: int, place: int) -> list[int] | None:
    """With fewer GPUs in sight than processes, the launcher has dealt them out already."""
    visible = machine.visible_gpus()
    if not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    each = visible // processes
    return list(range(place * each, (place + 1) * each) if each else range(visible))
