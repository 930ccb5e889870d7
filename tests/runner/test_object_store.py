import json
import time
import types

import jax.numpy as jnp
import pytest
import safetensors.numpy
from etils import epath

import attn_jax as aj
from attn_jax.pretrained.folder import read_tensors
from attn_jax.runner import lock
from tests.helpers import TINY, finish, losses_of, start


@pytest.mark.long
def test_a_run_in_a_bucket_resumes_past_a_torn_save_and_translates(store, tiny_run):
    def run(*arguments, text=None):
        return finish(start(*arguments, environment=store.environment()), text=text)

    train = ("train", "demo", *TINY, "--out", "gs://bucket/run")
    store.objects["run/"] = 1, b""  # as the console's "Create folder" leaves it
    run(*train, "train.average=2")
    for name in list(store.objects):  # as a kill in the last save would leave it
        if (
            name.startswith("run/checkpoints/12/") and name.endswith("commit_success.txt")
        ) or name == "run/model.safetensors":
            del store.objects[name]
    assert "Resuming from step 8" in run(*train, "train.average=1")[1]

    log = [json.loads(line) for line in store.objects["run/metrics.jsonl"][1].splitlines()]
    assert [(line["step"], line["loss"], line["target_tokens"]) for line in log] == losses_of(
        tiny_run
    )
    assert (
        store.objects["run/model.safetensors"][1] == (tiny_run / "model.safetensors").read_bytes()
    )
    assert {
        name.split("/")[2] for name in store.objects if name.startswith("run/checkpoints/")
    } == {"12"}
    out, _ = run("translate", "gs://bucket/run", "--max-length", 5, text="A dog.\n")
    assert out.splitlines() == aj.load(tiny_run).translate(["A dog."], max_length=5)
    assert not store.unsupported


def test_bfloat16_weights_are_read_from_a_bucket_and_exported_into_an_empty_folder(store, tiny_run):
    weights = read_tensors(tiny_run / "model.safetensors")
    rounded = {name: weight.astype(jnp.bfloat16) for name, weight in weights.items()}
    for name in ("config.toml", "tokenizer/tokenizer.model"):
        store.objects[f"half/{name}"] = 1, (tiny_run / name).read_bytes()
    store.objects["half/model.safetensors"] = 1, safetensors.numpy.save(rounded)
    store.objects["new/"] = 1, b""
    arguments = ("export", "gs://bucket/half", "--out", "gs://bucket/new")
    finish(start(*arguments, environment=store.environment()))
    exported = safetensors.numpy.load(store.objects["new/model.safetensors"][1])
    assert all((exported[name] == rounded[name]).all() for name in weights)


def test_a_lease_refuses_a_second_run_and_outlives_no_dead_one(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "is_remote", lambda path: True)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)
    folder = epath.Path(tmp_path)
    (folder / lock.NAME).write_text("left by a killed run")

    def until_the_next_beat(seconds):
        before = (folder / lock.NAME).read_text()
        while (folder / lock.NAME).read_text() in (before, ""):
            time.sleep(seconds)

    with lock.locked(folder):
        monkeypatch.setattr(lock, "time", types.SimpleNamespace(sleep=until_the_next_beat))
        with pytest.raises(aj.UserError, match="Another run"), lock.locked(folder):
            pass
    assert not (folder / lock.NAME).exists()
