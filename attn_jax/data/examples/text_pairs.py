"""Pairs of texts that belong together, such as a question and its answer."""

import re
from collections.abc import Iterator, Sequence

from attn_jax.config import DataConfig
from attn_jax.data.examples.labelled import Scored
from attn_jax.data.examples.resolver import LABEL_NAMES, Found, named, unclaimed
from attn_jax.data.examples.roles import PAIR_NAMES, Roles
from attn_jax.data.files.cells import plain_name
from attn_jax.data.files.tables import Table
from attn_jax.errors import UserError

_NEGATIVES = re.compile(r"(hard)?neg(ative)?s?(text|passage|document|ctx)?s?\d*")
_APART = {"0", "0.0", "-1", "false", "contradiction", "neutral", "not_entailment"}


class TextPairs(Roles):
    """Records of two texts. In a file to score, a number may follow, which says how alike they are."""

    text_names = (
        ("anchor", "positive"),
        ("query", "positive"),
        ("query", "passage"),
        ("query", "document"),
        ("query", "answer"),
        ("question", "answer"),
        ("question", "context"),
        ("title", "text"),
        ("source", "target"),
        *PAIR_NAMES,
        ("text", "text_pair"),
    )
    counts = (2,)
    sentence_pairs = True
    nouns = ("first texts", "second texts", "scores")

    def guess_targets(self, table: Table, texts: list[str], labels: Sequence[str]) -> list[str]:
        """A column that sets some pairs apart from others."""
        if table.former:
            return []
        others, columns = unclaimed(table, texts), table.columns
        usual = named(table, (*Scored.target_names, *LABEL_NAMES), texts)

        def sets_apart(name: str) -> bool:
            column = columns[name]
            is_labels = column.is_flags or (column.could_be_labels and not column.is_numbers)
            return bool(_APART & set(map(str.lower, column.values))) and (
                name in usual or is_labels
            )

        varied = [n for n in (usual if table.header else others) if len(columns[n].values) > 1]
        scores = [n for n in varied if columns[n].is_numbers or n in named(table, LABEL_NAMES)]
        return (scores or list(filter(sets_apart, others)))[:1]

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        if not training or table.former:
            return
        if found.targets:
            raise UserError(
                f"{table.name} has a label or a score for each pair, in {table.listing(found.targets)}, "
                "and contrastive training takes every pair to belong together. Keep only such "
                "pairs, without that column; or learn it with task.kind=classification or regression."
            )
        if negatives := [name for name in table.names if _NEGATIVES.fullmatch(plain_name(name))]:
            raise UserError(
                f"{table.name} has negatives, in {table.listing(negatives)}, and contrastive training "
                "takes them only from the other pairs of a batch. Leave them out of the table."
            )

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        if found.targets:
            return Scored().examples(table, found, labels)
        return (
            tuple(str(cell).strip() for cell in cells) for _, cells in table.select(found.texts)
        )
