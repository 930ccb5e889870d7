"""No command writes over a file that it reads, or that its model was made from."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from attn_jax.config.schema import replace_keys
from attn_jax.pretrained.folder import read_config, write_config
from attn_jax.storage import as_path
from tests.helpers import write_lines


@pytest.fixture
def project(tmp_path, trained_run, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(corpus, "corpus")
    run = as_path(shutil.copytree(trained_run, "study/plain/seed-0"))
    write_config(run, replace_keys(read_config(run), "data", path=str(tmp_path / "corpus")))
    rows = [{"name": "plain", "folder": "plain", "seeds": [0], "published": {}}]
    Path("study/study.json").write_text(json.dumps({"format": 1, "variants": rows}))
    for name in ("notes.txt", "study.toml", "own.py"):
        write_lines(tmp_path / name, ["# a\tb"])
    os.link("notes.txt", "hard.txt")
    Path("run").symlink_to(run)
    Path("page.html").symlink_to("corpus/train.en")


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "arguments",
    [
        "answer run Who? --context-file notes.txt --output notes.txt",
        "translate run --glossary notes.txt --output hard.txt",
        "translate run --shortlist notes.txt --output ./notes.txt",
        "translate run --input corpus/val.en --output corpus/val.de",
        "embed run Hello --output corpus/train.de",
        "predict run Hello --import own.py --output own.py",
        "generate run Hello --output run/config.toml",
        "attention run Hello --out page.html",
        "report run --format text --out corpus/val.en",
        "report study --format csv --out corpus/train.en",
        "report study --format csv --out study.toml",
        "report study --format csv --out study/study.json",
    ],
)
def test_a_file_that_is_needed_is_not_written(command, arguments):
    target = Path(arguments.split()[-1])
    before = target.read_bytes()
    assert "Write to another file" in command(*arguments.split(), status=2)[1]
    assert target.read_bytes() == before


@pytest.mark.usefixtures("project")
def test_an_earlier_output_beside_the_data_is_replaced_and_keeps_its_mode(command):
    output = write_lines(Path("corpus/val.out.de"), ["earlier"])
    output.chmod(0o600)
    command("translate", "run", "--output", output, stdin=b"\n")
    assert (output.read_text(), stat.S_IMODE(output.stat().st_mode)) == ("\n", 0o600)
