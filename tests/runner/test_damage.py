import json
import shutil

import pytest

import attn_jax as aj
from tests.helpers import on_cpu_only, tiny

DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "overwritten": lambda path: path.write_bytes(b"\xff[1" * 50),
}


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "the-run")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("pattern", "choice"),
    [
        ("config.toml", None),
        ("tokenizer/*", None),
        ("checkpoints/12/ledger/metadata", "last"),
        ("checkpoints/12/weights/_METADATA", "last"),
        ("checkpoints/12/weights/ocdbt.process_0/d/*", "last"),
    ],
)
def test_a_damaged_part_of_a_run_is_named(run, pattern, choice, damage):
    for path in run.glob(pattern):
        DAMAGE[damage](path)
    with pytest.raises(aj.UserError, match="the-run"):
        aj.load(run, checkpoint=choice)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_weights_of_an_export_are_named(translator, tmp_path, damage):
    translator.save(tmp_path / "export")
    DAMAGE[damage](tmp_path / "export" / "model.safetensors")
    with pytest.raises(aj.UserError, match=r"model\.safetensors is missing or damaged"):
        aj.load(tmp_path / "export")


def test_a_checkpoints_metadata_cannot_lead_out_of_its_folder(run, tmp_path):
    shutil.copytree(run / "checkpoints" / "12", tmp_path / "outside")
    ledger = run / "checkpoints" / "12" / "ledger" / "metadata"
    whole = ledger.read_text()
    for key in ("step", "best_step"):
        ledger.write_text(json.dumps(json.loads(whole) | {key: "../../outside"}))
        with pytest.raises(aj.UserError, match="damaged"):
            aj.train(tiny("train.steps=14"), run)
    ledger.write_text(whole)

    names = run / "checkpoints" / "12" / "weights" / "_METADATA"
    names.write_text(names.read_text().replace("embedding.table", "../../../../outside/weights"))
    with pytest.raises(aj.UserError, match="the-run"):
        aj.load(run, checkpoint="last")


@on_cpu_only
def test_what_would_not_fit_in_memory_is_refused_before_it_is_tried(tmp_path, monkeypatch):
    with pytest.raises(aj.UserError, match=r"needs at least [\d,.]+ GiB.*smaller model"):
        aj.train(tiny("model.d_model=1_000_000"), tmp_path / "wide")
    monkeypatch.setattr("attn_jax.training.program.memory_bytes", lambda: 400_000)
    with pytest.raises(aj.UserError, match=r"train\.microbatches"):
        aj.train(tiny(), tmp_path / "batch")
