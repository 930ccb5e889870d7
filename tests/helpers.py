"""What several test files need."""

import json
import os
import subprocess
import sys
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest
from flax import nnx

import attn_jax as aj
from attn_jax.config import ModelConfig
from attn_jax.data.corpora import grammar
from attn_jax.models import Transformer, named_weights, with_weights
from attn_jax.planning.cards import has_compiler
from attn_jax.pretrained.folder import read_tensors

ROOT = Path(__file__).parents[1]
# On top of the demo preset: the smallest run that has every part.
TINY = (
    "model.encoder_layers=1",
    "model.decoder_layers=1",
    "model.d_model=16",
    "model.d_ff=32",
    "model.heads=2",
    "model.dropout=0.1",
    "model.dtype=float32",
    "data.test=none",
    "data.row_length=32",
    "train.batch_tokens=256",
    "train.steps=12",
    "train.log_every=2",
    "train.validate_every=0",
    "train.checkpoint_every=4",
)


def tiny(*overrides):
    return aj.load_config("demo", *TINY, *overrides)


needs_cuda = pytest.mark.skipif(
    not has_compiler(), reason='needs the GPU compiler: pip install ".[cuda]"'
)
on_cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests a path for CPUs")


def first_and_long(values, first=1):
    """Parameters of which only the first few run without `--long`."""
    marked = [pytest.param(value, marks=pytest.mark.long) for value in values]
    return [*list(values)[:first], *marked[first:]]


def once(name, make):
    """One folder for all the workers of a test run."""
    folder = Path(os.environ["ATTN_JAX_CACHE"]) / name
    with filelock.FileLock(f"{folder}.lock"):
        if not (done := folder.with_suffix(".done")).exists():
            make(folder)
            done.touch()
    return folder


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs real data in ../shared/data/{name}")
    return path


def generated(split, count=None):
    return list(grammar.open_split(split, "en", "de"))[:count]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_corpus(folder, train=300, val=11):
    for split, count in (("train", train), ("val", val)):
        for side, language in enumerate(("en", "de")):
            write_lines(folder / f"{split}.{language}", [p[side] for p in generated(split, count)])
    return folder


def small_model(**settings):
    """With every weight random, so that no bias or scale hides at 0 or 1."""
    sizes = {
        "vocab_size": 23,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "d_model": 16,
        "d_ff": 24,
        "heads": 2,
        "dtype": "float32",
    }
    model = jax.eval_shape(lambda: Transformer(ModelConfig(**sizes | settings), rngs=nnx.Rngs(0)))
    rng, weights = np.random.default_rng(0), {}
    for name, shape in named_weights(model).items():
        spread = model.config.d_model**-0.5 if shape.ndim == 2 else 0.1
        weights[name] = np.float32(rng.normal(name.endswith("scale"), spread, shape.shape))
    return with_weights(model, jax.device_put(weights))


def cpu_devices(count):
    """The variables for so many virtual devices. One device is a GPU, if there is one."""
    return {"JAX_NUM_CPU_DEVICES": str(count)} | ({"JAX_PLATFORMS": "cpu"} if count > 1 else {})


class _Oracle:
    """A library that skips a test which uses it, where it is not installed."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, member):
        if member.startswith("_"):  # pytest looks over a module's names
            raise AttributeError(member)
        reason = f'needs {self._name}: pip install ".[oracles]"'
        return getattr(pytest.importorskip(self._name, reason=reason), member)


torch, transformers = _Oracle("torch"), _Oracle("transformers")


def start(*arguments, devices=1, environment=None, before="", **options):
    """The command, in a process of its own, which first runs the code `before`."""
    variables = os.environ | cpu_devices(devices) | (environment or {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    script = f"{before}\nfrom attn_jax.cli import main\nraise SystemExit(main())"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=variables, text=True, **pipes | options)


def finish(process, status=0, text=None):
    try:
        out, errors = process.communicate(text, timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return out, errors


def log_of(folder):
    return [
        json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().split("\n")[:-1]
    ]


def losses_of(folder):
    return [(line["step"], line["loss"], line["target_tokens"]) for line in log_of(folder)]


def assert_same_weights(one, other):
    first, second = (read_tensors(Path(folder) / "model.safetensors") for folder in (one, other))
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], name)
