"""Made-up environments. JAX's own detection runs on them, and stops where it would connect."""

import importlib.util
import types

import jax
import pytest
from jax._src import clusters

import attn_jax as aj
from attn_jax.cli import process
from attn_jax.cli.arguments import parse
from attn_jax.parallel import hosts, launchers, machine
from attn_jax.planning.chips import CHIPS

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "1"}


def slurm(tasks, per_node, number, place, **more):
    values = {"JOB_ID": 7, "STEP_NODELIST": "node[1-2]", "NTASKS": tasks, "STEP_NUM_TASKS": tasks}
    values |= {"STEP_TASKS_PER_NODE": per_node, "PROCID": number, "LOCALID": place, "NODEID": 1}
    return {f"SLURM_{name}": str(value) for name, value in (values | more).items()}


def open_mpi(version):
    values = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2", "LOCAL_RANK": "1"}
    address = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"} if version < 5 else {}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()} | address


@pytest.fixture
def computer(tmp_path, monkeypatch):
    """Makes files in a stand-in for the root folder, and decides which packages are installed."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine, "may_use", lambda *platforms: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set_up(files=(), packages=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in packages or None)

    set_up()
    return set_up


@pytest.fixture
def connect(monkeypatch, computer):
    """The coordinator, count, number and GPUs that JAX is left with; None if it is not called."""
    monkeypatch.setattr(hosts, "_stays_alone", False)

    def run(variables, **given):
        calls = []

        def initialize(*known, local_device_ids, cluster_detection_method):
            known = (*known, local_device_ids)
            if cluster_detection_method in ("slurm", "ompi"):
                detect = clusters.ClusterEnv.auto_detect_unset_distributed_params
                known = detect(*known, cluster_detection_method, 1)
            calls.append(known)

        monkeypatch.setattr(jax.distributed, "initialize", initialize)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        hosts.connect(**given)
        return calls[0] if calls else None

    return run


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (slurm(2, "1(x2)", 1, 0) | EIGHT, [0, 1, 2, 3, 4, 5, 6, 7]),
        (slurm(16, "8(x2)", 11, 3) | EIGHT, [3]),
        (slurm(3, "1,2", 2, 1) | EIGHT, [4, 5, 6, 7]),
        (slurm(16, "8(x2)", 11, 3, GPUS_PER_TASK=1) | {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        (slurm(4, "2(x2)", 3, 1, GPUS_PER_TASK="h100:2") | {"CUDA_VISIBLE_DEVICES": "0,1"}, [0, 1]),
        (slurm(16, "8(x2)", 11, 3, GPUS_PER_TASK=1) | EIGHT, [3]),  # --gpu-bind=none
    ],
)
def test_slurms_tasks_share_out_all_gpus(connect, variables, gpus):
    numbers = int(variables["SLURM_NTASKS"]), int(variables["SLURM_PROCID"])
    assert connect(variables) == ("node1:61447", *numbers, gpus)


def test_mpirun_is_joined_even_inside_slurm(connect):
    variables = slurm(2, "1(x2)", 1, 0) | open_mpi(4) | EIGHT
    assert connect(variables) == ("127.0.0.1:61441", 4, 3, [4, 5, 6, 7])


@pytest.mark.parametrize(
    "variables",
    [
        open_mpi(5),
        {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"},
    ],
)
def test_an_mpi_that_names_no_host_asks_for_one_and_never_trains_alone(connect, variables):
    with pytest.raises(aj.UserError, match=r"process 3 of mpirun.*--coordinator"):
        connect(variables)
    assert connect(variables, coordinator="first:9") == ("first:9", 4, 3, None)


def test_a_kubernetes_job_is_joined_or_says_how(connect, computer):
    with pytest.raises(aj.UserError, match=r"\[kubernetes\].*--num-processes 1"):
        connect(POD)
    assert connect(POD, coordinator="job-0.pods:9", num_processes=2) == ("job-0.pods:9", 2, 1, None)
    computer(packages=["kubernetes"])
    assert connect(POD) == (None, None, 1, None)


def test_a_process_that_is_told_to_work_alone_stays_so(connect):
    assert connect(open_mpi(4), num_processes=1) is None
    assert connect({}) is None


@pytest.mark.parametrize(
    ("variables", "joined"),
    [
        ({}, False),
        (slurm(1, "1", 0, 0) | EIGHT, False),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, False),  # a notebook's pod
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
    ],
)
def test_only_a_cluster_is_joined(connect, variables, joined):
    assert (connect(variables) is not None) == joined


def pci(vendor, device):
    folder = "sys/bus/pci/devices/0000:00:04.0"
    return {f"{folder}/vendor": f"{vendor}\n", f"{folder}/device": f"{device}\n", "dev/vfio/0": ""}


@pytest.mark.parametrize(
    ("files", "is_tpu"),
    [
        (pci("0x10de", "0x2330"), False),
        (pci("0x1ae0", "0x0042"), False),
        (pci("0x1ae0", "0x0063"), True),
    ],
    ids=["a GPU passed through", "Google's network card", "v5e"],
)
def test_a_tpu_is_known_by_its_chips(computer, files, is_tpu):
    computer(files, ["libtpu"])
    assert (launchers.detect() is not None) == is_tpu


def test_unused_accelerators_are_named(computer, monkeypatch):
    def use(count, platform):
        devices = [types.SimpleNamespace(platform=platform)] * count
        monkeypatch.setattr(jax, "local_devices", lambda: devices)
        monkeypatch.setattr(jax, "local_device_count", lambda: count)

    use(1, "cpu")
    assert machine.unused_devices() is None
    computer({f"dev/nvidia{name}": "" for name in (*range(8), "ctl")})
    assert "8 GPU(s)" in machine.unused_devices()
    use(2, "gpu")
    assert "6 of this machine's 8 GPUs" in machine.unused_devices()
    assert machine.unused_devices(4) is None


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("several", [False, True])
def test_the_allocator_is_for_cpus_and_the_cache_for_one_host(computer, monkeypatch, gpu, several):
    done = set()
    computer({"dev/nvidia0": ""} if gpu else {}, ["jax_plugins"])
    monkeypatch.setattr(process, "keep_freed_memory", lambda: done.add("allocator"))
    monkeypatch.setattr(process.compilation_cache, "switch_on", lambda: done.add("cache"))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: several)
    process.set_up(types.SimpleNamespace())
    assert ("allocator" in done, "cache" in done) == (not gpu, not several)


def test_the_tpus_figures_agree_with_those_in_jax():
    from jax.experimental.pallas import tpu

    from attn_jax.planning.slices import GENERATIONS

    for device, *_ in GENERATIONS.values():
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=device)
        ):
            theirs, ours = tpu.get_tpu_info(), CHIPS[device.device_kind]
        assert ours.flops == pytest.approx(theirs.bf16_ops_per_second * device.num_cores, rel=0.01)
        assert ours.memory == pytest.approx(theirs.hbm_capacity_bytes * device.num_cores, rel=0.01)


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("train demo", None),
        ("sweep s.toml", None),
        ("sweep s.toml --shard 3/4", 1),
        ("translate m", 1),
    ],
)
def test_under_mpirun_shards_and_translations_are_jobs_of_their_own(monkeypatch, words, count):
    given = {}
    monkeypatch.setattr(process, "connect", given.update)
    for name, value in open_mpi(4).items():
        monkeypatch.setenv(name, value)
    process.set_up(parse(words.split()))
    assert given["num_processes"] == count
