"""Sentences with a tag for each word: a word on each row, or two lists in each."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from attn_jax.config import DataConfig
from attn_jax.data.cache import remembered
from attn_jax.data.examples.labels import own_classes, spelled
from attn_jax.data.examples.resolver import Found, named, only
from attn_jax.data.examples.roles import Roles
from attn_jax.data.files.cells import Cell, as_cell, as_list
from attn_jax.data.files.conll import is_numbering, read_words
from attn_jax.data.files.records import TABLE_SUFFIXES
from attn_jax.data.files.splits import Split
from attn_jax.data.files.tables import Table
from attn_jax.data.files.tags import has_prefix
from attn_jax.errors import UserError

_SENTENCE_NAMES = ("sentence #", "sentence_id", "sentence_idx", "sent_id", "sentence")

Sentence = tuple[list[str], list[str], str]
"""Words, their tags, and the place where it starts."""


class Tagged(Roles):
    """Records of a `Sentence` each."""

    text_names = (("tokens",), ("words",), ("token",), ("word",), ("form",), ("text",))
    target_names = (
        *("ner_tags", "tags", "labels", "ner", "ner_tag", "tag", "label"),
        *("upos", "pos_tags", "pos"),
    )
    counts = (1,)
    nouns = ("words", "tags")
    suffixes = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes", ".txt", *TABLE_SUFFIXES)
    reader = read_words

    def guess_targets(self, table: Table, texts: list[str], labels: Sequence[str]) -> list[str]:
        if (found := named(table, self.target_names, texts)) or table.survey.keys:
            return only(table, found[:1], "tags")
        after = table.names[table.names.index((texts or self.guess_texts(table, []))[0]) + 1 :]
        values = {name: table.columns[name].values for name in after}
        marking = [name for name in after if any(map(has_prefix, values[name]))]
        # CoNLL-2003 marks phrases beside its entities. Two columns of entities are nested ones.
        entities = [n for n in marking if not any(re.search("-[NV]P$", v) for v in values[n])]
        return only(table, ([] if table.former else entities) or (marking or after)[-1:], "tags")

    def guess_texts(self, table: Table, targets: list[str]) -> list[str]:
        rest = [name for name in table.names if name not in targets]
        numbered = len(table.names) > 2 and is_numbering(table.columns[rest[0]].cells)
        return (rest[1:2] if numbered else []) or rest[:1]

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        sentences = table.columns[found.texts[0]].mostly(lambda cell: cell.count(" ") > 1)
        if sentences and not _has_sentences(table, found):
            raise UserError(
                f"{table.name} has whole texts in {table.listing(found.texts)}, where tagging needs "
                "one word a line. For a label on each text, set task.kind=classification."
            )

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[Sentence]:
        classes = own_classes(table, found.targets, labels)
        rows = _listed if _has_sentences(table, found) else _word_by_word
        for words, tags, where in rows(table, [*found.texts, *found.targets]):
            tags = [spelled(tag, classes) for tag in tags]
            if len(words) != len(tags) or any(tags) > all(tags):
                raise UserError(
                    f"{where}, has {len(words)} words and {sum(map(bool, tags))} tags. Give each "
                    "word one."
                )
            if words:
                yield words, tags, where

    def split(self, *arguments: Any, **options: Any) -> Split:
        every = super().split(*arguments, **options)
        left = remembered(every, "untagged", lambda: sum(not tags[0] for _, tags, _ in every))
        note = f"{every.name}: left out {left:,} sentence(s) that have no tags."
        return dataclasses.replace(
            every,
            read=lambda: (sentence for sentence in every if sentence[1][0]),
            notes=[*every.notes, *[note] * bool(left)],
        )


def _has_sentences(table: Table, found: Found) -> bool:
    """Whether a row is a whole sentence."""
    tags = table.columns[table.column(found.targets[0])]
    several = tags.mostly(lambda cell: " " in cell or re.match(r"\[.+", cell))
    return several or bool(table.survey.keys and not named(table, _SENTENCE_NAMES, found.texts))


def _listed(table: Table, columns: list[str]) -> Iterator[Sentence]:
    def items(cell: Cell, where: str) -> list[str]:
        found = as_list(cell)
        if any(isinstance(item, list | dict) for item in found or ()):
            raise UserError(f"{where}, needs a list of words and a list of their tags.")
        return str(cell).split() if found is None else [str(as_cell(item)) for item in found]

    for where, (words, tags) in table.select(columns, lists=columns):
        found = items(words, where)
        yield found, [""] * len(found) if tags == "" else items(tags, where), where


def _word_by_word(table: Table, columns: list[str]) -> Iterator[Sentence]:
    """A blank row ends a sentence, and so does a new name in a column of sentences."""
    words, tags, start, name = list[str](), list[str](), "", ""
    rows = table.select([*columns, *named(table, _SENTENCE_NAMES, columns)[:1]], blanks=True)
    for where, cells in itertools.chain(rows, [("", [])]):
        own = "".join(map(str, cells[2:])) or name
        if words and (not cells or own != name):
            yield words, tags, start
            words, tags = [], []
        if cells:
            start, name = start if words else where, own
            words.append(str(cells[0]))
            tags.append(str(cells[1]))
