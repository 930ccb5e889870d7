"""What the benchmarks share: the same allocator for all, the machine's limit, and the report."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
# What our commands set for themselves, given to every contestant.
ENVIRONMENT = os.environ | {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_ARENA_MAX": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONPATH": str(ROOT),
}
_MATMUL = """
import time, torch
gpu = torch.cuda.is_available()
n = 8192 if gpu else 1536
a = torch.randn(n, n, device="cuda" if gpu else "cpu", dtype=torch.bfloat16 if gpu else torch.float32)
def seconds():
    start = time.perf_counter()
    (a @ a)[0, 0].item()
    return time.perf_counter() - start
print(2 * n**3 / min(seconds() for _ in range(20)))
"""


def matmul_rate() -> float:
    """FLOP/s of a large matrix product in PyTorch: the most that this machine gives."""
    return float(subprocess.check_output([sys.executable, "-c", _MATMUL], env=ENVIRONMENT))


def peak_megabytes(pid: int | str = "self") -> int:
    """Of a live process's resident memory, on Linux."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1024


def spread(values: Sequence[float]) -> dict[str, float]:
    summary = {"median": statistics.median(values), "low": min(values), "high": max(values)}
    return {name: float(f"{value:.4g}") for name, value in summary.items()}


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """Round by round, so that a slow minute of the machine hits both alike."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


def report(results: Mapping[str, Any], *libraries: str) -> None:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [
        platform.machine()
    ]
    machine = {"cpu": cpu[0], "cores": len(os.sched_getaffinity(0))}
    versions = {name: metadata.version(name) for name in ("jax", *libraries)}
    for name, value in {"machine": machine | versions, **results}.items():
        print(json.dumps({name: value}), flush=True)
