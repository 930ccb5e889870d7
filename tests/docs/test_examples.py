"""The first promise: every example and command in the docs runs, page by page and in order.

Runs are cut to two steps of a small model. To try another release's docs on this code, name a
checkout of it in `ATTN_JAX_DOCS`.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.cli.arguments import parse
from attn_jax.config.study import load_study
from attn_jax.runner import comparing
from tests.docs import workspace
from tests.helpers import ROOT, once

DOCS = Path(os.environ.get("ATTN_JAX_DOCS", ROOT))
PAGES = {path.stem: path for path in [DOCS / "README.md", *sorted(DOCS.glob("docs/*.md"))]}
QUICK = ("concepts", "kernel", "notebooks", "pretrained")
NOT_RUN = {
    r"python3 -m venv|source |pip install|lint-imports|pytest ": "`.ci/run` does these",
    r"gcloud |ssh-add |export TFDS|experiments/tpu-spot|sbatch ": "tests/experiments has fakes",
    r"attn-jax prepare experiments/wmt14": "tests/data/test_wmt.py serves its download",
    r"jupyter ": "the notebooks are tests themselves",
    r"python (-m )?experiments.benchmarks|decoding|t5[ (]|peers=": "benchmarks are run by hand",
}
PLACEHOLDERS = {"WIKITEXT2": "articles.txt", "SCITLDR": "scitldr", "DATA": "corpus"}
PLACEHOLDERS |= {"dev.jsonl.gz": "dev.jsonl", "gs://my-bucket/": "bucket/"}
DATA_OF = {"bert-tiny": "articles.txt", "fine-tune": "sst2"}


def blocks(page):
    """Each one's language and text."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGES[page].read_text("utf-8"))


def lines_of(script):
    return filter(None, map(str.strip, re.sub(r"\\\n\s*", "", script).splitlines()))


def command_in(line):
    """What is piped into an `attn-jax` command, and its arguments; or None for any other line."""
    if match := re.search(r"(?:^|(.*)\| |bin/)attn-jax (.*)", line):
        return match[1], shlex.split(match[2], comments=True)
    return None


def shortened(words):
    """With overrides that make it take seconds, and no download."""
    if "--layer" in words:  # the small model has only one
        words[words.index("--layer") + 1] = "0"
    if words[0] == "compare":  # `tests/runner/test_comparing.py` has the search
        sizes = ["model.d_model=16", "model.d_ff=32", "model.decoder_layers=1"]
        return [*words, *sizes, "train.steps=2", "optimizer.learning_rate=0.01"]
    if words[0] not in ("train", "sweep", "plan"):
        return words
    given = {word.partition("=")[0] for word in words}
    more = [] if "init" in given else ["model.d_model=16", "model.d_ff=32"]
    if words[0] == "plan":
        return [*words, *more, "model.encoder_layers=1", "model.decoder_layers=1"]
    if words[1] in DATA_OF and "task.kind=translation" not in words:
        words = [word.replace("path=corpus", f"path={DATA_OF[words[1]]}") for word in words]
    if "multi30k" in words[1] and "data.path" not in given:
        more.append("data.path=corpus")
    # Their variants differ in their sizes, and take minutes to compile.
    if re.search("table3|gpt-modern.toml|recall.toml|skewed.toml", words[1]):
        return [*words, "--shard", "0/1000"]
    words = [word for word in words if not re.match(r"train\.(steps|minutes|epochs|tokens)=", word)]
    return [*words, *more, "train.steps=2"]


@pytest.fixture
def folder(page, trained_run, tmp_path, monkeypatch):
    """The working folder, with whatever the page takes for granted."""
    data, text = once("docs-data", workspace.write_data), PAGES[page].read_text("utf-8")
    monkeypatch.chdir(data)
    work = shutil.copytree(data, tmp_path / "work")
    examples = "".join(block for language, block in blocks(page) if language != "text")
    for name in (name for name in workspace.STAND_INS if name in examples):
        made = once(name.replace("/", "-"), lambda to, n=name: workspace.write_stand_in(n, to))
        shutil.copytree(made, work / name)
    if not re.search(r"train multi30k --out runs/m30k", text):
        shutil.copytree(trained_run, work / "runs/m30k")
    if "runs/dropout/plain" in examples:
        shutil.copytree(once("docs-ensemble", workspace.write_ensemble), work / "runs/dropout")
    (idea,) = (block for _, block in blocks("tutorial") if block.startswith("# idea.py"))
    (work / "idea.py").write_text(idea)
    monkeypatch.chdir(work)
    monkeypatch.setitem(comparing._RECALL, "train.steps", 2)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return work


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[] if p in QUICK else pytest.mark.long) for p in PAGES if blocks(p)],
)
def test_the_examples_of_a_page_run(page, command):
    names = dict.fromkeys("qkv", np.ones((4, 2, 8)))
    for language, block in blocks(page):
        if named := re.match(r"# ([\w-]+\.(py|toml))\n", block):
            Path(named[1]).write_text(block)
        if "ctranslate2" in block and not importlib.util.find_spec("ctranslate2"):
            continue  # only the benchmarks' extra has it
        if language == "python":
            exec(block, names)
        elif language == "toml":
            Path("example.toml").write_text(block)
            (load_study if "[variants" in block else aj.load_config)("example.toml")
        elif language == "sh":
            for line in lines_of(block):
                run_line(line, command)


def run_line(line, command):
    if any(re.match(pattern, line) for pattern in NOT_RUN):
        return
    for placeholder, value in PLACEHOLDERS.items():
        line = line.replace(placeholder, value)
    if not (found := command_in(line)):
        subprocess.run(line, shell=True, check=True)
        return
    piped, words = found
    stdin = subprocess.check_output(piped, shell=True) if piped else b""
    out, _ = command(*shortened(words), stdin=stdin)
    written = [words[words.index(flag) + 1] for flag in ("--out", "--output") if flag in words]
    if words[0] not in ("prepare", "check") and "--dry-run" not in words:
        assert all(Path(name).exists() for name in written) if written else out, line


def test_every_command_has_flags_configs_and_keys_that_exist(monkeypatch):
    monkeypatch.chdir(DOCS)
    scripts = [block for page in PAGES for language, block in blocks(page) if language == "sh"]
    every = list(filter(None, (command_in(line) for each in scripts for line in lines_of(each))))
    assert len(every) > 20
    for _, words in every:
        arguments = parse(words)
        if hasattr(arguments, "config"):
            aj.load_config(arguments.config, *arguments.overrides)
        elif getattr(arguments, "study", "").startswith("experiments"):
            load_study(arguments.study, *arguments.overrides)
