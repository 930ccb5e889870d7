"""Pairs of texts that belong together, such as a question and its answer."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from attn_jax.config import DataConfig
from attn_jax.data.examples.labelled import Scored
from attn_jax.data.examples.resolver import LABEL_NAMES, Found, named, unclaimed
from attn_jax.data.examples.roles import PAIR_NAMES, Roles
from attn_jax.data.files.cells import Cell, as_list, plain_name
from attn_jax.data.files.tables import Table
from attn_jax.errors import UserError

_NEGATIVES = re.compile(r"(hard)?neg(ative)?s?(text|passage|document|ctx)?s?\d*")
_MOST_NEGATIVES = 32
_APART = {"0", "0.0", "-1", "false", "contradiction", "neutral", "not_entailment"}


class TextPairs(Roles):
    """Records of two texts. A number may follow, which says how alike they are, or a list of negatives."""

    text_names = (
        ("anchor", "positive"),
        ("query", "positive"),
        ("query", "pos"),
        ("question", "positive"),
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

    def guess_texts(self, table: Table, targets: list[str]) -> list[str]:
        if not table.header and len(unclaimed(table, targets)) > 2 and not table.former:
            with contextlib.suppress(UserError):
                return super().guess_texts(table, targets)
            raise UserError(
                f"{table.name} has {len(table.names)} columns and no header. Add one, such as "
                "anchor, positive and negative; or choose two texts, as in data.columns=1,2."
            )
        return super().guess_texts(table, [*targets, *_negatives(table)])

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        if not training or table.former or not found.targets:
            return
        column = table.columns[found.targets[0]]
        # NLI data sets number entailment 0 and contradiction 2, and a column without a name may be ids.
        is_vague = named(table, LABEL_NAMES) == found.targets or not (table.header or data.label)
        has_classes = found.targets[0] in table.survey.classes or (
            is_vague
            and all(re.fullmatch(r"-?\d+", value) for value in column.values)
            and not set(column.values) <= {"-1", "0", "1"}
        )
        if has_classes or not column.is_numbers or len(column.values) < 2:
            raise UserError(
                f"{table.name} has a class or an id for each pair, in {table.listing(found.targets)}. Give a "
                "column named score, which is higher where texts are more alike; or keep only the "
                "pairs that belong together; or learn it with task.kind=classification."
            )
        if negatives := _negatives(table, found.texts):
            raise UserError(
                f"{table.name} has both scores and negatives, in "
                f"{table.listing([*found.targets, *negatives])}. Keep one or the other."
            )

    def note(self, table: Table, found: Found, nouns: Sequence[str]) -> str:
        if found.targets or not (negatives := _negatives(table, found.texts)):
            return super().note(table, found, nouns)
        return super().note(table, Found(found.texts, negatives), (*nouns[:2], "negatives"))

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[tuple]:
        if found.targets:
            yield from Scored().examples(table, found, labels)
            return
        negatives = _negatives(table, found.texts)
        has_lists = negatives or (
            named(table, ["pos", "positive"]) == found.texts[1:] and not table.former
        )
        lists = [*found.texts[1:], *negatives] if has_lists else []
        for where, (first, *others) in table.select([*found.texts, *negatives], lists=lists):
            if not has_lists:
                yield str(first).strip(), str(others[0]).strip()
                continue
            seconds, *wrong = (_texts(cell, where) for cell in others)
            wrong_texts = list(dict.fromkeys(text for texts in wrong for text in texts))
            if len(wrong_texts) > _MOST_NEGATIVES:
                raise UserError(
                    f"{where}, has {len(wrong_texts)} negatives. Keep the hardest {_MOST_NEGATIVES} or fewer."
                )
            rest = [wrong_texts] * bool(negatives)
            yield from ((str(first).strip(), second, *rest) for second in seconds or [""])


def _negatives(table: Table, texts: Sequence[str] = ()) -> list[str]:
    """The first edition did not read them."""
    found = [name for name in table.names if _NEGATIVES.fullmatch(plain_name(name))]
    return [name for name in found if name not in texts and not table.former]


def _texts(cell: Cell, where: str) -> list[str]:
    items = as_list(cell) if isinstance(cell, list) or re.match(r"\s*\[\s*['\"\]]", cell) else None
    if not all(isinstance(item, str) for item in items or ()):
        raise UserError(f"{where}, has {str(cell)[:40]} where a text is due, or a list of texts.")
    return [text.strip() for text in ([str(cell)] if items is None else items) if text.strip()]
