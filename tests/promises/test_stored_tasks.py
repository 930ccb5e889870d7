"""Promise 2 beyond translation: BERT, a classifier, several tasks, and imports from Hugging Face.

Each `format-N/tasks` folder was written once, by `python -m tests.promises.test_stored_tasks`, and
never changes.
"""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.config.loading import FORMAT
from attn_jax.data.batching.masking import MaskedText
from attn_jax.data.batching.sequences import Sequences
from attn_jax.data.tokenizers import load_tokenizer
from tests.helpers import first_and_long, generated, log_of, write_corpus, write_lines
from tests.promises.test_stored import strip_this_machine

HERE = Path(__file__).parent
RUNS = ("bert", "classifier", "multi-task")
ABILITIES = {
    "bert": ("fill_mask", "embed"),
    "classifier": ("classify", "embed"),
    "multi-task": ("fill_mask", "classify", "embed", "generate", "score"),
    "imported-bert": ("fill_mask", "embed"),
    "imported-t5": ("embed", "generate"),
}
# The first rows, one of a later epoch, and one that needs two of the seed's 32-bit words.
ROWS = (0, 1, 1000, 2**32 + 5)


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("format-*/tasks")))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / request.param / "tasks", tmp_path / "moved é"))
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def answers(name, texts):
    model = aj.load(name)
    ask = {
        "fill_mask": lambda: [
            [guess.token, guess.probability] for guess in model.fill_mask("The [MASK] sleeps.")
        ],
        "classify": lambda: [
            [guess.label, guess.probabilities] for guess in model.classify([*texts, texts[:2]])
        ],
        "embed": lambda: model.embed(texts).tolist(),
        "generate": lambda: model.generate(texts, beam=1, max_length=8),
        "score": lambda: model.score(texts[:1], ["Der Hund."]),
    }
    return {"ids": model.tokenizer.encode(texts)} | {each: ask[each]() for each in ABILITIES[name]}


def going_on(run):
    """The losses in the lines that a run adds: to its end if it was stopped, or else past it."""
    before = log_of(run)
    finished = Path(run, "model.safetensors").exists()
    longer = [f"train.steps={before[-1]['step'] + 6}"] if finished else []
    aj.train(aj.load_config(f"{run}/config.toml", *longer), run)
    return [
        {key: value for key, value in line.items() if key.endswith(("step", "loss", "_tokens"))}
        for line in log_of(run)[len(before) :]
    ]


def masked_batch():
    tokenizer, numbers = load_tokenizer(Path("bert")), np.array(ROWS)
    lines = Path("data/text/train.txt").read_text(encoding="utf-8").splitlines()
    text = MaskedText(Sequences.of(tokenizer.encode(lines)), tokenizer, 48, paired=True, seed=7)
    rows = text.fill(text.packing.rows(numbers), numbers)
    return {name: array.astype(int).tolist() for name, array in rows._asdict().items()}


def nearly(expected):
    """Floats to rounding, and all else exactly."""
    if isinstance(expected, dict):
        return {key: nearly(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [nearly(value) for value in expected]
    return pytest.approx(expected, abs=2e-4) if isinstance(expected, float) else expected


def test_the_current_format_has_its_folder():
    assert (HERE / f"format-{FORMAT}" / "tasks").is_dir()


@pytest.mark.parametrize("name", ABILITIES)
def test_a_model_answers_as_it_did_with_no_other_file(stored, name):
    for other in {"data", *ABILITIES} - {name}:
        shutil.rmtree(other)
    expected = stored["answers"][name]
    assert answers(name, stored["texts"]) == nearly(expected)


@pytest.mark.parametrize("run", first_and_long(RUNS))
def test_a_run_goes_on_with_the_losses_that_it_would_have_had(stored, run):
    assert Path(run, "model.safetensors").exists() == (run != "bert")
    assert going_on(run) == nearly(stored["going_on"][run])
    assert Path(run, "model.safetensors").exists()


def test_berts_rows_are_paired_and_masked_as_they_were(stored):
    assert masked_batch() == stored["masked_batch"]


def write_data():
    for split, count in (("train", 100), ("val", 11)):
        pairs = generated(split, count)
        documents = (line for en, de in pairs for line in (en, de, ""))
        write_lines(Path("data/text", f"{split}.txt"), documents)
        rows = (f"{en}\t{'complex' if ',' in de else 'simple'}" for en, de in pairs)
        write_lines(Path("data/labels", f"{split}.tsv"), rows)
    write_corpus(Path("data/pairs"), train=100)


def write_imports():
    from tests.pretrained.test_families import CASES, saved  # only the writer needs Transformers

    CASES["bert-masked_lm"] |= {"num_hidden_layers": 1, "max_position_embeddings": 128}
    for name, case in (("imported-bert", "bert-masked_lm"), ("imported-t5", "t5-translation")):
        with tempfile.TemporaryDirectory() as theirs:
            saved(Path(theirs), case)
            aj.load(theirs).save(name)


def write_runs():
    common = (
        *("data.row_length=48", "train.batch_tokens=384", "train.steps=120"),
        *("train.log_every=100", "train.validate_every=0", "train.checkpoint_every=1000"),
        *("optimizer.schedule=constant", "optimizer.learning_rate=0.01"),
        *("optimizer.warmup_steps=10", "train.minutes=none", "model.dropout=0.1"),
    )
    small = (
        *("model.encoder_layers=1", "model.d_model=8", "model.d_ff=16", "model.heads=2"),
        "tokenizer.size=420",
    )
    bert = aj.load_config(
        "bert-tiny",
        *common,
        *small,
        *("model.max_length=48", "data.path=data/text", "optimizer.schedule=linear"),
        *("train.steps=60", "train.log_every=10", "train.validate_every=60"),
    )

    def stop_half_way(display, line):
        if line["step"] == 30:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch("attn_jax.training.display.Display.show", stop_half_way):
        assert aj.train(bert, "bert").stopped_by == signal.SIGTERM
    tuning = ("init=imported-bert", "data.path=data/labels", "train.freeze=embedding")
    aj.train(aj.load_config("fine-tune", *common, *tuning), "classifier")
    tasks = (
        *("model.decoder_layers=1", "data.test=none", "data.corpus=none", "train.steps=700"),
        *("tasks.german.kind=translation", "tasks.german.data.path=data/pairs"),
        *("tasks.words.kind=masked_lm", "tasks.words.data.path=data/text"),
        *("tasks.clauses.kind=classification", "tasks.clauses.data.path=data/labels"),
        *("tasks.clauses.weight=0.5", "tasks.clauses.pooling=attention"),
    )
    aj.train(aj.load_config("demo", *common, *small, *tasks), "multi-task")


def write_fixture(folder):
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        write_data()
        write_imports()
        write_runs()
        texts = [source for source, _ in generated("test", 3)] + ["Größe, 猫 and  two spaces"]
        expected = {
            "texts": texts,
            "answers": {name: answers(name, texts) for name in ABILITIES},
            "going_on": {},
            "masked_batch": masked_batch(),
        }
        for run in map(Path, RUNS):
            strip_this_machine(run)
            expected["going_on"][run.name] = going_on(shutil.copytree(run, "resumed"))
            shutil.rmtree("resumed")
        Path("expected.json").write_text(
            json.dumps(expected, indent=1, ensure_ascii=False), "utf-8"
        )


if __name__ == "__main__":
    write_fixture(HERE / f"format-{FORMAT}" / "tasks")
