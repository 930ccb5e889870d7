"""How `attn-jax prepare` grows with the rows of a table, and its memory on a Parquet corpus.

    python -m experiments.benchmarks.reading TEXT

Rows and documents are TEXT's lines, drawn at random. The corpus is one file of one row group, which
is the hardest to keep out of memory. Every start has an empty cache, unless it is named `again`.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from attn_jax.data.files.text import read_lines
from experiments.benchmarks import common
from experiments.benchmarks.corpus import prepare


def write_table(path: Path, lines: list[str], rows: int) -> None:
    rng = random.Random(0)
    texts = [line[:200] for line in rng.choices(lines, k=rows)]
    table = pa.table({"text": texts, "label": rng.choices(["neg", "pos"], k=rows)})
    if path.suffix == ".jsonl":
        table.to_pandas().to_json(path, orient="records", lines=True)
    else:
        (pa.csv.write_csv if path.suffix == ".csv" else pa.parquet.write_table)(table, path)


def write_corpus(path: Path, lines: list[str], megabytes: int) -> None:
    rng, documents, size = random.Random(0), [], 0
    while size < megabytes * 10**6:
        documents.append("\n".join(rng.choices(lines, k=rng.randint(1, 10))))
        size += len(documents[-1])
    table = pa.table({"text": pa.array(documents, pa.large_string())})
    pa.parquet.write_table(table, path, row_group_size=len(table), compression="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--megabytes", type=int, default=1000)
    arguments, results = parser.parse_args(), {}
    lines = [line.strip() for line in read_lines(arguments.text) if len(line) > 100]
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name), Path(name, "cache")
        write_corpus(corpus := folder / "corpus.parquet", lines, arguments.megabytes)
        results["bert-tiny, with its vocabulary"] = prepare(
            cache, "bert-tiny", f"data.path={corpus}"
        )
        vocabulary = shutil.copy(next(cache.glob("vocabularies/*.model")), folder)
        given = f"tokenizer.path={vocabulary}"
        shutil.rmtree(cache)
        for start in ("gpt-tiny", "gpt-tiny, again"):
            results[start] = prepare(cache, "gpt-tiny", f"data.path={corpus}", given)
        for suffix in (".csv", ".jsonl", ".parquet"):
            for rows in (arguments.rows, 10 * arguments.rows):
                write_table(table := folder / f"table{suffix}", lines, rows)
                keys = ("task.kind=classification", f"data.path={table}", "data.test=none", given)
                results[f"{rows} rows of {suffix}"] = prepare(cache, "demo", *keys)
    common.report(results, "pyarrow", "sentencepiece")


if __name__ == "__main__":
    main()
