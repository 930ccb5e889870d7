"""Files with a word on each line: CoNLL, CoNLL-U and their like. An empty row ends a sentence."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from attn_jax.data.files import arrow
from attn_jax.data.files.delimited import Row, csv_rows, unquoted
from attn_jax.data.files.records import (
    Records,
    is_delimited,
    plain_suffix,
    read_records,
    sampled_lines,
)
from attn_jax.data.files.tags import has_prefix
from attn_jax.storage import PathLike

_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_SAMPLE = 2000  # rows
_LONGEST_WORD = 20  # bytes


def read_words(path: PathLike, encoding: str | None) -> Records:
    """As `read_records`, but spaces may part the columns too, and comments are left out."""
    if plain_suffix(path) not in arrow.SUFFIXES:
        lines, sample = sampled_lines(path, encoding)
        has_lists = any(re.search(r"""\[['"].*\]"?[,;\t]"?\[""", line) for line in sample)
        has_lists |= any(re.match(r'(?:\d*[,;\t])?"\[\'\S+\' \'', line) for line in sample)
        if is_delimited(path, sample) and not has_lists:
            rows = _without_comments(_rows(lines, sample, str(path)))
            return ((f"{path}, line {line}", cells) for line, cells in rows)
    return read_records(path, encoding)


def is_numbering(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"\d+([-.]\d+)?", cell) for cell in cells) and len(set(cells)) > 1


def looks_tagged(rows: Sequence[Sequence[str]], labels: Sequence[str]) -> bool:
    """Of a table's first rows. If its tags are among `labels`, single words are to be classified."""
    parted = (row if len(row) > 1 else "".join(row).split() for row in rows)
    groups = itertools.groupby(parted, lambda row: bool(row) and row[0].split()[:1] != ["#"])
    sentences = [list(group) for filled, group in groups if filled]
    words = [row for sentence in sentences for row in sentence]
    tags = [row[-1] for row in words]
    inside, outside = sum(map(has_prefix, tags)), tags.count("O")
    short = sum(
        len(row) == len(words[-1]) > 1
        and all(len(cell.split()) == 1 and len(cell.encode()) <= _LONGEST_WORD for cell in row[:2])
        for row in words
    )
    varied = sum(len({tuple(row[1:]) for row in sentence}) > 2 for sentence in sentences)
    return set(tags).isdisjoint(labels) and (
        (min(inside, outside) > 0 and inside + outside >= 0.8 * len(tags))
        or (2 < len(sentences) < 2 * varied and short >= 0.9 * len(words))
    )


def _rows(lines: Iterator[str], sample: list[str], name: str) -> Iterator[Row]:
    """Each line's cells, without the empty ones at its end."""
    filled = [line.strip() for line in sample if line.strip() and not line.startswith("#")]

    def most_have(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, line)) for line in filled) > len(filled)

    rows: Iterator[Row]
    commas = most_have("[,;]") and (plain_suffix(name) == ".csv" or not most_have(r"\t|[^,;] "))
    if commas or most_have('^".*"$'):
        rows = csv_rows(lines, sample, name)
    else:
        tabs = most_have("\t")
        parted = (
            line.split("\t")
            if tabs and ("\t" in line or line[:1] == "#")
            else re.split("[ \t]+", line.strip(" \t"))
            for line in lines
        )
        rows = enumerate(([unquoted(cell) for cell in cells] for cells in parted), 1)
    for line, cells in rows:
        cells = [] if "-DOCSTART-" in cells[:2] else [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        yield line, cells


def _without_comments(rows: Iterator[Row]) -> Iterator[Row]:
    """`#`, `##` and `#tag` are words too, where a tag stands beside them."""
    start = list(itertools.islice(rows, _SAMPLE))
    words = [cells for _, cells in start if cells and not cells[0].startswith("#")]
    width = max(collections.Counter(map(len, words)).most_common(1), default=(0,))[0]
    numbered = width > 2 and is_numbering([cells[0] for cells in words if len(cells) == width])
    known, inside = {"#", *(cells[-1] for cells in words)}, False

    def is_comment(cells: list[str]) -> bool:
        if numbered or re.match("#+ ", cells[0]):
            return True
        if len(cells) != width:
            return not inside or (cells[0] == "#" and len(cells) > 1)
        tag, signs = cells[-1], not cells[0].strip("#")
        is_tag = tag in known or has_prefix(tag) or (tag.isupper() and "=" not in cells)
        return signs and not inside and not is_tag

    if numbered and width == len(_CONLL_U):
        yield 0, list(_CONLL_U)
    for line, cells in itertools.chain(start, rows):
        if cells and cells[0].startswith("#") and is_comment(cells):
            continue
        inside = bool(cells)
        # In CoNLL-U, 1-2 is a contraction whose words follow, and 1.1 a word that was left unsaid.
        if not (numbered and cells and re.fullmatch(r"\d+[-.]\d+", cells[0])):
            yield line, cells
