import io
import sys
import threading

import pytest

import attn_jax as aj
from attn_jax.cli import main
from tests.helpers import generated, once, tiny, write_corpus, write_lines
from tests.runner.object_store import ObjectStore


@pytest.fixture(scope="session")
def corpus():
    return once("corpus", write_corpus)


@pytest.fixture(scope="session")
def tiny_run():
    return once("tiny-run", lambda folder: aj.train(tiny(), folder))


@pytest.fixture(scope="session")
def trained_run():
    """A model that has mostly learned the generated corpus."""
    sizes = ("model.d_model=48", "model.d_ff=96", "model.heads=4", "model.dropout=0")
    length = ("train.steps=400", "train.batch_tokens=512", "train.log_every=50", "train.average=2")
    often = (
        "train.validate_every=200",
        "train.checkpoint_every=200",
        "optimizer.learning_rate=0.01",
    )
    return once("trained-run", lambda folder: aj.train(tiny(*sizes, *length, *often), folder))


@pytest.fixture(scope="session")
def translator(trained_run):
    return aj.load(trained_run)


@pytest.fixture(scope="session")
def encoder_data():
    """Plain text, and sentences labelled by whether they have a subordinate clause."""

    def write(folder):
        for split, count in (("train", 600), ("val", 60)):
            pairs = generated(split, count)
            documents = (line for pair in pairs for line in (pair[0], pair[0], ""))
            write_lines(folder / "text" / f"{split}.txt", documents)
            rows = (f"{en}\t{'complex' if ',' in de else 'simple'}" for en, de in pairs)
            write_lines(folder / "labels" / f"{split}.tsv", rows)

    return once("encoder-data", write)


@pytest.fixture(scope="session")
def multi_task_config(encoder_data, corpus):
    return tiny(
        "tasks.german.kind=translation",
        f"tasks.german.data.path={corpus}",
        "tasks.words.kind=masked_lm",
        f"tasks.words.data.path={encoder_data / 'text'}",
        "tasks.clauses.kind=classification",
        "tasks.clauses.weight=0.5",
        "tasks.clauses.pooling=attention",
        f"tasks.clauses.data.path={encoder_data / 'labels'}",
        *("model.d_model=32", "train.steps=160", "train.log_every=20"),
        *("train.validate_every=80", "train.checkpoint_every=80", "train.average=2"),
    )


@pytest.fixture(scope="session")
def multi_task_run(multi_task_config):
    return once("multi-task-run", lambda folder: aj.train(multi_task_config, folder))


@pytest.fixture
def store():
    with ObjectStore() as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs the command in this process, and returns its output and its errors."""
    monkeypatch.setattr("attn_jax.cli.process.give_each_core_a_device", lambda *most: None)

    def run(*arguments, stdin=b"", status=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        returned = main(list(map(str, arguments)))
        out, errors = capfd.readouterr()
        assert returned == status, errors
        return out, errors

    return run
