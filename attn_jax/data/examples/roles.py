"""What a task declares of its data, and how that opens a split."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from attn_jax.config import DataConfig
from attn_jax.data.examples.headers import with_header
from attn_jax.data.examples.labels import holds_numbers, own_classes
from attn_jax.data.examples.resolver import CURE, Found, resolve, unclaimed
from attn_jax.data.files.cells import as_number
from attn_jax.data.files.finding import find_files
from attn_jax.data.files.records import TABLE_SUFFIXES, Records, plain_suffix, read_records
from attn_jax.data.files.splits import Split
from attn_jax.data.files.survey import survey
from attn_jax.data.files.tables import Table
from attn_jax.errors import UserError
from attn_jax.storage import PathLike, as_path, is_remote

PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)


class Roles:
    """One or two columns of texts, and perhaps columns of targets. A subclass makes `examples` of them."""

    text_names: ClassVar[Sequence[Sequence[str]]] = ()
    """The usual names of the texts' columns, the surest first."""
    target_names: ClassVar[Sequence[str]] = ()
    counts: ClassVar[Sequence[int]] = (1, 2)
    """How many texts a row may have."""
    several_targets: ClassVar[bool] = False
    sentence_pairs: ClassVar[bool] = False
    nouns: ClassVar[Sequence[str]] = ("text", "labels")
    """For messages: all texts or each of them, and the targets."""
    suffixes: ClassVar[Sequence[str]] = (*TABLE_SUFFIXES, ".txt")
    reader: ClassVar[Callable[..., Records]] = read_records

    def examples(self, table: Table, found: Found, labels: Sequence[str]) -> Iterator[Any]:
        raise NotImplementedError

    def guess_targets(self, table: Table, texts: list[str], labels: Sequence[str]) -> list[str]:
        """Where neither the user nor the run has named them. The `texts` may not be known yet."""
        return []

    def named_texts(self, table: Table, data: DataConfig) -> list[str]:
        found = ([table.find(name) or "" for name in names] for names in self.text_names)
        return next(filter(all, found), [])

    def guess_texts(self, table: Table, targets: list[str]) -> list[str]:
        """What is left beside ids and numbers."""
        columns, rest = table.columns, unclaimed(table, targets)
        rest = [n for n in rest if any(as_number(cell) is None for cell in columns[n].values)]
        rest = [name for name in rest if not columns[name].is_ids] or rest
        # Beside sentences, a word or a topic may be half of a pair, or only a fact about the text.
        alike = len({columns[n].is_words or columns[n].could_be_labels for n in rest}) == 1
        if len(rest) in self.counts and (len(rest) == min(self.counts) or alike):
            return rest
        cure = CURE if self.target_names else "Name or number them, as in data.columns=1,2."
        raise UserError(f"The text of {table.name} could be in {table.listing(rest, 'or')}. {cure}")

    def check(self, table: Table, found: Found, data: DataConfig, *, training: bool) -> None:
        """Refuses a table that these columns would misread."""

    def names(self, data: DataConfig) -> list[str]:
        """Any of them makes a row a header."""
        return [*self.target_names, *(name for names in self.text_names for name in names)]

    def open(self, data: DataConfig, split: str, labels: Sequence[str] = ()) -> Split:
        """A split of a run's data. The model's `labels`, once known, help to find their column."""
        files = find_files(data, split, self.suffixes)
        if split == data.train:
            data = dataclasses.replace(data, found_columns=(), found_labels=())
            return self.split(files, data, labels, training=True)
        return self.split(files, self._as_trained(data, labels), labels, training=False)

    def open_file(
        self,
        path: PathLike,
        data: DataConfig,
        labels: Sequence[str] = (),
        *,
        columns: Sequence[str] | None = None,
        label: str | None = None,
        encoding: str | None = None,
        classes: Sequence[str] | None = None,
    ) -> Split:
        """A file to score. It is read as the training data was, but for what the options say."""
        if data.edition == 1 and data.path and not is_remote(data.path):
            data = self._as_trained(data, labels)
        given: dict[str, Any] = {"encoding": encoding, "classes": classes or data.classes}
        if columns:  # there must still be as many
            given |= {"columns": columns, "found_columns": ("1", "2")[: len(data.found_columns)]}
        if label:
            given |= {"label": label, "found_labels": ()}
        return self.split([path], dataclasses.replace(data, **given), labels, training=False)

    def table(
        self, path: PathLike, data: DataConfig, labels: Sequence[str], *, training: bool
    ) -> Table:
        reader, former = type(self).reader, training and data.edition == 1
        read = functools.partial(reader, path, data.encoding)
        table = Table(survey(path, reader, data.encoding, former=former), read, None, 0, former)
        given = [*data.columns, *filter(None, (data.label or "").split(","))]
        names = [*given, *data.found_columns, *data.found_labels, *self.names(data)]
        return with_header(
            table,
            [name for name in names if not name.isdecimal()],
            labels,
            numbered=any(map(str.isdecimal, given)),
            targets=bool(self.target_names),
            pairs=self.sentence_pairs,
        )

    def split(
        self, files: Sequence[PathLike], data: DataConfig, labels: Sequence[str], *, training: bool
    ) -> Split:
        if data.columns and len(data.columns) not in self.counts:
            raise UserError(
                f"This task reads {' or '.join(map(str, self.counts))} column(s) of text, and "
                f"data.columns names {len(data.columns)}: {', '.join(data.columns)}."
            )
        tables = [self.table(path, data, labels, training=training) for path in files]
        table = dataclasses.replace(tables[0], shards=tables[1:])
        found = resolve(table, self, data, labels)
        self.check(table, found, data, training=training)
        classes = tuple(own_classes(table, found.targets, labels) or data.classes)
        if training and len(found.targets) == 1 and holds_numbers(table.columns[found.targets[0]]):
            are_names = all(as_number(label) is None for label in labels)
            classes = classes or tuple(labels) * are_names  # task.labels names the numbers
        layout = (type(self).__name__, plain_suffix(files[0]), table.header, found, classes)
        return Split(
            table.name + f" and {len(files) - 1:,} more file(s)" * (len(files) > 1),
            lambda: (each for shard in tables for each in self.examples(shard, found, labels)),
            list(map(as_path, files)),
            (*layout, data.encoding, table.former, None if training else labels),
            [self.note(table, found, self.nouns)],
            texts=len(found.texts),
            found=found,
            classes=classes,
        )

    def _as_trained(self, data: DataConfig, labels: Sequence[str]) -> DataConfig:
        """Only before `prepare`, and for a run of the first edition, is the training data opened."""
        with contextlib.suppress(UserError, OSError):
            if not data.found_columns:
                return self.open(data, data.train, labels).completed(data)
        return data

    def note(self, table: Table, found: Found, nouns: Sequence[str]) -> str:
        texts = [[name] for name in found.texts] if len(nouns) > 2 else [found.texts]
        roles = zip(nouns, [*texts, found.targets], strict=True)
        taken = ", ".join(f"{noun} from {table.listing(names)}" for noun, names in roles if names)
        unused = [name for name in table.names if name not in (*found.texts, *found.targets)]
        left = [table.listing(unused)] if unused else []
        if (titles := sum(map(bool, table.survey.top[: table.skipped])) - bool(table.header)) > 0:
            left.append(f"{titles} row(s) above the table")
        return f"{table.name}: {taken}." + f" Not used: {'; '.join(left)}." * bool(left)
