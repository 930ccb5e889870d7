"""Random tables, written in every source, give every task the same examples."""

import csv
import gzip
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import attn_jax as aj
from attn_jax.config import DataConfig
from attn_jax.data import examples
from attn_jax.data.examples.own import read_rows
from attn_jax.data.files import memory

WORDS = [
    "a",
    "dog",
    "Hund",
    "世界",
    "é",
    "1,5",
    "it's",
    '"so"',
    "[x]",
    "a;b",
    "|",
    "#",
    "NaN",
    "\\",
]
GAPS = [" "] * 8 + [", ", "\n", "\t", ' "', "\n\n"]


def text(rng):
    words = rng.choices(WORDS, k=rng.randint(2, 6))
    return rng.choice(["It ", '"It ']) + "".join(w + rng.choice(GAPS) for w in words) + "ends."


def labelled(rng):
    first, label = text(rng), rng.choice(["neg", "pos", "so so", None])
    return {"text": first, "label": label}, (first, label or "")


def judged(rng):
    first, second, label = text(rng), text(rng), rng.choice([True, False])
    return {"text": first, "text_pair": second, "label": label}, (first, second, str(label))


def scored(rng):
    first, score = text(rng), rng.choice([rng.randint(-40, 40) / 8] * 5 + [None])
    return {"text": first, "score": score}, (first, float("nan") if score is None else score)


def listed(rng):
    first, labels = text(rng), rng.sample(["fun", "sad", "it's, odd"], rng.randint(0, 3))
    return {"text": first, "labels": labels}, (first, tuple(labels))


def marked(rng):
    first, marks = text(rng), {name: rng.randint(0, 1) for name in ("fun", "sad")}
    return {"text": first, **marks}, (first, {name for name in marks if marks[name]})


def tagged(rng):
    words = rng.choices(WORDS, k=rng.randint(1, 30))
    tags = rng.choices(["O", "B-PER", "I-PER"], k=len(words))
    return {"tokens": words, "ner_tags": tags}, (words, tags)


def asked(rng):
    question, context, count = text(rng), text(rng), rng.randint(0, 2)
    answers = {"text": ["ends"] * count, "answer_start": [len(context) - 5] * count}
    row = {"question": question, "context": context, "answers": answers}
    return row, (question, context, *map(tuple, answers.values()))


def paired(*names):
    def row(rng):
        pair = text(rng), text(rng)
        return dict(zip(names, pair, strict=True)), pair

    return row


def document(rng):
    return {"text": (first := text(rng))}, (first, True)


TASKS = {
    "classification": (examples.LABELLED, labelled),
    "classification of pairs": (examples.LABELLED, judged),
    "regression": (examples.SCORED, scored),
    "multi_label": (examples.MULTI_LABELLED, listed),
    "multi_label by columns": (examples.MULTI_LABELLED, marked),
    "tagging": (examples.TAGGED, tagged),
    "answering": (examples.QUESTIONS, asked),
    "contrastive": (examples.TEXT_PAIRS, paired("query", "passage")),
    "translation": (examples.PAIRS, paired("en", "de")),
    "causal_lm": (examples.DOCUMENTS, document),
    "masked_lm": (examples.LINES, document),
}


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)


def write_shards(folder, rows):
    (folder / "data").mkdir(parents=True)
    table, half = pa.Table.from_pylist(rows), len(rows) // 2
    for n, part in enumerate((table[:half], table[half:])):
        pa.parquet.write_table(part, folder / "data" / f"train-0000{n}-of-00002.parquet")


def sparse_lines(rows):
    kept = ({key: value for key, value in row.items() if value is not None} for row in rows)
    return "".join(json.dumps(row) + "\n" for row in kept).encode()


def through_arrow(rows):
    """With NumPy's arrays for lists, as `Dataset.to_csv` has them."""
    return pa.Table.from_pylist(rows).to_pandas()


