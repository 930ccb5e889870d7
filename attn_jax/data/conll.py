"""Recognises CoNLL files, whose rows would pass for those of a table of labelled texts."""

import itertools
import re
from collections.abc import Collection

from attn_jax.data.tables import table_lines
from attn_jax.errors import UserError
from attn_jax.storage import PathLike

_SAMPLE = 300
_LONGEST_WORD = 20  # bytes


def refuse_conll(path: PathLike, encoding: str | None, labels: Collection[str]) -> None:
    """Unless its tags are among `labels`: then single words are what is to be classified."""
    lines = (line[:1000] for line in itertools.islice(table_lines(path, encoding), _SAMPLE))
    sentences = [
        [line.split("\t") if "\t" in line else line.split() for line in map(str.strip, group)]
        for filled, group in itertools.groupby(lines, _is_word)
        if filled
    ]
    tags = [re.split("[,;]", row[-1])[-1] for rows in sentences for row in rows]
    if set(tags).isdisjoint(labels) and (_mark_entities(tags) or _are_tagged(sentences)):
        raise UserError(
            f"{path} looks like a CoNLL file, with a word and its tag on each line. Classification "
            "needs a whole text and its label on each. To tag words, set task.kind=tagging. To "
            "classify single words all the same, list the tags in task.labels."
        )


def _is_word(line: str) -> bool:
    return bool(line.strip()) and not line.startswith("# ")


def _mark_entities(tags: list[str]) -> bool:
    inside = sum(bool(re.fullmatch(r"[BIES]-[A-Za-z][\w-]+", tag)) for tag in tags)
    return inside > 0 and "O" in tags and inside + tags.count("O") >= 0.8 * len(tags)


def _are_tagged(sentences: list[list[list[str]]]) -> bool:
    """Whether blank lines part groups of rows, each row a word and tags that change as it goes."""
    rows = [row for rows in sentences for row in rows]
    words = sum(
        len(row) == len(rows[-1]) > 1
        and all(re.fullmatch(r"[^\s,;]+|[,;]", cell) for cell in row[:2])
        and all(len(cell.encode()) <= _LONGEST_WORD for cell in row[:2])
        for row in rows
    )
    varied = sum(len({tuple(row[1:]) for row in rows}) > 2 for rows in sentences)
    return len(sentences) > 2 and words >= 0.9 * len(rows) and 2 * varied > len(sentences)
