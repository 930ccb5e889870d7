"""Promise 2 for the command that began a run: it goes on as it began, whatever presets and rules changed.

`format-1/commands` was written once, by `write_fixture` under the code of 68c63ea, and never changes.
Its run `base-c1d2568` was written by `write_run` under the code of c1d2568.
"""

import contextlib
import json
import shutil
import signal
import zlib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config.loading import dumps, loads
from attn_jax.data.tokenizers import load_tokenizer
from attn_jax.runner import record
from attn_jax.tasks.mixture import Mixture
from tests.helpers import first_and_long

HERE = Path(__file__).parent / "format-1"
SMALL = ("model.encoder_layers=1", "model.d_model=8", "model.d_ff=16", "model.heads=2")
RUNS = {  # the step at which each was stopped, and its command
    "base-c1d2568": (
        2,
        *("base", *SMALL, "model.decoder_layers=1", "tokenizer.size=420", "data.path=data/pairs"),
        *("data.row_length=32", "train.steps=8", "train.log_every=1", "optimizer.warmup_steps=100"),
    ),
    "fine-tune": (200, "fine-tune", "init=bert", "data.path=data/reviews"),
}
SHORT, JOB = "data.row_length=24", ("fine-tune", "data.row_length=24", "train.batch_tokens=96")
ROWS = {
    "skipped pairs": ("multi30k", "data.path=data/pairs", SHORT),
    "cut pairs": ("summarize", "data.path=data/pairs", SHORT, "data.target_length=12"),
    "a table of pairs": ("multi30k", "data.path=data/pairs.csv", "data.prefix=say: "),
    "numbered columns": ("multi30k", "data.path=data/plain.tsv", "data.columns=2,1"),
    "cut texts": (*JOB, "data.path=data/labels.jsonl"),
    "cut pairs of texts": (*JOB, "data.path=data/reviews"),
    "skipped texts": (*JOB, "data.path=data/reviews", "data.too_long=skip"),
    "regression": (*JOB, "task.kind=regression", "data.path=data/scores.csv"),
    "multi-label": (*JOB, "task.kind=multi_label", "data.path=data/topics.csv"),
    "contrastive": (*JOB, "task.kind=contrastive", "data.path=data/plain.tsv"),
    "tagging": (*JOB, "task.kind=tagging", "data.path=data/names.conll"),
    "answering": (*JOB, "task.kind=answering", "data.path=data/asked.jsonl"),
    "masked LM": ("bert-tiny", "data.path=data/text.txt", SHORT),
    "masked LM alone": ("bert-tiny", "data.path=data/text.txt", SHORT, "task.next_sentence=false"),
    "masked LM of a table": ("bert-tiny", "data.path=data/labels.jsonl", SHORT),
    "causal LM of a table": ("gpt-tiny", "data.path=data/labels.jsonl", SHORT),
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "commands", tmp_path / "moved"))
    shutil.copytree(HERE / "tasks" / "imported-bert", "bert")
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def going_on(name, folder):
    aj.train(aj.load_config(*RUNS[name][1:]), folder)
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [[line["step"], line["loss"], line["target_tokens"]] for line in lines]


def prepared(config):
    return Mixture(config).prepared(load_tokenizer(Path("base-c1d2568")))


def rows_of(mixture):
    """The fingerprint that a run resumes by, and a sum over the rows of several epochs."""
    (task,) = mixture.tasks.values()
    arrays = [np.ravel(each).astype("<f4") for each in jax.tree.leaves(task.batch(np.arange(200)))]
    return [*mixture.fingerprints.values(), zlib.crc32(np.concatenate(arrays))]


@pytest.mark.parametrize("name", first_and_long(RUNS))
def test_a_stopped_run_ends_with_the_losses_that_it_would_have_had(stored, name):
    expected = json.loads(Path(f"{name}.json").read_text())
    assert expected[-1][0] > RUNS[name][0]
    np.testing.assert_allclose(going_on(name, name), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ROWS)
def test_a_run_would_go_on_with_the_same_rows(stored, name):
    began = loads(stored[name]["config"].encode(), name)
    mixture = prepared(began)
    record.changes(began, mixture.config, Path(name))
    assert rows_of(mixture) == stored[name]["rows"]


def write_data():
    from tests.helpers import generated, write_corpus, write_lines
    from tests.tasks.test_jobs import rows

    def write(name, lines):
        write_lines(Path("data", name), lines)

    write_corpus(Path("data/pairs"), train=60, val=3)
    pairs = generated("train", 40)
    labels = ["complex" if "," in de else "simple" for _, de in pairs]
    reviews = [
        f'r{n},"{" ".join([en] * (1 + n % 7 // 5 * 8))}","{de}",{labels[n]}'
        for n, (en, de) in enumerate(pairs)
    ]
    write("reviews/train.csv", ["id,sentence1,sentence2,label", *reviews])
    write("reviews/val.csv", ["id,sentence1,sentence2,label", *reviews[:5]])
    write(
        "pairs.csv", ["id,German,English", *(f'{n},"{p[1]}","{p[0]}"' for n, p in enumerate(pairs))]
    )
    write("plain.tsv", map("\t".join, pairs))
    write(
        "labels.jsonl",
        (json.dumps({"text": p[0], "label": labels[n]}) for n, p in enumerate(pairs)),
    )
    write("scores.csv", ["text,price", *(f'"{en}",{len(de) / 4}' for en, de in pairs)])
    topics = (f"{row['text']},{';'.join(row['label'])}" for row in rows("topics", "val"))
    write("topics.csv", ["text,labels", *topics])
    tagged = (zip(row["tokens"], row["tags"], strict=True) for row in rows("names", "val")[:20])
    write("names.conll", (line for words in tagged for line in (*map(" ".join, words), "")))
    write("asked.jsonl", map(json.dumps, rows("asked", "val")[:20]))
    write("text.txt", (line for en, de in pairs for line in (en, de, en, "")))


def write_run(name):
    def stop(display, line):
        if line["step"] == RUNS[name][0]:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch("attn_jax.training.display.Display.show", stop):
        assert aj.train(aj.load_config(*RUNS[name][1:]), name).stopped_by
    shutil.rmtree(f"{name}/tensorboard")  # its names hold the host's
    for note in Path(name).rglob("commit_success.txt"):
        note.write_text(note.read_text().replace(f"{Path.cwd()}/", ""))
    Path(f"{name}.json").write_text(json.dumps(going_on(name, shutil.copytree(name, "resumed"))))
    shutil.rmtree("resumed")


def write_fixture(folder):
    """After `write_data` and the run of c1d2568, whose vocabulary all the rows have."""
    with contextlib.chdir(folder):
        shutil.copytree(HERE / "tasks" / "imported-bert", "bert")
        write_run("fine-tune")
        shutil.rmtree("bert")
        mixtures = {name: prepared(aj.load_config(*command)) for name, command in ROWS.items()}
        expected = {n: {"config": dumps(m.config), "rows": rows_of(m)} for n, m in mixtures.items()}
        Path("expected.json").write_text(json.dumps(expected, indent=1))
