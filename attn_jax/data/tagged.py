"""Sentences with a tag for each word: CoNLL and CoNLL-U columns, or JSON Lines."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attn_jax.config import DataConfig
from attn_jax.data.records import field, json_records
from attn_jax.data.splits import Split
from attn_jax.data.tables import Row, csv_rows, is_json, plain_name, table_lines, unquoted
from attn_jax.data.tags import has_prefix
from attn_jax.errors import UserError, suggestion
from attn_jax.storage import PathLike, as_path

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".txt", ".tsv", ".csv", ".jsonl", ".json")
_WORD_NAMES = ("tokens", "words", "token", "word", "form")
_TAG_NAMES = (
    "ner_tags",
    "tags",
    "labels",
    "ner",
    "ner_tag",
    "tag",
    "label",
    "upos",
    "pos_tags",
    "pos",
)
_SENTENCE_NAMES = ("sentence #", "sentence_id", "sentence_idx", "sent_id", "sentence")
_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NUMBERING = re.compile(r"\d+([-.]\d+)?")
_SAMPLE = 2000

Sentence = tuple[list[str], list[str], int]
"""Words, their tags, and the number of its first line."""


class _Layout(NamedTuple):
    width: int
    word: int
    tag: int
    sentence: int | None
    """The column that names each word's sentence, where no blank lines part them."""
    numbered: bool
    header_line: int
    tags: frozenset[str]
    """Those near the start of the file."""


def file_tagged(path: PathLike, data: DataConfig) -> Split:
    """Records of a `Sentence` each. `data.columns` chooses the words, and `data.label` the tags."""
    if len(data.columns) > 1:
        raise UserError(f"Tagging takes one of data.columns, the words, not {len(data.columns)}.")
    files, settings = [as_path(path)], (data.columns, data.label, data.encoding)
    if is_json(path, data.encoding):
        return Split(str(path), lambda: _from_json(path, data), files, settings)
    layout = _layout(path, data)
    note = f"{path}: words from column {layout.word + 1}, tags from column {layout.tag + 1}."
    return Split(str(path), lambda: _from_columns(path, data, layout), files, settings, [note])


def _from_json(path: PathLike, data: DataConfig) -> Iterator[Sentence]:
    for line, record in json_records(path, data.encoding):
        where = f"{path}, line {line},"
        if isinstance(record, list) and len(record) == 2:
            words, tags = record
        else:
            words = field(record, data.columns or (*_WORD_NAMES, "text"), where, "data.columns")
            tags = field(record, [data.label] if data.label else _TAG_NAMES, where, "data.label")
        words, tags = (each.split() if isinstance(each, str) else each for each in (words, tags))
        if not all(
            isinstance(each, list) and all(isinstance(item, str | int) for item in each)
            for each in (words, tags)
        ):
            raise UserError(f"{where} needs a list of words and a list of their tags.")
        if len(words) != len(tags):
            raise UserError(
                f"{where} has {len(words)} words and {len(tags)} tags. Give each word one."
            )
        if words:
            yield list(map(str, words)), [str(tag).strip() for tag in tags], line


def _from_columns(path: PathLike, data: DataConfig, layout: _Layout) -> Iterator[Sentence]:
    words, tags, first, name = list[str](), list[str](), 0, ""
    for line, cells in itertools.chain(_rows(path, data.encoding), [(0, [])]):
        if (cells and line <= layout.header_line) or _is_comment(cells, layout, inside=bool(words)):
            continue
        ends = not cells or "-DOCSTART-" in cells[:2]
        if not ends and (len(cells) != layout.width or not cells[layout.tag]):
            raise UserError(
                f"{path}, line {line}, has {sum(map(bool, cells))} column(s) where the file has "
                f"{layout.width}. Give each word a line with its tag, and part sentences by blank lines."
            )
        own = name if ends or layout.sentence is None else cells[layout.sentence] or name
        if words and (ends or own != name):
            yield words, tags, first
            words, tags = [], []
        name = own
        # In CoNLL-U, 1-2 is a contraction whose words follow, and 1.1 a word that was left unsaid.
        if not ends and not (layout.numbered and re.fullmatch(r"\d+[-.]\d+", cells[0])):
            first = first if words else line
            words.append(cells[layout.word])
            tags.append(cells[layout.tag])


