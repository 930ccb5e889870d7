"""A stored run of a user's parts opens with the code that it keeps, on any machine and release of JAX.

`python -m tests.promises.test_stored_parts` wrote it once.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

import attn_jax as aj
from attn_jax.config.loading import FORMAT
from tests.helpers import tiny

HERE = Path(__file__).parent
PARTS = ("model.attention=fading,value_residual", "model.feed_forward=sparse", "model.norm=tanh")
PARTS += ("model.decoder_layers=2",)
MECHANISMS = (
    *("model.attention=latent,linear,delta,differential,forgetting", "model.decoder_layers=5"),
    *("model.feed_forward=experts,dense,dense,dense,dense", "model.options.experts=3"),
    *("model.qk_norm=true", "model.attention_gate=true", "model.sinks=true", "model.convolution=2"),
    *("model.positions=rotary", "model.rotary_scaling=yarn"),
    *("model.rotary_factor=2", "model.rotary_length=32"),
)
PAIR = "The small dog sleeps.", "Der kleine Hund schläft."


@pytest.mark.parametrize(
    "run", sorted(HERE.glob("format-*/parts")), ids=lambda run: run.parent.name
)
def test_its_probe_is_the_same_and_so_is_its_score(run, monkeypatch):
    for kind, names in list(aj.models.parts.REGISTERED.items()):
        monkeypatch.setitem(aj.models.parts.REGISTERED, kind, dict(names))
    for file in run.glob("code/*.py"):
        exec(file.read_text(encoding="utf-8"), {"__name__": "__main__"})
    assert (run / "code" / "probe.json").exists()
    expected = json.loads((run / "expected.json").read_text())
    assert aj.load(run).score(*PAIR) == pytest.approx(expected, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    "run", sorted(HERE.glob("format-*/mechanisms")), ids=lambda run: run.parent.name
)
def test_the_built_in_parts_compute_what_they_did(run):
    expected = json.loads((run / "expected.json").read_text())
    assert aj.load(run).score(*PAIR) == pytest.approx(expected, abs=1e-3)


def store(target, keys):
    with tempfile.TemporaryDirectory() as folder:
        run = aj.train(tiny(*keys, "model.max_length=64"), folder)
        shutil.copytree(
            run, target, ignore=shutil.ignore_patterns("checkpoints", "tensorboard", ".*")
        )
    record = json.loads((target / "run.json").read_text())
    del record["working_folder"]
    (target / "run.json").write_text(json.dumps(record, indent=2))
    (target / "expected.json").write_text(json.dumps(aj.load(target).score(*PAIR)))


if __name__ == "__main__":
    import tests.auditing.parts  # noqa: F401

    for name, keys in {"parts": PARTS, "mechanisms": MECHANISMS}.items():
        if not (target := HERE / f"format-{FORMAT}" / name).exists():
            store(target, keys)
