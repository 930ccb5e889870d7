"""The page of config keys is generated from the source.

`python -m tests.test_docs` writes that page again.
"""

import ast
import dataclasses
import inspect
import itertools
import re

from attn_jax.config import model, schema
from tests.helpers import ROOT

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


if __name__ == "__main__":
    PAGE.write_text(config_page(), encoding="utf-8")
