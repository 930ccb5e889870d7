"""Promise 2 for generative models: their rows, and a run of adapters on an exported causal model.

Each `format-N/generative` folder was written once, by `python -m tests.promises.test_stored_generative`,
and never changes.
"""

import contextlib
import json
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config.loading import FORMAT
from attn_jax.data.tokenizers import load_tokenizer, train_tokenizer
from attn_jax.tasks.mixture import Mixture
from tests.helpers import TINY, generated, log_of, write_corpus, write_lines
from tests.promises.test_stored import strip_this_machine
from tests.promises.test_stored_tasks import nearly

HERE = Path(__file__).parent
ROWS = {
    "span_corruption": ("t5-tiny", "data.path=text.txt"),
    "denoising": ("demo", "task.kind=denoising", "data.path=text.txt"),
    "causal_lm": ("gpt-tiny", "data.path=text.txt"),
    "pairs": ("demo", "data.path=pairs", "data.pairs=en-de,de-en", "data.temperature=2"),
}


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("format-*/generative")))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / request.param / "generative", tmp_path / "moved"))
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def rows_of(name):
    """The fingerprint that a run resumes by, and a sum over some rows of a later epoch."""
    edition = aj.load_config("run/config.toml").data.edition
    config = aj.load_config(*ROWS[name], *TINY, f"data.edition={edition}")
    mixture = Mixture(config).prepared(load_tokenizer("base"))
    (task,) = mixture.tasks.values()
    arrays = jax.tree.leaves(task.batch(np.arange(2000, 2008)))
    return [*mixture.fingerprints.values(), zlib.crc32(np.concatenate(arrays, None, dtype="<i4"))]


def adapted():
    model = aj.load("run")
    found = {"text": model.generate(["The"], max_length=6), "score": model.score("The", " dog")}
    aj.train(aj.load_config("run/config.toml", "train.steps=14"), "run")
    return found | {"resumed": log_of("run")[-1]["loss"]}


@pytest.mark.parametrize("name", ROWS)
def test_a_run_would_go_on_with_the_same_rows(stored, name):
    assert rows_of(name) == stored[name]


def test_adapters_open_and_resume(stored):
    assert adapted() == nearly(stored["adapted"])


def write_fixture(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        texts = [text for pair in generated("train", 60) for text in pair]
        write_lines(Path("text.txt"), [text + "\n" * (n % 2) for n, text in enumerate(texts)])
        write_corpus(Path("pairs"), 30, 2)
        markers = [*(f"<extra_id_{n}>" for n in range(8)), ">>de<<", ">>en<<"]
        (vocabulary,) = train_tokenizer(texts, 420, markers=markers).files.values()
        Path("spm").write_bytes(vocabulary)
        keys = (
            *ROWS["causal_lm"],
            *TINY,
            "model.encoder_layers=0",
            "optimizer.schedule=constant",
            "train.checkpoint_every=99",
        )
        first = aj.load_config(
            *keys, "tokenizer.path=spm", "train.steps=200", "model.max_length=32"
        )
        aj.load(aj.train(first, "first")).save("base")
        aj.train(aj.load_config(*keys, "init=base", "lora.rank=2"), "run")
        Path("spm").unlink(), shutil.rmtree("first")
        strip_this_machine(Path("run"))
        shutil.copytree("run", "kept")
        expected = {name: rows_of(name) for name in ROWS} | {"adapted": adapted()}
        shutil.rmtree("run"), Path("kept").rename("run")
        Path("expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    write_fixture(HERE / f"format-{FORMAT}" / "generative")
