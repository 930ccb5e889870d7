"""The docs' examples run, and the page of config keys is generated from the source.

`python -m tests.test_docs` writes that page again.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import attn_jax as aj
from attn_jax.cli.arguments import parse
from attn_jax.config import model, schema
from attn_jax.config.study import load_study
from tests.helpers import ROOT, TINY

PAGE = ROOT / "docs" / "config.md"


def config_page():
    lines = [
        "# Config keys",
        "",
        "Generated from the source in `attn_jax/config/`. The defaults are the paper's base model.",
    ]
    for node in ast.parse(inspect.getsource(model) + inspect.getsource(schema)).body:
        if not isinstance(node, ast.ClassDef):
            continue
        cls = getattr(schema, node.name)
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        lines += [
            "",
            f"## {f'[{cls._section}]' if cls._section else 'Top level'}",
            "",
            cls.__doc__,
            "",
        ]
        lines += ["| key | default | meaning |", "| --- | --- | --- |"]
        for key, note in itertools.pairwise(node.body):
            if isinstance(key, ast.AnnAssign) and isinstance(note, ast.Expr):
                default, choices = (
                    defaults[key.target.id],
                    re.findall(r"'(\w+)'", ast.unparse(key.annotation)),
                )
                shown = (
                    ""
                    if default in (None, (), "", dataclasses.MISSING)
                    else f"`{str(default).lower()}`"
                )
                listed = (
                    f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
                )
                lines.append(f"| `{key.target.id}` | {shown} | {note.value.value}{listed} |")
    return "\n".join(lines) + "\n"


def test_the_page_of_config_keys_is_current():
    assert PAGE.read_text(encoding="utf-8") == config_page(), "run: python -m tests.test_docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def commands(page):
    """The arguments of each `attn-jax` command on a page."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if match := re.search(r"(?:^|\| |bin/)attn-jax ((?:\"[^\"]*\"|[^>&])*)", line):
            yield shlex.split(match[1], comments=True)


@pytest.fixture
def as_in_the_docs(trained_run, corpus, tmp_path, monkeypatch):
    """A working folder in which a small model stands for `runs/m30k`."""
    monkeypatch.chdir(shutil.copytree(corpus, tmp_path / "work"))
    shutil.copytree(trained_run, "runs/m30k")


@pytest.mark.usefixtures("as_in_the_docs")
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("concepts", "variants", "kernel", "tasks"))],
)
def test_the_python_examples_run(page):
    assert blocks(page, "python")
    exec("\n".join(blocks(page, "python")), dict.fromkeys("qkv", np.ones((4, 2, 8))))


@pytest.mark.usefixtures("as_in_the_docs")
@pytest.mark.long
def test_the_commands_that_need_no_download_run(command):
    Path("dropout.toml").write_text(blocks("docs/studies.md", "toml")[0])
    Path("terms.tsv").write_text("dog\tHund\n")
    small = [key for key in TINY if not key.startswith("model.dropout")] + ["decode.extra_length=0"]
    for page in ("studies", "translating", "pretrained", "notebooks"):
        for arguments in commands(f"docs/{page}.md"):
            if "--layer" in arguments:  # the small model has only one
                arguments[arguments.index("--layer") + 1] = "0"
            command(*arguments, *small * (arguments[0] == "sweep"), stdin=b"A dog runs.")
    written = ["dropout.html", "val.out.de", "m30k-model", "m30k-hf", "docs/attention.png"]
    assert all(Path(name).exists() for name in written)


def test_every_command_has_flags_configs_and_keys_that_exist(monkeypatch):
    monkeypatch.chdir(ROOT)
    every = [words for page in ["README.md", *ROOT.glob("docs/*.md")] for words in commands(page)]
    assert len(every) > 20
    for words in every:
        arguments = parse(words)
        if hasattr(arguments, "config"):
            aj.load_config(arguments.config, *arguments.overrides)
        elif getattr(arguments, "study", "").startswith("experiments"):
            load_study(arguments.study, *arguments.overrides)


if __name__ == "__main__":
    PAGE.write_text(config_page(), encoding="utf-8")