FILES = {
    "a.csv": write_csv,
    "sheet.csv": lambda path, rows: write_csv(path, rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "pandas.csv": lambda path, rows: pd.DataFrame(rows).to_csv(path),
    "pandas.tsv": lambda path, rows: pd.DataFrame(rows).to_csv(path, sep="\t", index=False),
    "numpy.csv": lambda path, rows: through_arrow(rows).to_csv(path, index=False),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(sparse_lines(rows))),
    "a.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "indented.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "pandas.json": lambda path, rows: pd.DataFrame(rows).to_json(path),
    "a.parquet": lambda path, rows: pd.DataFrame(rows).to_parquet(path, index=True),
    "a.arrow": lambda path, rows: pa.feather.write_feather(pa.Table.from_pylist(rows), path),
    "shards": write_shards,
}
IN_MEMORY = {
    "list": list,
    "columns": lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
    "frame": pd.DataFrame,
    "table": pa.Table.from_pylist,
}


def random_table(task, seed):
    """Its rows, with their columns in any order and perhaps an id; and the examples that they hold."""
    rng = random.Random(seed)
    rows, expected = zip(*(TASKS[task][1](rng) for _ in range(rng.randint(12, 30))), strict=True)
    rows = [row | ({"id": f"r{n}"} if seed % 2 else {}) for n, row in enumerate(rows)]
    order = rng.sample(list(rows[0]), len(rows[0]))
    if task == "masked_lm":
        lines = ([*filter(str.strip, text.split("\n")), ""] for text, _ in expected)
        expected = [(line,) for each in lines for line in each]
    return [{key: row[key] for key in order} for row in rows], list(expected)


def assert_examples(task, data, expected, source):
    found = [tuple(record)[: len(expected[0])] for record in TASKS[task][0].open(data, "train")]
    if task == "multi_label by columns":
        found = [(text, set(labels)) for text, labels in found]
    if task == "masked_lm":  # a file's end is one more blank line
        found = [line for n, line in enumerate(found) if line[0] or found[n - 1][0]]
    np.testing.assert_equal(found, expected, err_msg=source)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("task", TASKS)
def test_every_source_gives_the_same_examples(tmp_path, task, seed):
    rows, expected = random_table(task, seed)
    for name, write in FILES.items():
        write(tmp_path / name, rows)
        assert_examples(task, DataConfig(path=tmp_path / name), expected, name)
    for name, shape in IN_MEMORY.items():
        assert_examples(task, memory.stored({"train": shape(rows)}, DataConfig()), expected, name)


@pytest.mark.parametrize("task", TASKS)
def test_so_does_a_hugging_face_data_set_however_it_is_saved(tmp_path, task):
    datasets = pytest.importorskip("datasets")
    rows, expected = random_table(task, 5)
    (dataset := datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / "alone", num_shards=2)
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "splits")
    dataset.to_csv(tmp_path / "a.csv"), dataset.to_json(tmp_path / "a.json")
    dataset.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert_examples(task, DataConfig(path=path), expected, path.name)
    assert_examples(task, memory.stored({"train": dataset}, DataConfig()), expected, "in memory")


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.arrow", "shards"])
def test_a_task_of_ones_own_gets_the_records_as_they_are(tmp_path, name):
    FILES[name](tmp_path / name, rows := random_table("multi_label", 0)[0])
    assert read_rows(DataConfig(path=tmp_path / name), "train") == rows


def test_a_missing_shard_and_a_cut_file_are_refused(tmp_path):
    write_shards(tmp_path, random_table("classification", 0)[0])
    first, second = sorted(tmp_path.glob("data/*"))
    second.write_bytes(second.read_bytes()[:-20])
    with pytest.raises(aj.UserError, match=r"00001-of-00002\.parquet is no whole Parquet"):
        examples.LABELLED.open(DataConfig(path=tmp_path), "train")
    first.unlink()
    with pytest.raises(aj.UserError, match="1 of the 2 shards"):
        examples.LABELLED.open(DataConfig(path=tmp_path), "train")
