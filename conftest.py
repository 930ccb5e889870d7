"""Keeps the tests, and the processes that they start, off the network and out of the user's cache."""

import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest

# A GPU is used if there is one. A TPU serves one process at a time, so there `attn-jax check` stands in.
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    MPLBACKEND="agg",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",  # several processes share the GPU
)
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit these
    cache = os.environ["ATTN_JAX_CACHE"] = tempfile.mkdtemp(prefix="attn-jax-tests-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(cache, "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

# The models are tiny, so compiling is most of the time, and this halves it. Notebooks run without.
# Tests of resuming compare bits, which a GPU gives only when asked.
QUICK_COMPILING = "--xla_backend_optimization_level=0 --xla_gpu_deterministic_ops=true"
os.environ["XLA_FLAGS"] = QUICK_COMPILING

LONG_NOTEBOOKS = ("3-", "4-", "5-", "6-", "7-", "8-", "9-")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="also run the slow tests, and check every real model"
    )
    parser.addoption(
        "--last-skipped",
        action="store_true",
        help="run only what the last run skipped for want of something, such as an oracle",
    )


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "cache") and not config.getoption("--last-skipped"):
        skipped = terminalreporter.stats.get("skipped", [])
        wanting = [each for each in skipped if "--long" not in str(each.longrepr)]
        config.cache.set("attn-jax/skipped", [each.nodeid.partition("@")[0] for each in wanting])


def pytest_collection_modifyitems(config, items):
    if config.getoption("--last-skipped"):
        names = set(config.cache.get("attn-jax/skipped", []))  # of tests, or of whole files
        items[:] = [
            item
            for item in items
            if names & {item.nodeid.partition("@")[0], item.nodeid.partition("::")[0]}
        ]


def pytest_runtest_setup(item):
    is_long = item.get_closest_marker("long") or item.path.name.startswith(LONG_NOTEBOOKS)
    if is_long and not item.config.getoption("--long"):
        pytest.skip("needs --long")
    if item.path.suffix == ".ipynb":
        import jax

        jax.devices()  # this process keeps the flag, which XLA reads only once
    os.environ["XLA_FLAGS"] = "" if item.path.suffix == ".ipynb" else QUICK_COMPILING


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    """Each compiled program maps memory, and Linux aborts a process at 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        import jax

        from attn_jax.inference import predictor

        predictor.compiled.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _names_for_doctests(doctest_namespace):
    import jax.numpy as jnp  # only now: JAX reads the environment when it is imported

    doctest_namespace["jnp"] = jnp
