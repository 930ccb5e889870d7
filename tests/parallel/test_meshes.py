import json
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import attn_jax as aj
from attn_jax.config import MeshConfig, ModelConfig
from attn_jax.parallel import make_mesh
from tests.helpers import ROOT, TINY, cpu_devices, generated, losses_of

pytestmark = pytest.mark.xdist_group("meshes")

# Twelve rows, so that eight devices cannot divide the batch.
RUN = (
    *TINY,
    "model.d_model=32",
    "model.heads=8",
    "train.batch_tokens=384",
    "train.steps=20",
    "train.log_every=1",
)
MESHES = {
    "data": [],
    "fsdp": ["mesh.fsdp=8"],
    "tensor": ["mesh.tensor=8"],
    "mixed": ["mesh.fsdp=2", "mesh.tensor=2", "model.remat=true"],
    "sequence": ["mesh.sequence=4", "mesh.fsdp=2"],
    "narrow sums": ["train.reduce_dtype=bfloat16"],
    "muon": ["mesh.fsdp=2", "mesh.tensor=2", "optimizer.kind=muon"],
}
QUICK = ("mixed",)
SCRIPT = """
import json, sys, jax, attn_jax as aj
from attn_jax.runner.run import make_program
from attn_jax.tasks.mixture import Mixture
folder, run, meshes = json.loads(sys.argv[1])
for name, mesh in meshes.items():
    aj.train(aj.load_config("demo", *run, *mesh), f"{folder}/{name}")
mixture = Mixture(aj.load_config(f"{folder}/mixed/config.toml", "mesh.fsdp=8", "mesh.tensor=1"))
mesh = aj.parallel.make_mesh(mixture.config.mesh, mixture.config.model)
arrays = jax.tree.leaves(make_program(mixture, mesh).first_states(mixture.random_weights, {})())
share = sum(a.addressable_shards[3].data.size for a in arrays) / sum(a.size for a in arrays)
model = aj.load(f"{folder}/mixed", mesh=aj.config.MeshConfig(fsdp=2, tensor=2))
texts = ["The dog sleeps.", "A cat sees a hat.", "Now a bird sings."]
print(json.dumps([share, model.translate(texts, max_length=6), model.score(texts, texts), texts]))
"""


@pytest.fixture(scope="module")
def on_eight_devices(tmp_path_factory, pytestconfig):
    folder, long = tmp_path_factory.mktemp("meshes"), pytestconfig.getoption("--long")
    meshes = {name: mesh for name, mesh in MESHES.items() if long or name in QUICK}
    aj.train(aj.load_config("demo", *RUN), folder / "one")
    if "muon" in meshes:
        aj.train(aj.load_config("demo", *RUN, "optimizer.kind=muon"), folder / "one with muon")
    command = [sys.executable, "-c", SCRIPT, json.dumps([str(folder), RUN, meshes])]
    out = subprocess.check_output(command, cwd=ROOT, env=os.environ | cpu_devices(8), timeout=600)
    return folder, *json.loads(out)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in MESHES]
)
def test_every_mesh_gives_one_devices_losses_with_dropout(on_eight_devices, name):
    folder = on_eight_devices[0]
    assert len(losses_of(folder / name)) == 20
    alone = folder / ("one with muon" if name == "muon" else "one")
    error = np.abs(np.subtract(losses_of(folder / name), losses_of(alone))).max()
    assert 1e-5 < error < 1e-2 if name == "narrow sums" else error <= 1e-4


def test_fsdp_leaves_each_device_about_an_eighth(on_eight_devices):
    assert 0.125 <= on_eight_devices[1] < 0.15


def test_a_sharded_model_translates_and_scores_as_on_one_device(on_eight_devices):
    folder, _, translations, scores, texts = on_eight_devices
    model = aj.load(folder / "mixed", checkpoint="last")
    assert model.translate(texts, max_length=6) == translations
    assert_allclose(model.score(texts, texts), scores, rtol=1e-5)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        (MeshConfig(fsdp=3), "not the number of devices, 8.*mesh.data=2 mesh.fsdp=4 mesh.tensor=1"),
        (MeshConfig(tensor=8), "model.heads=4.*mesh.data=2 mesh.fsdp=1 mesh.tensor=4"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused_with_one_that_can(mesh, message):
    with pytest.raises(aj.UserError, match=message):
        make_mesh(mesh, ModelConfig(heads=4), devices=[None] * 8)


class Chip:
    platform, device_kind, core_on_chip = "tpu", "TPU v5 lite", 0

    def __init__(self, number):
        self.id, self.slice_index, self.process_index = number, number // 16, number // 4
        self.coords = (number % 4, number // 4 % 4, 0)


@pytest.mark.parametrize(
    ("mesh", "spanning"), [(MeshConfig(fsdp=4, tensor=2), 0), (MeshConfig(fsdp=16, tensor=2), 1)]
)
def test_only_one_batch_axis_spans_two_slices(mesh, spanning):
    grid = make_mesh(mesh, ModelConfig(), devices=list(map(Chip, range(32)))).devices
    assert sorted(chip.id for chip in grid.flat) == list(range(32))
    slices = np.vectorize(lambda chip: chip.slice_index)(grid)
    assert [axis for axis in range(3) if np.ptp(slices, axis=axis).any()] == [spanning]


def test_tensor_may_not_span_slices():
    with pytest.raises(aj.UserError, match="16 devices of a slice"):
        make_mesh(MeshConfig(tensor=32), ModelConfig(heads=32), devices=list(map(Chip, range(32))))


BULK = """
import json, sys, attn_jax as aj
run, texts, mesh, weights = json.loads(sys.argv[1])
model = aj.load(run, mesh=aj.config.MeshConfig(**mesh), weights=weights)
print(json.dumps(model.translate(texts, beam=2, batch_size=8)))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("mesh", "weights"), [({}, None), ({"fsdp": 2, "tensor": 2}, None), ({"tensor": 2}, "int8")]
)
def test_slots_are_refilled_on_any_mesh(trained_run, mesh, weights):
    texts = [source for source, _ in generated("test", 75)]
    command = [sys.executable, "-c", BULK, json.dumps([str(trained_run), texts, mesh, weights])]
    out = subprocess.check_output(command, cwd=ROOT, env=os.environ | cpu_devices(8), timeout=600)
    assert json.loads(out) == aj.load(trained_run, weights=weights).translate(texts, beam=2)