def _is_comment(cells: list[str], layout: _Layout, *, inside: bool) -> bool:
    """`#` and `#tag` are words too, where a tag stands beside them."""
    if not cells or not cells[0].startswith("#"):
        return False
    if layout.numbered or cells[0].startswith("# "):
        return True
    if len(cells) != layout.width:
        return not inside or (cells[0] == "#" and len(cells) > 1)
    tag = cells[layout.tag]
    is_tag = (
        tag in layout.tags or tag == "#" or has_prefix(tag) or (tag.isupper() and "=" not in cells)
    )
    return cells[0] == "#" and not inside and not is_tag


def _rows(path: PathLike, encoding: str | None) -> Iterator[Row]:
    """Each line's cells, without the empty ones at its end."""
    lines = table_lines(path, encoding)
    sample = list(itertools.islice(lines, _SAMPLE))
    lines = itertools.chain(sample, lines)
    filled = [line.strip() for line in sample if line.strip() and not line.startswith("#")]

    def most_have(pattern: str) -> bool:
        return 2 * sum(bool(re.search(pattern, line)) for line in filled) > len(filled)

    rows: Iterator[Row]
    if (most_have("[,;]") and not most_have(r"\t|[^,;] ")) or most_have('^".*"$'):
        rows = csv_rows(lines, sample, path)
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
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        yield line, cells


def _layout(path: PathLike, data: DataConfig) -> _Layout:
    sample = [
        (line, cells)
        for line, cells in itertools.islice(_rows(path, data.encoding), _SAMPLE)
        if cells and not cells[0].startswith("#") and "-DOCSTART-" not in cells[:2]
    ]
    if not sample:
        raise UserError(f"{path} has no words.")
    width = collections.Counter(len(cells) for _, cells in sample).most_common(1)[0][0]
    if width < 2:
        raise UserError(
            f"{path} has one column. Put a word and its tag on each line, with a tab between."
        )
    full = [row for row in sample if len(row[1]) == width]
    known = ((*data.columns, *_WORD_NAMES), (*filter(None, [data.label]), *_TAG_NAMES))
    # A title may stand above the header.
    heads = (row for row in full[:3] if all(_named(row[1], names) is not None for names in known))
    line, first = next(heads, (0, []))
    below = [cells for number, cells in full if number > line]
    columns = list(zip(*below or [first], strict=True))
    numbered = width > 2 and all(map(_NUMBERING.fullmatch, columns[0])) and len(set(columns[0])) > 1
    header = first or (_CONLL_U if numbered and width == len(_CONLL_U) else ())

    def column(given: str | None, usual: Sequence[str]) -> int | None:
        if given and given.isdecimal() and 1 <= int(given) <= width:
            return int(given) - 1
        if (found := _named(header, [given] if given else usual)) is None and given:
            choices = header or [str(number + 1) for number in range(width)]
            raise UserError(f"{path} has no column {given}. {suggestion(given, choices)}")
        return found

    word, tag = column(next(iter(data.columns), None), _WORD_NAMES), column(data.label, _TAG_NAMES)
    word = int(numbered) if word is None else word
    if tag is None:
        marking = [c for c in range(word + 1, width) if any(map(has_prefix, columns[c]))]
        tag = marking[-1] if marking else width - 1
    if not first and 2 * sum(cell.count(" ") > 1 for cell in columns[word]) > len(full):
        raise UserError(
            f"{path} has whole texts in column {word + 1}, where tagging needs one word a line. For "
            "a label on each text, set task.kind=classification."
        )
    sentence = _named(header, _SENTENCE_NAMES)
    return _Layout(width, word, tag, sentence, numbered, line, frozenset(columns[tag]))


def _named(header: Sequence[str], names: Sequence[str]) -> int | None:
    plain = list(map(plain_name, header))
    wanted = (plain_name(name) for name in names if not name.isdecimal())
    return next((plain.index(name) for name in wanted if name in plain), None)
